from types import SimpleNamespace


def _kernels(stage, ending):
    names = {m: f"moe_ck2stages_gemm{stage}_256x{m}x128x128_{ending.upper()}" for m in (32, 128)}
    return "tag", {m: SimpleNamespace(name=name, MPerBlock=m) for m, name in names.items()}


def get_gemm1_kernels_list(a, *types, splitk=False):
    return _kernels(1, f"splitk_{a}" if splitk else a)


def get_gemm2_kernels_list(a, *types):
    return _kernels(2, a)
