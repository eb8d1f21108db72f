from types import SimpleNamespace


def _kernels(stage):
    named = (SimpleNamespace(name=f"moe_ck2stages_gemm{stage}_256x{m}x128x128_FP4X2", MPerBlock=m) for m in (32, 128))
    return "a4w4", dict(enumerate(named))


def get_gemm1_kernels_list(*types):
    return _kernels(1)


def get_gemm2_kernels_list(*types):
    return _kernels(2)
