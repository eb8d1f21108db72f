"""In place of the native kernels of aiter's bf16 and 8-bit GEMMs: the true result, from the operands as they arrive."""

import inspect
import os
import sys
from functools import partial, wraps
from pathlib import Path
from types import ModuleType

import torch

from standins import device
from standins.natives import CALLS, added_atomically, compiled_in, is_built, module_file, spend
from tuner.aiter.definitions import load_definitions
from tuner.aiter.tree import AiterTree
from tuner.core.machine import Device, Machine
from tuner.ops.gemm.a8w8.tables import RowScaledShape
from tuner.ops.gemm.matrices import unshuffled
from tuner.ops.gemm.native.ck import CkFamily
from tuner.ops.gemm.native.flydsl import HGEMM
from tuner.ops.registry import family_types
from tuner.ops.triton_limits import LDS_BYTES

SOLUTIONS = list(range(7001, 7021))  # hipBLASLt's
_OPUS = "module_deepgemm_opus"
OPUS_IDS = set()  # that aiter's tuner was asked to build


def product(name, slices, x, w, out, bias=None):
    CALLS.append((name, slices))
    spend(name, slices)
    result = added_atomically(x.float(), w.float(), slices) if slices > 1 else x.float() @ w.float().T
    return out.copy_(result if bias is None else result + bias)


def _scaled(values, scales):
    """Each scale serves a row, or 128 columns of one row or of 128."""
    rows = 1 if len(scales) == len(values) else 128
    columns = values.shape[1] if scales.shape[1] == 1 else 128
    spread = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return values.float() * spread[: len(values), : values.shape[1]]


def eight_bit(op, name, slices, x, w, x_scale, w_scale, out, bias=None):
    fp8 = torch.float8_e4m3fnuz if device()[0] == "gfx942" else torch.float8_e4m3fn
    if x.dtype != w.dtype or x.dtype not in (fp8, torch.int8):
        raise RuntimeError("Weights and activations should both be int8/fp8!")
    if op == "a8w8_blockscale_bpreshuffle":
        x_scale = x_scale.reshape(-1, len(x)).T
    w = unshuffled(w) if "bpreshuffle" in op else w
    return product(name, slices, _scaled(x, x_scale), _scaled(w, w_scale), out, bias)


def _here(library):
    return library(Machine(Device(*device()), aiter=AiterTree.installed()))


def serving_module(library, x, w, x_scale, w_scale, out, splitK=0, kernelName=None, **_):
    """Without a name, the kernel is the one that the table had for these sizes when the module was built."""
    if kernelName is None:
        types = [str(x.dtype)] if issubclass(library.table.shape_type, RowScaledShape) else []
        row = compiled_in(library.table, library.module, library.table.shape_type(len(x), *w.shape, *types))
        kernelName = row["kernelName"] if row and row.get("libtype", "ck") == library.libtype else ""
    elif kernelName and not is_built(library.table, library.module, kernelName):
        raise RuntimeError(f"kernel '{kernelName}' is not present in the compiled registry")
    return eight_bit(library.table.op, kernelName, 2**splitK, x, w, x_scale, w_scale, out)


def tuning_module(library, x, w, x_scale, w_scale, out, kernelId, splitK=0, **_):
    if not _here(library).kernel_numbered(kernelId):
        raise RuntimeError(f"Kernel id {kernelId} is out of range!")
    if x.dtype == torch.int8 and x_scale.dtype != torch.bfloat16:
        raise RuntimeError("the module would have read these scales as bf16")
    name = _here(library).kernel_numbered(kernelId).name
    return eight_bit(library.table.op, name, 2**splitK, x, w, x_scale, w_scale, out)


def bf16_asm(A, B, out, bias=None, splitK=None, kernelName=None, bpreshuffle=False, **_):
    if kernelName and ("shuffle" in kernelName) != bool(bpreshuffle):
        raise RuntimeError(f"The specified kernel name {kernelName} cannot support the preshuffle setting")
    return product(kernelName or "", splitK or 1, A, unshuffled(B) if bpreshuffle else B, out, bias)


def _int8_asm(XQ, WQ, x_scale, w_scale, Out, kernelName, bias, splitK, **_):
    if (
        "(32, 16)"
        in AiterTree.installed().path("csrc/ck_gemm_a8w8_bpreshuffle/gemm_a8w8_bpreshuffle_tune.py").read_text()
    ):
        n, k = WQ.shape
        plain = WQ.view(n // 32, k // 32, 2, 32, 16).permute(0, 3, 1, 2, 4).reshape(n, k)
        return eight_bit("a8w8", kernelName or "", splitK, XQ, plain, x_scale, w_scale, Out, bias)
    return eight_bit("a8w8_bpreshuffle", kernelName or "", splitK, XQ, WQ, x_scale, w_scale, Out, bias)


def _blockscale_asm(A, B, out, A_scale, B_scale, kernelName, splitK, **_):
    return eight_bit("a8w8_blockscale_bpreshuffle", kernelName, splitK, A, B, A_scale, B_scale, out)


def _hipblaslt(mat1, mat2, solution_index, bias, out_dtype, scaleA, scaleB, bpreshuffle, **_):
    w = unshuffled(mat2.T) if bpreshuffle else mat2.T
    x = mat1 if scaleA is None else mat1.float() * scaleA * scaleB
    return product(f"hipblaslt {solution_index}", 1, x, w, torch.empty(len(x), len(w), dtype=out_dtype), bias)


def _opus(kernel_id):
    if (path := module_file(_OPUS)) and path.exists():
        held = set(map(int, path.read_text().split()))
    else:
        held = OPUS_IDS if os.environ.get("STANDIN_STALE") else {kernel_id}
    if kernel_id not in held:
        raise RuntimeError(f"Kernel id {kernel_id} not found in a16w16 bf16 tune lookup table")
    return f"opus {kernel_id}"


def _bf16_opus(XQ, WQ, Y, bias, kernelId, **_):
    return product(_opus(kernelId), 1, XQ[0], WQ[0], Y[0], bias)[None]


def _blockscale_opus(XQ, WQ, x_scale, w_scale, Y, kernelId):
    return eight_bit("a8w8_blockscale_bpreshuffle", _opus(kernelId), 1, XQ, WQ, x_scale, w_scale, Y)


def _by_position(function, library):
    """aiter's CK functions agree on the order of their five tensors, and not on their names."""

    def call(**given):
        options = dict(list(given.items())[5:])
        return function(library, *list(given.values())[:5], **options)

    return call


_CK = [library for library in family_types() if issubclass(library, CkFamily)]
# By the names of aiter's declarations. Each takes the declaration's arguments by keyword.
NATIVES = {
    **{library.entries[0].partition(":")[2]: _by_position(serving_module, library) for library in _CK},
    **{library.module.removeprefix("module_") + "_tune": _by_position(tuning_module, library) for library in _CK},
    "gemm_a16w16_asm": bf16_asm,
    "gemm_a8w8_asm": _int8_asm,
    "gemm_a8w8_blockscale_bpreshuffle_asm": _blockscale_asm,
    "hipb_mm": _hipblaslt,
    "hipb_findallsols": lambda **_: SOLUTIONS,
    "wv_splitk_small_fp16_bf16": lambda in_a, in_b, out_c, **_: product("skinny", 1, in_b, in_a, out_c),
    "opus_gemm_a16w16_tune_raw": _bf16_opus,
    "opus_gemm_a8w8_blockscale_bpreshuffle_tune_raw": _blockscale_opus,
}


def install(loader):
    """Completes one of a real aiter's GEMM modules: what needs a stream, torch's time, and FlyDSL."""
    loader.get_semaphore_workspace = lambda device: torch.zeros(1, dtype=torch.uint32)
    loader.get_zero_bias_buf = lambda w: torch.zeros(1, len(w))
    if hasattr(loader, "solMap"):
        loader.solMap["torch"] = partial(_taking_time, loader.solMap["torch"])
    if hasattr(loader, "is_flydsl_available"):
        loader.is_flydsl_available = lambda: True


def _taking_time(torch_gemm, *args, **options):
    CALLS.append(("torch", 1))
    spend("torch")
    return torch_gemm(*args, **options)


def install_flydsl(package):
    """aiter's own parser and check of a tiling, over our kernels."""
    name, gfx, root = "aiter.ops.flydsl.gemm_kernels", device()[0], Path(package.__file__).parents[3]
    if not (root / HGEMM).is_file():
        return
    given = {
        "get_gfx": lambda: gfx,
        "get_rocm_arch": lambda: gfx,
        "SMEM_CAPACITY_MAP": LDS_BYTES,
        "get_shared_memory_per_block": lambda **_: LDS_BYTES[gfx],
    }
    wanted = ("get_flydsl_splitk_hgemm_kernel_params", "_validate_hgemm_tiling")
    module = sys.modules[name] = package.gemm_kernels = ModuleType(name)
    vars(module).update(load_definitions(root / HGEMM, wanted, given))
    module.flydsl_hgemm = partial(_hgemm, getattr(module, "_validate_hgemm_tiling", None))
    module.flydsl_preshuffle_gemm_a8 = _preshuffle


def _hgemm(validate, a, b, bias=None, **tiling):
    if validate:
        taken = {key: value for key, value in tiling.items() if key in inspect.signature(validate).parameters}
        validate(len(a), *b.shape, dtype="bf16", pack_n=1, **taken)
    name = "flydsl " + " ".join(map(str, tiling.values()))
    return product(name, tiling["split_k"], a, b, torch.empty(len(a), len(b), dtype=a.dtype), bias)


def _preshuffle(x, w, x_scale, w_scale, out, *tiling, **more):
    return eight_bit("a8w8_bpreshuffle", f"flydsl {tiling} {more}", 1, x, w, x_scale, w_scale, out)


def install_eight_waves(module):
    module.flydsl_8wave_gemm_a8 = _preshuffle


def install_triton(module):
    """A `triton` row passes no configuration. Those calls are stood in for, as the interpreter cannot multiply bf16."""

    def bf16(x, w, bias=None, dtype=None):
        return product("triton", 1, x, w, torch.empty(len(x), len(w), dtype=dtype), bias)

    def blockscale(x, w, x_scale, w_scale, dtype, **_):
        w = w.view(-1, x.shape[1])
        out = torch.empty(len(x), len(w), dtype=dtype)
        return eight_bit("a8w8_blockscale_bpreshuffle", "triton", 1, x, w, x_scale, w_scale, out)

    def either(real, standin):
        return wraps(real)(lambda *args, **options: (real if "config" in options else standin)(*args, **options))

    for name, standin in (("gemm_a16w16", bf16), ("gemm_a8w8_blockscale_preshuffle", blockscale)):
        if hasattr(module, name):
            setattr(module, name, either(getattr(module, name), standin))


def install_opus_tuner(tuner):
    def build(ids):
        OPUS_IDS.update(ids)
        if path := module_file(_OPUS):
            path.unlink(missing_ok=True)
            path.write_text(" ".join(map(str, sorted(OPUS_IDS))))

    tuner._ensure_kids_compiled = build
