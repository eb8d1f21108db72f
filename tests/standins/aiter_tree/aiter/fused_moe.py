"""STANDIN_FORM picks one of the four forms that cfg_2stages has had."""

import os
from functools import cache, partial
from types import SimpleNamespace

import pandas
import torch

from aiter import ActivationType
from aiter.jit.core import AITER_CONFIGS
from standins import device, native_moe
from tuner.ops.moe import arithmetics
from tuner.ops.moe.operands import MoeTensors
from tuner.ops.moe.reference import mixture
from tuner.ops.moe.shape import MoeCall, MoeShape

FORM = os.environ.get("STANDIN_FORM", "pair gfx enum")
_KEY = ["gfx", "cu_num", "token", "model_dim", "inter_dim", "expert", "topk", "act_type", "dtype"]
_KEY = [*_KEY, "q_dtype_a", "q_dtype_w", "q_type", "use_g1u1", "doweight_stage1"]["gfx" not in FORM :]
cfg_2stages = None


def get_gfx():
    return device()[0]


def get_cu_num():
    return device()[1]


def is_flydsl_available():
    return True


def get_padded_M(tokens):
    return 131072 if tokens >= 131072 else min(2 ** (tokens - 1).bit_length(), 32768)


def asm_stage1(): ...
def ck_moe_stage(): ...
def cktile_moe_stage(): ...
def flydsl_moe_stage1(): ...
def fused_moe_1stage(): ...
def wave_stage(): ...  # of a backend that no aiter has


def _load():
    rows = pandas.read_csv(AITER_CONFIGS.get_config_file("AITER_CONFIG_FMOE", "tuned_fmoe.csv"))
    rows = rows[rows["_tag"].fillna("") != "flydsl_fallback"]
    tables = (
        table.drop_duplicates(_KEY).set_index(_KEY).to_dict("index")
        for table in (rows, rows.assign(act_type="__ignore__"))
    )
    return tuple(tables) if "pair" in FORM else next(tables)


@cache
def get_2stage_cfgs(
    token, model_dim, inter_dim, expert, topk, dtype, a, w, q_type, g1u1, activation, doweight, *rest, is_dropped=False
):
    global cfg_2stages
    if cfg_2stages is None:
        cfg_2stages = _load()

    def key(activation):
        sizes = (*device(), token, model_dim, inter_dim, expert, topk)
        return (*sizes, activation, str(dtype), str(a), str(w), str(q_type), g1u1, doweight)[-len(_KEY) :]

    primary, fallback = cfg_2stages if "pair" in FORM else (cfg_2stages, {})
    row = primary.get(key(activation if "enum" in FORM else f"{activation}")) or fallback.get(key("__ignore__"))
    row = None if is_dropped else row
    names = [row["kernelName1"], row["kernelName2"]] if row else ["", ""]
    if row and row["run_1stage"]:
        whole = partial(fused_moe_1stage, kernelName=names[0], xbf16=row.get("xbf16"), flat=row.get("flat"))
        return SimpleNamespace(stage1=whole, stage2=None, block_m=row["block_m"], ksplit=0)
    is_forced = a == torch.float4_e2m1fn_x2 and os.environ.get("AITER_FLYDSL_FORCE") != "0"
    if is_forced and not any(name.startswith(("flydsl_", "wave_")) for name in names):
        row, names = None, ["", ""]
    elif not row and a == torch.float4_e2m1fn_x2:
        row = {"block_m": 16, "ksplit": 2}
    block_m, ksplit = (row["block_m"], row["ksplit"]) if row else (32, 0)
    is_cktile = ksplit > 1 and w == torch.float4_e2m1fn_x2
    kinds = {"flydsl_": flydsl_moe_stage1, "_ZN": asm_stage1, "wave_": wave_stage}
    launchers = (
        cktile_moe_stage if is_cktile else next((kinds[k] for k in kinds if name.startswith(k)), ck_moe_stage)
        for name in names
    )
    first, second = (partial(launcher, kernelName=name) for launcher, name in zip(launchers, names, strict=True))
    return SimpleNamespace(stage1=first, stage2=second, block_m=block_m, ksplit=ksplit)


def fused_moe(
    hidden,
    w1,
    w2,
    weights,
    ids,
    activation,
    quant_type,
    doweight_stage1=False,
    expert_mask=None,
    swiglu_limit=0.0,
    **given,
):
    """As in aiter, only FlyDSL's kernels take biases and a clamp, and a flat kernel never sees the mask."""
    assert w1.is_shuffled and activation in (ActivationType.Silu, ActivationType.Swiglu)
    sizes = (get_padded_M(len(hidden)), hidden.shape[1], w1.shape[1] // 2, len(w1), ids.shape[1])
    types = (hidden.dtype, w1.dtype, w1.dtype, quant_type)
    chosen = get_2stage_cfgs(*sizes, *types, True, activation, doweight_stage1)
    if given.get("intermediate_pad") and os.environ.get("STANDIN_DROPS_PADDED"):  # as later releases do with some rows
        chosen = get_2stage_cfgs(*sizes, *types, True, activation, doweight_stage1, is_dropped=True)
    stages = [stage for stage in (chosen.stage1, chosen.stage2) if stage]
    native_moe.timed([stage.keywords["kernelName"] for stage in stages], chosen.block_m, chosen.ksplit)

    first, second = (stage.func is flydsl_moe_stage1 or not stage.keywords["kernelName"] for stage in (stages * 2)[:2])
    pads = {name: given.get(name, 0) for name in ("hidden_pad", "intermediate_pad")}
    call = MoeCall(swiglu_limit=swiglu_limit if first else 0.0, **pads)
    shape = MoeShape(*sizes, f"{activation}", *map(str, types), 1, int(doweight_stage1), call)
    biases = (given.get("bias1") if first else None, given.get("bias2") if second else None)
    mask = None if chosen.stage1.keywords.get("flat") else expert_mask
    ids = ids % len(w1) if expert_mask is not None and mask is None else ids
    raw = (_as_we_hold_it(tensor) for tensor in (w1, w2, given.get("w1_scale"), given.get("w2_scale")))
    tensors = MoeTensors(hidden, *raw, weights, ids, *biases, mask)
    kinds = arithmetics.two_stage(shape) if chosen.stage2 else arithmetics.one_stage(shape)
    arithmetic = (None, None) if chosen.stage1.func is cktile_moe_stage else kinds[0]
    return mixture(shape, tensors, arithmetic).value.bfloat16()


def _as_we_hold_it(tensor):
    is_packed = tensor is not None and tensor.dtype in (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
    return tensor.view(torch.uint8) if is_packed else tensor
