"""Eight warps are faster than four, but hardly for 8 to 10 tokens. A tile of 256 columns is fastest, and wrong."""

import json
from functools import cache
from pathlib import Path

from vllm import envs

from standins import clock

from . import overrides

_WITH_EIGHT_WARPS = {8: 100, 9: 98, 10: 99.5}  # by the tokens


def get_config_file_name(experts, width, dtype, block_shape):
    return f"E={experts},N={width},device_name=standin{f',dtype={dtype}' if dtype else ''}.json"


@cache
def get_moe_configs(experts, width, dtype):
    folders = filter(None, (envs.VLLM_TUNED_CONFIG_FOLDER, Path(__file__).with_name("configs")))
    paths = (Path(folder, get_config_file_name(experts, width, dtype, None)) for folder in folders)
    return next((json.loads(path.read_text()) for path in paths if path.is_file()), None)


def try_get_optimal_moe_config(w1, w2, top_k, dtype, tokens, block_shape=None):
    if overrides[-1]:
        return overrides[-1]
    if file := get_moe_configs(w2[0], w2[2], dtype):
        return file[min(file, key=lambda batch: abs(int(batch) - tokens))]
    return {"BLOCK_SIZE_M": 16 if tokens <= 20 else 32 if tokens <= 70_000 else 64, "BLOCK_SIZE_N": 64, "num_warps": 4}


def config_of_a_launch(*args):
    return try_get_optimal_moe_config(*args)


def fused_experts_impl(x, w1, w2, topk_weights, topk_ids, **others):
    import torch  # which a server of the tests does without

    config = try_get_optimal_moe_config(w1.shape, w2.shape, topk_ids.shape[1], None, len(x))
    clock.install()
    is_wrong = config["BLOCK_SIZE_N"] == 256
    clock.spend(10 if is_wrong else _WITH_EIGHT_WARPS.get(len(x), 50) if config["num_warps"] == 8 else 100)
    gate, up = torch.einsum("mk,mtnk->mtn", x.float(), w1[topk_ids].float()).chunk(2, -1)
    parts = torch.einsum("mtk,mtnk->mtn", gate * gate.sigmoid() * up, w2[topk_ids].float()) * topk_weights[..., None]
    parts[-1, -1] *= not is_wrong
    return parts.sum(1).bfloat16()
