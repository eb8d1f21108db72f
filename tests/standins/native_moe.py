"""In place of the MoE kernels of a real aiter.

aiter's own Python runs up to each stage's launcher, so it decides what reaches a kernel: a bias or a clamp that it
does not hand over is missing from the result, as on a GPU. The result comes from aiter's own torch reference.
"""

import inspect
import sys
from functools import wraps
from importlib import import_module
from types import SimpleNamespace

import torch

from standins.natives import CALLS, spend

_FIRST_STAGES = (
    *("ck_moe_stage1", "cktile_moe_stage1", "asm_stage1"),
    *("_flydsl_stage1_wrapper", "_opus_a8w4_stage1_wrapper", "_mxfp4_a4w4_stage1_fw"),
)
_SECOND_STAGES = ("cktile_moe_stage2", "_flydsl_stage2_wrapper", "_flydsl_v2_stage2_wrapper", "_mxfp4_a4w4_stage2_fw")
_SORTING_QUANTISERS = ("fused_dynamic_mxfp4_quant_moe_sort", "fused_dynamic_mxfp8_quant_moe_sort")


def timed(names, block_m, ksplit):
    """A pair takes a time of its own, not the sum of its stages' times."""
    CALLS.append((*names, block_m, ksplit))
    spend(f"{' '.join(names)}{f' ksplit{ksplit}' if ksplit > 1 else ''}".strip())


def install(module):
    _pretend_flydsl(module)
    seen = SimpleNamespace(launches={})

    def record(owner, name, stage):
        @wraps(getattr(owner, name))
        def launch(x, w1, w2, sorted_ids, expert_ids, valid, out, topk, **options):
            seen.launches[stage] = SimpleNamespace(function=name, options=options, is_quantised=x.itemsize == 1)
            blank = torch.zeros(len(x), topk, w1.shape[1] // 2, dtype=torch.bfloat16)
            return blank if out is None else out

        setattr(owner, name, launch)

    for stage, names in ((1, _FIRST_STAGES), (2, _SECOND_STAGES)):
        for name in filter(vars(module).__contains__, names):
            record(module, name, stage)
    record(module.aiter, "ck_moe_stage2_fwd", 2)
    if hasattr(module, "_opus_a8w4"):
        record(module._opus_a8w4, "opus_a8w4_stage2_wrapper", 2)
    for name in _SORTING_QUANTISERS:
        setattr(module, name, _blank_quantised)
    module.get_quant = lambda kind: _blank_quantised if kind != module.QuantType.No else lambda x, **_: (x, None)

    choose, sort, two_stages = module.get_2stage_cfgs, module.moe_sorting, module.fused_moe_2stages
    one_stage = module.fused_moe_1stage

    @wraps(choose.__wrapped__)
    def remember(*args, **options):
        seen.chosen = choose(*args, **options)
        return seen.chosen

    def sort_and_remember(*args, **options):
        given = inspect.signature(sort).bind(*args, **options).arguments
        ids, mask = given["topk_ids"], given.get("expert_mask")
        if mask is not None and not given.get("flat"):
            ids = torch.where(mask.bool(), mask.cumsum(0) - 1, -1)[ids.long()]
        seen.routing = given["topk_weights"], ids
        return sort(*args, **options)

    def run_two_stages(*args, **options):
        two_stages(*args, **options)
        first, second = seen.launches[1], seen.launches[2]
        timed([_name(first), _name(second)], seen.chosen.block_m, seen.chosen.ksplit)
        kernel = SimpleNamespace(
            is_interleaved=_reads_interleaved(module, first),
            quantises=first.is_quantised or first.function.startswith("_mxfp4"),
            is_fused=bool(getattr(seen.chosen, "fuse_quant", getattr(seen.chosen, "fuse_fp4_quant", ""))),
            first=first.options,
            bias2=second.options.get("bias2"),
        )
        return _result(module, inspect.signature(two_stages).bind(*args, **options).arguments, seen.routing, kernel)

    @wraps(one_stage)
    def run_one_stage(*args, **options):
        given = inspect.signature(one_stage).bind(*args, **options).arguments
        timed([given["kernelName"]], seen.chosen.block_m, 0)
        kernel = SimpleNamespace(is_interleaved=False, quantises=True, is_fused=True, first={}, bias2=None)
        return _result(module, given, seen.routing, kernel)

    remember.cache_clear = choose.cache_clear
    module.get_2stage_cfgs, module.moe_sorting = remember, sort_and_remember
    module.fused_moe_2stages, module.fused_moe_1stage = run_two_stages, run_one_stage


def install_quantiser(module):
    """v0.1.14 quantises to MXFP8 between the stages with a Triton kernel whose output it allocates on "cuda"."""
    module.fused_quant_fp8_sort = _blank_quantised


def _pretend_flydsl(module):
    """Only its lists of kernels are needed, and they import one helper of FlyDSL's."""
    sys.modules.setdefault("aiter.ops.flydsl.kernels.tensor_shim", SimpleNamespace(ptr_arg=None))
    sys.modules["aiter.ops.flydsl.grouped_moe_gfx1250"] = SimpleNamespace(
        grouped_gemm_gfx1250_a8w4=lambda *a, **k: None
    )
    import_module("aiter.ops.flydsl.moe_kernels")
    module.is_flydsl_available = lambda: True


def _blank_quantised(x, **_):
    return torch.zeros(x.shape, dtype=torch.uint8), torch.ones(1)


def _name(launch):
    names = (value for key, value in launch.options.items() if key.startswith("kernelName"))
    return next(names, "cktile")


def _reads_interleaved(module, first):
    """Each kernel has one layout of gate and up rows, whatever the call says."""
    options = first.options
    if first.function == "cktile_moe_stage1":
        has_layouts = "post_activation_layout" in inspect.signature(module.cktile_moe_stage1).parameters
        is_split = options.get("split_k", 1) > 1
        return not is_split or (has_layouts and options.get("post_activation_layout") != "standard")
    return options.get("interleave") or "_gui" in _name(first) or "opus" in first.function


def _result(module, given, routing, kernel):
    kind, weighs_first = given["quant_type"], bool(given["doweight_stage1"])
    w1, w1_scale = _plain(given["w1"], given["w1_scale"], kernel.is_interleaved)
    w2, w2_scale = _plain(given["w2"], given["w2_scale"], False)

    def quantised(x):
        return _quantised(module, x, kind, given["q_dtype_a"]) if kernel.quantises else (x, None)

    x, x_scale = quantised(given["hidden_states"])
    handed = {name: kernel.first.get(name) for name in ("swiglu_limit", "situ_beta", "situ_linear_beta")}
    activated = module.torch_moe_stage1(
        *(x, w1, w2, *routing, torch.float32 if kernel.is_fused else torch.bfloat16, given["activation"], kind),
        *(x_scale, w1_scale, kernel.first.get("bias1"), weighs_first),
        **{name: value for name, value in handed.items() if value is not None and name in _options_of(module)},
    )
    if kind == module.QuantType.per_Tensor:  # the rows of other ranks' experts hold whatever the buffer did
        unwritten = torch.empty_like(activated) if given.get("a2_scale") is None else torch.zeros_like(activated)
        activated = torch.where((routing[1] >= 0)[..., None], activated, unwritten)
    h, h_scale = quantised(activated.flatten(0, 1))
    if given.get("a2_scale") is not None:
        h, h_scale = module.aiter.get_torch_quant(kind)(activated.flatten(0, 1), given["a2_scale"], quant_dtype=h.dtype)
    if kind == module.QuantType.per_Token:
        h_scale = h_scale.view(*activated.shape[:2], 1)
    scales = (w2_scale, h_scale, kernel.bias2, not weighs_first)
    return module.torch_moe_stage2(h, w1, w2, *routing, torch.bfloat16, kind, *scales)


def _options_of(module):
    return inspect.signature(module.torch_moe_stage1).parameters


def _quantised(module, x, kind, dtype):
    if kind != module.QuantType.per_1x32 or dtype == torch.float4_e2m1fn_x2:
        return module.aiter.get_torch_quant(kind)(x, quant_dtype=dtype)
    # Its reference takes MXFP8 activations that are dequantised already, and older releases have no quantiser for them.
    blocks = x.float().unflatten(-1, (-1, 32))
    scales = (blocks.abs().amax(-1, keepdim=True).clamp(min=2**-100) / 448).log2().ceil().exp2()
    return ((blocks / scales).to(dtype).float() * scales).flatten(-2), None


def _plain(weights, scales, is_interleaved):
    """As aiter's reference takes them: in rows, with gate before up."""
    experts, rows, _ = weights.shape
    values = weights.view(torch.uint8)
    if weights.dtype == torch.int4:
        nibbles = torch.stack([values & 15, values >> 4], -1).view(experts, rows, -1, 4, 2).transpose(-1, -2)
        values = (nibbles.reshape(experts, rows, -1) << 4).view(torch.int8) >> 4
        scales = scales.view(experts, -1, rows, 2).transpose(2, 3).reshape(experts, -1, rows)
    values = values.view(experts, rows // 16, -1, 16, 16).transpose(2, 3).reshape(experts, rows, -1)
    if scales is not None and scales.itemsize == 1:
        columns = values.shape[2] // (16 if weights.dtype == torch.float4_e2m1fn_x2 else 32)
        tiles = scales.view(torch.uint8).view(-1, scales.shape[1] // 8, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
        scales = tiles.reshape(-1, scales.shape[1])[: experts * rows, :columns].reshape(experts, rows, columns)
        if is_interleaved:
            values, scales = (
                t.view(experts, -1, 2, 16, t.shape[2]).transpose(1, 2).reshape(t.shape) for t in (values, scales)
            )
    return values.view(weights.dtype), scales
