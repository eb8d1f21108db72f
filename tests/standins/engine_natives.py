"""Stands in for the compiled helpers around the engines' Triton MoE: sorting, activation, quantising and the sum.

The MoE kernels, their launchers and their loaders stay the engines' own. On a GPU each helper is one or two Triton
kernels, so that it takes about as small a share of the time as the real one. In the interpreter it is torch.
"""

import os
import sys
from types import ModuleType

from standins import after_import, clock


def install():
    sys.modules["vllm._C_stable_libtorch"] = ModuleType("vllm._C_stable_libtorch")
    sys.modules["vllm._moe_C_stable_libtorch"] = ModuleType("vllm._moe_C_stable_libtorch")
    after_import("vllm.triton_utils.importing", lambda module: setattr(module, "HAS_TRITON", True))
    after_import("torchvision.extension", _declare_torchvisions_ops)
    after_import("vllm._custom_ops", _give_vllm_its_helpers)
    after_import("vllm.model_executor.layers.fused_moe.fused_moe", _without_a_gpu)
    after_import("sglang.srt.layers.moe.utils", _give_sglang_its_extension)
    after_import("sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe", _give_sglang_its_helpers)
    after_import("triton.runtime.interpreter", _teach_the_interpreter_bf16)


def _declare_torchvisions_ops(extension):
    """PyPI's torchvision does not load beside a torch for the CPU, and the engines import it."""
    for name in () if extension._has_ops() else ("nms", "qnms"):
        extension.torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")


def _helpers():
    import torch

    if torch.cuda.is_available():
        from standins import engine_kernels

        return engine_kernels
    return sys.modules[__name__]


def align(ids, experts, block, sorted_ids, block_experts, padded):
    sorted_ids.fill_(ids.numel())
    block_experts.fill_(-1)
    end = 0
    for expert in range(experts):
        routes = (ids.flatten() == expert).nonzero()[:, 0]
        sorted_ids[end : end + len(routes)] = routes
        blocks = -(-len(routes) // block)
        block_experts[end // block : end // block + blocks] = expert
        end += blocks * block
    padded.fill_(end)


def silu_and_mul(out, x):
    gate, up = x.float().chunk(2, -1)
    out.copy_(gate * gate.sigmoid() * up)


def moe_sum(parts, out):
    out.copy_(parts.float().sum(1))


def quantise(x, out, scales, group, is_static=False):
    blocks = x.float().view(-1, group)
    if not is_static:
        scales.view(-1).copy_(blocks.abs().amax(1).clamp(min=1e-10) / 448)
    out.copy_((blocks / scales.view(-1, 1)).clamp(-448, 448).view(x.shape))


def _define(namespace, schema, function):
    import torch

    name = f"{namespace}::{schema.partition('(')[0]}"
    torch.library.define(name, schema[schema.index("(") :] + " -> ()")
    torch.library.impl(name, "default", function)


def _give_vllm_its_helpers(ops):
    helpers = _helpers()
    for name in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):  # asked as it is imported
        setattr(ops, name, lambda capability: False)

    def sort(ids, experts, block, sorted_ids, block_experts, padded, places=None, unused=None):
        helpers.align(ids if places is None else places[ids], experts, block, sorted_ids, block_experts, padded)

    def by_group(x, out, scales, group, *others):
        helpers.quantise(x, out, scales, group)

    three = "Tensor(a!) out, Tensor x, Tensor(b!) scales"
    sorting = "Tensor ids, int experts, int block, Tensor(a!) a, Tensor(b!) b, Tensor(c!) c, Tensor? d, Tensor? e"
    grouping = (
        "Tensor x, Tensor(a!) out, Tensor(b!) scales, int group, float a, float b, float c, bool d, bool e, bool f"
    )
    _define("_moe_C", f"moe_align_block_size({sorting})", sort)
    _define(
        "_moe_C", "moe_sum(Tensor parts, Tensor(a!) out, Tensor? a, Tensor? b)", lambda p, o, *_: helpers.moe_sum(p, o)
    )
    _define("_C", "silu_and_mul(Tensor(a!) out, Tensor x)", helpers.silu_and_mul)
    _define("_C", f"per_token_group_fp8_quant({grouping})", by_group)
    _define(
        "_C",
        f"static_scaled_fp8_quant({three}, int[]? group)",
        lambda out, x, scale, *_: helpers.quantise(x, out, scale, x.shape[1], is_static=True),
    )
    _define(
        "_C",
        f"dynamic_per_token_scaled_fp8_quant({three}, Tensor? most)",
        lambda out, x, scales, *_: helpers.quantise(x, out, scales, x.shape[1]),
    )


def _quantised(x, scale=None, group=None, **options):
    import torch

    out, group = torch.empty_like(x, dtype=torch.float8_e4m3fn), group or x.shape[1]
    scales = x.new_empty((len(x), x.shape[1] // group), dtype=torch.float32) if scale is None else scale
    _helpers().quantise(x, out, scales, group, is_static=scale is not None)
    return out, scales


def _without_a_gpu(moe):
    if not moe.current_platform.is_cuda_alike():
        moe.get_device_name_as_file_name = lambda: "CPU"
        utils = sys.modules[moe.moe_kernel_quantize_input.__module__]
        utils.per_token_group_quant_fp8 = lambda x, group, **options: _quantised(x, group=group)


def _give_sglang_its_extension(_):
    if (helpers := _helpers()).__name__ != __name__:
        sys.modules["sgl_kernel"] = extension = ModuleType("sgl_kernel")
        extension.moe_sum_reduce = lambda parts, out, factor: helpers.moe_sum(parts, out)


def _give_sglang_its_helpers(moe):
    """Without a GPU, SGLang has a path in torch for all else."""
    import torch

    helpers = _helpers()

    def sort(ids, block, experts):
        size = -(-(ids.numel() + (experts + 1) * (block - 1)) // block) * block
        results = [torch.empty(each, dtype=torch.int32, device=ids.device) for each in (size, size // block, 1)]
        helpers.align(ids % (experts + 1), experts + 1, block, *results)
        results[1].masked_fill_(results[1] == experts, -1)
        return results

    moe.moe_align_block_size, moe._has_vllm_ops = sort, False
    moe.moe_sum_reduce_triton = lambda parts, out, factor: helpers.moe_sum(parts, out)
    kernels = sys.modules[moe.invoke_fused_moe_kernel.__module__]
    kernels.scaled_fp8_quant = _quantised
    kernels.per_token_group_quant_fp8 = lambda x, group: _quantised(x, group=group)
    if moe._is_cuda:
        kernels.sglang_per_token_group_quant_fp8 = kernels.per_token_group_quant_fp8
        moe.silu_and_mul = lambda x, out, **_: helpers.silu_and_mul(out, x)
        moe._use_moe_sum_reduce_torch_compile = lambda tokens: False
    else:
        sys.modules[moe.try_get_optimal_moe_config.__module__].get_device_name = lambda: "CPU"


def _teach_the_interpreter_bf16(interpreter):
    """It holds bf16 as integers, and would multiply and convert those."""
    import numpy as np
    import torch

    tl, builder = interpreter.tl, interpreter.InterpreterBuilder
    dot, cast, binary, narrow = builder.create_dot, builder.cast_impl, builder.binary_op, {"bf16": torch.bfloat16}
    narrow["fp8e4nv"] = torch.float8_e4m3fn

    def wide(handle):
        if (dtype := narrow.get(handle.dtype.scalar.name)) is None:
            return handle
        bits = torch.from_numpy(np.array(handle.data).view(f"int{8 * dtype.itemsize}"))
        return interpreter.TensorHandle(bits.view(dtype).float().numpy(), tl.float32)

    def as_type(handle, wanted):
        if wanted.scalar != tl.bfloat16:
            return cast(None, handle, wanted)
        rounded = torch.from_numpy(np.array(handle.data, np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)

    def binary_op(self, a, b, op):
        result = binary(self, wide(a), wide(b), op)
        return as_type(result, tl.bfloat16) if a.dtype.scalar == tl.bfloat16 else result

    def create_dot(self, a, b, *others):
        if os.environ.get("STANDIN_ENGINES"):  # no test depends on real speed
            clock.install()
            clock.spend(1)
        return dot(self, wide(a), wide(b), *others)

    builder.create_dot = create_dot
    builder.cast_impl = lambda self, handle, wanted: as_type(wide(handle), wanted)
    builder.create_fp_to_fp = lambda self, handle, wanted, rounding: as_type(wide(handle), wanted)
    builder.binary_op = binary_op
