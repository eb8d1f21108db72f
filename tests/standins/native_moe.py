"""In place of aiter's native MoE kernels."""

import inspect

import torch

from standins.natives import CALLS, spend
from tuner.ops.moe.reference import moe_reference


def moe(chosen, hidden, w1, w2, weights, ids, w1_scale, w2_scale, pads=(0, 0)):
    """A pair takes a time of its own, not the sum of its stages' times."""
    names = [stage.keywords.get("kernelName", "") for stage in (chosen.stage1, chosen.stage2)]
    CALLS.append((*names, chosen.block_m, chosen.ksplit))
    spend(f"cktile{chosen.ksplit}" if chosen.ksplit > 1 else " ".join(names).strip())
    raw = [tensor.view(torch.uint8) for tensor in (w1, w2, w1_scale, w2_scale)]
    arithmetic = (None, None) if chosen.ksplit > 1 else ("hip", "hip")
    return moe_reference(hidden, *raw, weights, ids, arithmetic, *pads).value.bfloat16()


def install(module):
    """The public op runs as far as its two stages, which between them are all native code."""
    signature, choose, chosen = inspect.signature(module.fused_moe_2stages), module.get_2stage_cfgs, []

    def remember(*args, **options):
        chosen[:] = [choose(*args, **options)]
        return chosen[0]

    def stages(*args, **options):
        given = signature.bind(*args, **options).arguments
        tensors = (given[name] for name in ("hidden_states", "w1", "w2"))
        return moe(chosen[0], *tensors, *routing, given["w1_scale"], given["w2_scale"])

    def sort(topk_ids, topk_weights, *args, **options):
        routing[:] = [topk_weights, topk_ids]
        return real_sort(topk_ids, topk_weights, *args, **options)

    routing, real_sort = [], module.moe_sorting
    remember.cache_clear, remember.__wrapped__ = choose.cache_clear, choose.__wrapped__
    module.get_2stage_cfgs, module.moe_sorting, module.fused_moe_2stages = remember, sort, stages
