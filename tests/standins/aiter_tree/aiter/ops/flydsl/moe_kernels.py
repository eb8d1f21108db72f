def _kernels(stage, endings):
    return {
        f"flydsl_moe{stage}_afp4_wfp4_bf16_t{m}x64x256{ending}": {"tile_m": m, "tile_n": 64, "tile_k": 256}
        for m in (32, 64)
        for ending in endings
    }


def get_flydsl_stage1_kernels(a, w, out):
    return _kernels(1, ["", "_w2"])


def get_flydsl_stage2_kernels(a, w, out):
    return _kernels(2, ["_atomic"])


_PARAMS = {}
for _stage, _listed in enumerate((get_flydsl_stage1_kernels, get_flydsl_stage2_kernels), 1):
    for _name, _tile in _listed("fp4", "fp4", "bf16").items():
        _PARAMS[_name] = {**_tile, "stage": _stage, "a_dtype": "fp4", "b_dtype": "fp4", "out_dtype": "bf16"}


def get_flydsl_kernel_params(name):
    return _PARAMS.get(name)
