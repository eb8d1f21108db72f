"""The layers of a Hugging Face config.json, as vLLM and SGLang fuse and shard them."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.errors import InputError
from tuner.files import read_text
from tuner.machine import Device
from tuner.models.devices import MI355X
from tuner.models.engines import Engine
from tuner.models.layers import Experts, Layer, Linear, Quant
from tuner.padding import round_up

_WRAPPED = ("text_config", "language_config", "llm_config", "thinker_config")
_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts")
_TOPK = ("num_experts_per_tok", "experts_per_token", "num_experts_per_token")


@dataclass(frozen=True)
class Serving:
    """How the user says that the model is served."""

    tp: int = 1
    ep: int = 1
    max_tokens: int = 32768
    call: tuple[tuple[str, str], ...] = ()  # options that no key holds, by their names in `Shape.call_cells`
    engine: Engine | None = None
    quant: Quant | None = None  # in place of the model's own
    device: Device = MI355X


@dataclass(frozen=True)
class Model:
    layers: list[Layer]
    notes: list[str]


def call_options(pairs: Iterable[str] | None = None, **named: object) -> tuple[tuple[str, str], ...]:
    """`Serving.call` from texts NAME=VALUE, and from the named options that are not None."""
    options = {name: str(value) for name, value in named.items() if value is not None}
    for pair in pairs or ():
        name, _, value = (part.strip() for part in pair.partition("="))
        if not name or not value:
            raise InputError(f"{pair[:40]!r} is no option of a call, such as beta=4")
        options[name.lower().replace("-", "_")] = value
    return tuple(sorted(options.items()))


class _Config:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def get(self, *names: str) -> int:
        """The first of them that is set, or 0."""
        name = next((name for name in names if self.values.get(name)), None)
        if name and (type(self.values[name]) is not int or self.values[name] < 0):
            raise ValueError(f"{name} must be a positive whole number, not {self.values[name]!r}")
        return int(self.values[name]) if name else 0

    def need(self, *names: str) -> int:
        if not (value := self.get(*names)):
            raise ValueError(f"it has no {names[0]}, so it is not the config.json of a transformer that we know")
        return value

    def limit(self) -> float:
        """The clamp in the experts' activation, or 0."""
        limit = self.values.get("swiglu_limit") or 0
        if type(limit) not in (int, float) or not 0 <= limit < math.inf:
            raise ValueError(f"swiglu_limit must be a positive number, not {limit!r}")
        return float(limit)


def read_model(path: Path, serving: Serving) -> Model:
    text = read_text(path)
    try:
        config = _Config(_language_model(json.loads(text)))
        is_gpt_oss = config.values.get("model_type") == "gpt_oss"
        dense = [] if is_gpt_oss else [*_attention(config, serving.tp), *_mlps(config, serving.tp)]
        layers: list[Layer] = [*(Linear("dense", n, k) for n, k in dense), *_experts(config, serving, is_gpt_oss)]
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not JSON: {error.msg}") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    notes = ["its dense layers are bf16, and its experts use Swiglu with a bias"] if is_gpt_oss else []
    return Model(list(dict.fromkeys(layers)), notes)


def _language_model(config: object) -> Mapping[str, Any]:
    if not isinstance(config, dict):
        raise ValueError("not a JSON object, as a config.json is")
    inner = next((config[name] for name in _WRAPPED if isinstance(config.get(name), dict)), None)
    return _language_model(inner) if inner else config


def _share(size: int, parts: int, what: str, flag: str = "--tp") -> int:
    if size % parts:
        raise ValueError(f"{what} = {size} does not divide by {flag} {parts}")
    return size // parts


def _attention(config: _Config, tp: int) -> Iterator[tuple[int, int]]:
    """(N, K) of each projection."""
    hidden, all_heads = config.need("hidden_size"), config.need("num_attention_heads")
    heads = _share(all_heads, tp, "num_attention_heads")
    if kv_rank := config.get("kv_lora_rank"):  # latent attention, whose first projections are not sharded
        q_rank, rope = config.get("q_lora_rank"), config.need("qk_rope_head_dim")
        plain, value = config.need("qk_nope_head_dim"), config.need("v_head_dim")
        yield q_rank + kv_rank + rope, hidden
        yield heads * (plain + rope), q_rank or hidden
        yield heads * (plain + value), kv_rank
        yield hidden, heads * value
        return
    head = config.get("head_dim") or hidden // all_heads
    kv_heads = config.get("num_key_value_heads") or all_heads
    kv_heads = _share(kv_heads, tp, "num_key_value_heads") if kv_heads > tp else 1
    is_gated = config.values.get("attn_output_gate") or config.values.get("model_type") == "qwen3_next"
    yield ((2 if is_gated else 1) * heads + 2 * kv_heads) * head, hidden
    yield hidden, heads * head
    if value_heads := config.get("linear_num_value_heads"):  # the gated delta layers between them
        values = value_heads * config.need("linear_value_head_dim")
        keys = config.need("linear_num_key_heads") * config.need("linear_key_head_dim")
        yield _share(2 * (keys + values), tp, "the width of linear attention"), hidden
        yield hidden, values // tp


def _expert_width(config: _Config) -> int:
    return config.need("moe_intermediate_size", "intermediate_size")


def _shared_width(config: _Config) -> int:
    count = config.get("n_shared_experts", "num_shared_experts") or int("intermediate_size_mlp" in config.values)
    return config.get("shared_expert_intermediate_size") or count * _expert_width(config)


def _mlps(config: _Config, tp: int) -> Iterator[tuple[int, int]]:
    """Gate with up, and down, of the dense layers and of shared experts that run on their own."""
    is_moe = bool(config.get(*_EXPERTS))
    has_dense_layers = (
        not is_moe
        or config.get("first_k_dense_replace")
        or config.values.get("mlp_only_layers")
        or config.get("decoder_sparse_step", "interleave_moe_layer_step") > 1
    )
    dense = config.need("intermediate_size_mlp", "intermediate_size") if has_dense_layers else 0
    for width in filter(None, (dense, is_moe and _shared_width(config))):
        share = _share(width, tp, "intermediate_size")
        yield 2 * share, config.need("hidden_size")
        yield config.need("hidden_size"), share


def _experts(config: _Config, serving: Serving, is_gpt_oss: bool) -> Iterator[Experts]:
    if not (count := config.get(*_EXPERTS)):
        return
    local, topk = _share(count, serving.ep, "the number of experts", "--ep"), config.need(*_TOPK)
    # Ranks that hold different experts do not also split each one.
    ranks = _share(serving.tp, serving.ep, "--tp", "--ep") if serving.tp > serving.ep else 1
    hidden, width = config.need("hidden_size"), _share(_expert_width(config), ranks, "the experts' width")
    if is_gpt_oss:
        model_dim, inter_dim = round_up(hidden, 256), round_up(width, 256)
        pads: dict[str, Any] = {"model_pad": model_dim - hidden, "inter_pad": inter_dim - width}
        yield Experts(
            "experts", model_dim, inter_dim, local, topk, activation="Swiglu", bias=True, limit=config.limit(), **pads
        )
        return
    yield Experts("experts", hidden, round_up(width, 64), local, topk, limit=config.limit())
    shared, rest = divmod(_shared_width(config), _expert_width(config))
    if shared and not rest:  # servers can run them as further experts that every token gets
        yield Experts(
            "experts", hidden, round_up(width, 64), local + shared, topk + shared, shared=shared, limit=config.limit()
        )
