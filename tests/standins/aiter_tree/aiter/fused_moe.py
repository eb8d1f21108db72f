"""STANDIN_FORM picks one of the four forms that cfg_2stages has had."""

import os
from functools import cache, partial
from types import SimpleNamespace

import pandas
import torch

from aiter.jit.core import AITER_CONFIGS
from standins import native_moe

FORM = os.environ.get("STANDIN_FORM", "pair gfx enum")
_KEY = ["gfx", "cu_num", "token", "model_dim", "inter_dim", "expert", "topk", "act_type", "dtype"]
_KEY = [*_KEY, "q_dtype_a", "q_dtype_w", "q_type", "use_g1u1", "doweight_stage1"]["gfx" not in FORM :]
cfg_2stages = None


def get_gfx():
    return "gfx950"


def get_cu_num():
    return 256


def is_flydsl_available():
    return True


def get_padded_M(tokens):
    return 131072 if tokens >= 131072 else min(2 ** (tokens - 1).bit_length(), 32768)


def ck_moe_stage(): ...
def cktile_moe_stage(): ...
def _flydsl_stage1_wrapper(): ...


def _load():
    rows = pandas.read_csv(AITER_CONFIGS.get_config_file("AITER_CONFIG_FMOE", "tuned_fmoe.csv"))
    rows = rows[rows["_tag"].fillna("") != "flydsl_fallback"]
    tables = (
        table.drop_duplicates(_KEY).set_index(_KEY).to_dict("index")
        for table in (rows, rows.assign(act_type="__ignore__"))
    )
    return tuple(tables) if "pair" in FORM else next(tables)


@cache
def get_2stage_cfgs(token, model_dim, inter_dim, expert, topk, dtype, a, w, q_type, g1u1, activation, doweight, *rest):
    global cfg_2stages
    if cfg_2stages is None:
        cfg_2stages = _load()

    def key(act_type):
        types = map(str, (dtype, a, w, q_type))
        return ("gfx950", 256, token, model_dim, inter_dim, expert, topk, act_type, *types, g1u1, doweight)[
            -len(_KEY) :
        ]

    primary, fallback = cfg_2stages if "pair" in FORM else (cfg_2stages, {})
    row = primary.get(key(activation if "enum" in FORM else str(activation))) or fallback.get(key("__ignore__"))
    names = [row["kernelName1"], row["kernelName2"]] if row else ["", ""]
    if not any(name.startswith("flydsl_") for name in names) and os.environ.get("AITER_FLYDSL_FORCE") != "0":
        row, names = None, ["", ""]
    block_m, ksplit = (row["block_m"], row["ksplit"]) if row else (32, 0)
    stages = (
        partial(
            cktile_moe_stage if ksplit > 1 else _flydsl_stage1_wrapper if "flydsl" in name else ck_moe_stage,
            kernelName=name,
        )
        for name in names
    )
    return SimpleNamespace(stage1=next(stages), stage2=next(stages), block_m=block_m, ksplit=ksplit)


def fused_moe(
    hidden, w1, w2, weights, ids, activation, quant_type, w1_scale, w2_scale, hidden_pad=0, intermediate_pad=0, **more
):
    assert w1.is_shuffled and w1.dtype == torch.float4_e2m1fn_x2
    sizes = (get_padded_M(len(hidden)), hidden.shape[1], w1.shape[1] // 2, len(w1), ids.shape[1])
    chosen = get_2stage_cfgs(*sizes, hidden.dtype, w1.dtype, w1.dtype, quant_type, True, activation, False)
    return native_moe.moe(chosen, hidden, w1, w2, weights, ids, w1_scale, w2_scale, (hidden_pad, intermediate_pad))
