"""A block's MLP, or its router and experts, as the engines fuse, shard and pad them."""

from collections.abc import Iterator
from dataclasses import replace

from tuner.core.layers import MXFP4_KINDS, Experts, Layer, Linear, Quant
from tuner.core.shape import round_up
from tuner.workload.models.block import Block, share
from tuner.workload.models.config import Config, Unknown
from tuner.workload.models.engines import Rules

_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts")
_TOPK = ("num_experts_per_tok", "experts_per_token", "num_experts_per_token", "top_k_experts")
_SHARED_WIDTH = (
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
    *("shared_intermediate_size", "share_expert_dim"),
)
_ACTIVATIONS = {"": "Silu", "silu": "Silu", "swish": "Silu", "swigluoai": "Swiglu", "situ": "Situv2"}
_UNGATED = ("gpt_neox", "nemotron", "nemotron_h", "phi", "starcoder2")
_NAMES = {  # by model type, where a checkpoint does not call the module with the experts "mlp"
    **dict.fromkeys(("mixtral", "minimax_m2", "minimax_m3", "kimi_linear"), "block_sparse_moe"),
    "llama4_text": "feed_forward",
    "deepseek_v4": "ffn",
    "nemotron_h": "mixer",
}


def has_experts(config: Config) -> bool:
    return bool(config.get(*_EXPERTS))


def _is_sparse(block: Block) -> bool:
    """Tells whether this block has experts."""
    config, index = block.config, block.index
    kind, marked = config.entry("mlp_layer_types", index), config.entry("moe_layer_freq", index)
    if not has_experts(config) or block.letter:
        return block.letter == "E"
    if kind or marked is not None:
        return kind == "sparse" if kind else bool(marked)
    if index < config.get("first_k_dense_replace") or index in config.items("mlp_only_layers"):
        return False
    step, every = config.get("decoder_sparse_step", "interleave_moe_layer_step"), config.get("moe_layer_freq")
    return (index + 1) % (step or 1) == 0 and index % (every or 1) == 0


def _activation_name(config: Config) -> str:
    return config.text("mlp_hidden_act", "hidden_act", "hidden_activation")


def _is_gated(block: Block) -> bool:
    return block.model_type not in _UNGATED and _activation_name(block.config) != "relu2"


def _projections(block: Block, module: str, width: int) -> Iterator[Linear]:
    width, hidden, bias = block.share(width, "intermediate_size"), block.hidden, bool(block.config.value("mlp_bias"))
    if _is_gated(block):
        yield block.linear(module, "gate_up_proj", 2 * width, hidden, "gate_proj", "up_proj", bias=bias)
    else:
        yield block.linear(module, "up_proj", width, hidden, bias=bias)
    yield block.linear(module, "down_proj", hidden, width, bias=bias)


def mlp(block: Block) -> Iterator[Linear]:
    config = block.config
    is_beside_experts = config.value("enable_moe_block", "top_k_experts")  # as in Gemma 4
    names = ("dense_intermediate_size", "intermediate_size_mlp", "intermediate_size")
    config.get(*names)  # understood, even if no block has an MLP
    if block.letter in ("", "-") and (is_beside_experts or not _is_sparse(block)):
        module = _NAMES[block.model_type] if block.model_type in ("llama4_text", "nemotron_h") else "mlp"
        yield from _projections(block, module, config.get(*names) or config.need("intermediate_size"))


def around_experts(block: Block) -> Iterator[Linear]:
    """Yields the router, and the projections into and out of latent experts."""
    if not _is_sparse(block):
        return
    config, hidden = block.config, block.hidden
    has_shared_gate = block.rules.routes_shared and config.get("shared_expert_intermediate_size")
    outputs = config.need(*_EXPERTS) + (1 if has_shared_gate else 0)
    yield block.plain("router", outputs, hidden, bias=block.model_type == "gpt_oss")
    if latent := _latent_dim(config):
        is_nemotron = block.model_type == "nemotron_h"
        into = "fc1_latent_proj" if is_nemotron else "routed_expert_down_proj"
        out_of = "fc2_latent_proj" if is_nemotron else "routed_expert_up_proj"
        yield block.linear(_module(block), into, latent, hidden)
        yield block.linear(_module(block), out_of, hidden, latent)


def shared_experts(block: Block) -> Iterator[Linear]:
    """Returns the shared experts where they run on their own."""
    if _is_sparse(block) and (width := _shared_width(block)) and not _fused_count(block):
        yield from _projections(block, _shared_module(block), width)


def experts(block: Block) -> Iterator[Layer]:
    if not _is_sparse(block):
        return
    config, serving, rules = block.config, block.serving, block.rules
    local = share(config.need(*_EXPERTS), serving.ep, "the number of experts", "--ep")
    # Ranks that hold different experts do not also split each one.
    ranks = share(serving.tp, serving.ep, "--tp", "--ep") if serving.tp > serving.ep else 1
    model_dim, width = _latent_dim(config) or block.hidden, share(_width(config), ranks, "the experts' width")
    topk, limit, shared, quant = config.need(*_TOPK), config.number("swiglu_limit"), _fused_count(block), _quant(block)
    multiple = rules.expert_multiples.get(quant, 1)
    if quant in MXFP4_KINDS:
        multiple = rules.expert_multiple_by_model.get(block.model_type, multiple)
    padded_dim = round_up(model_dim, multiple) if quant in MXFP4_KINDS else model_dim
    betas = (config.number("activation_situ_beta"), config.number("activation_situ_linear_beta"))
    layer = Experts(
        name="experts",
        model_dim=padded_dim,
        inter_dim=round_up(width, multiple),
        count=local + shared,
        topk=topk + shared,
        quant=quant,
        activation=_activation(block),
        is_gated=_is_gated(block),
        shared=shared,
        bias=block.model_type == "gpt_oss",
        limit=limit,
        betas=betas if all(betas) else (),
        model_pad=_told(padded_dim - model_dim, quant, rules),
        inter_pad=_told(round_up(width, multiple) - width, quant, rules),
        is_interleaved=quant in (Quant.MXFP4_FP8, Quant.MXFP8) or (quant is Quant.MXFP4_WEIGHTS and rules.interleaves),
        spare_slot=bool(shared) and serving.ep > 1 and rules.adds_spare_slot,
        weighs_input=block.model_type == "llama4_text",
    )
    if quant is Quant.FP8 and layer.inter_dim % 128:
        layer = replace(layer, reason=f"{rules.label} cannot split blocks of 128 into a width of {width}; use --ep")
    elif not layer.activation:
        layer = replace(layer, reason=f"aiter's fused_moe has no {_activation_name(config)[:40]} activation")
    change = rules.expert_changes.get((block.quantisation.method, quant))
    yield change(layer) if change else layer


def _told(pad: int, quant: Quant, rules: Rules) -> int:
    """Returns as much of a pad as the engine tells aiter of."""
    return pad // rules.pad_step * rules.pad_step if quant is not Quant.FP8 else 0


def _activation(block: Block) -> str:
    """Returns aiter's name for it, or blank."""
    name = _activation_name(block.config)
    if block.model_type == "gpt_oss":  # whose config says silu
        return "Swiglu"
    return "Gelu" if name.startswith("gelu") else _ACTIVATIONS.get(name, "")


def _module(block: Block) -> str:
    return block.quantisation.experts_parent or _NAMES.get(block.model_type, "mlp")


def _shared_module(block: Block) -> str:
    is_single = block.config.get("shared_expert_intermediate_size") or block.model_type == "llama4_text"
    return f"{_module(block)}.{'shared_expert' if is_single else 'shared_experts'}"


def _quant(block: Block) -> Quant:
    return block.expert_quant(_module(block))


def _latent_dim(config: Config) -> int:
    return config.get("routed_expert_hidden_size", "moe_latent_size")


def _width(config: Config) -> int:
    return config.need("moe_intermediate_size", "intermediate_size")


def _shared_width(block: Block) -> int:
    config = block.config
    count = config.get("n_shared_experts", "num_shared_experts") or int(bool(config.get("intermediate_size_mlp")))
    return config.get(*_SHARED_WIDTH) or count * _width(config)


def _fused_count(block: Block) -> int:
    """Says how many shared experts run as further routed ones. A call's `shared_experts` overrules the engine."""
    count, rest = divmod(_shared_width(block), _width(block.config))
    asked = dict(block.serving.call).get("shared_experts")
    by_default = block.rules.fuses_shared and block.model_type not in block.rules.never_fused
    if not count or rest or _latent_dim(block.config) or not (by_default if asked is None else asked != "0"):
        return 0
    try:
        is_alike = block.quant(_shared_module(block), ("gate_proj", "up_proj", "down_proj")) is _quant(block)
    except Unknown:
        return 0
    return count if is_alike else 0
