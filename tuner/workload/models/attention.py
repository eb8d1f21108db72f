"""The projections of a block's attention, as the engines fuse and shard them."""

from collections.abc import Iterator
from dataclasses import replace

from tuner.core.layers import Linear, Phase, Quant
from tuner.workload.models.block import Block
from tuner.workload.models.config import Unknown

_SELF = "self_attn"
_ORDINARY = ("full_attention", "sliding_attention", "chunked_attention", "attention", "deepseek_sparse_attention")


def attention(block: Block) -> Iterator[Linear]:
    config = block.config
    kind, interval = config.entry("layer_types", block.index), config.get("full_attention_interval")
    if block.letter in ("-", "E"):
        return
    if block.letter not in ("", "*"):
        raise Unknown("we do not know Mamba and other such blocks")
    if block.index + 1 in config.part("linear_attn_config").items("kda_layers"):
        raise Unknown("we do not know the blocks of linear_attn_config.kda_layers")
    if kind == "linear_attention" or (not kind and interval and (block.index + 1) % interval):
        yield from _gated_delta(block)
    elif config.get("o_lora_rank"):
        yield from _low_rank(block)
    elif kind and kind not in _ORDINARY:
        raise Unknown(f"we do not know the layer type {str(kind)[:40]}")
    elif config.get("kv_lora_rank"):
        yield from _latent(block)
    else:
        yield from _grouped(block)


def _heads(block: Block, *names: str) -> int:
    return block.share(block.config.need(*names, "num_attention_heads"), "num_attention_heads")


def _grouped(block: Block) -> Iterator[Linear]:
    """Heads that share keys and values."""
    config, hidden = block.config, block.hidden
    own = "swa_" if config.entry("hybrid_layer_pattern", block.index) else ""  # sliding windows have their own sizes
    all_heads, heads = config.need("num_attention_heads"), _heads(block, f"{own}num_attention_heads")
    head = config.get(f"{own}head_dim", "head_dim", "attention_head_dim") or _implied_head_dim(hidden, all_heads)
    value = config.get(f"{own}v_head_dim", "v_head_dim") or head
    kv_heads = config.get(f"{own}num_key_value_heads", "num_key_value_heads") or all_heads
    kv_heads = block.share(kv_heads, "num_key_value_heads") if kv_heads > block.serving.tp else 1
    is_gated = config.value("attn_output_gate", "attention_output_gate") or block.model_type == "qwen3_next"
    width = (2 if is_gated else 1) * heads * head + kv_heads * (head + value)
    sparse = config.part("sparse_attention_config")
    if sparse.entry("sparse_attention_freq", block.index):  # an index query for each key head, and one index key
        width += (kv_heads + 1) * sparse.need("sparse_index_dim")

    is_gpt_oss = block.model_type == "gpt_oss"
    has_bias = bool(config.value("attention_bias")) or is_gpt_oss
    qkv_bias = has_bias or bool(config.value("qkv_bias")) or block.model_type in ("qwen2", "qwen2_moe")
    out_bias = has_bias and block.model_type not in ("glm4_moe", "mimo", "qwen2")
    module = "mixer" if block.letter else _SELF
    for layer in (
        block.linear(module, "qkv_proj", width, hidden, "q_proj", "k_proj", "v_proj", bias=qkv_bias),
        block.linear(module, "o_proj", hidden, heads * value, bias=out_bias),
    ):
        is_always_plain = is_gpt_oss and not block.quantisation.is_declared and layer.quant is Quant.MXFP4
        yield replace(layer, quant=Quant.BF16) if is_always_plain else layer


def _implied_head_dim(hidden: int, heads: int) -> int:
    if hidden % heads:
        raise Unknown("it has no head_dim, and hidden_size does not divide by num_attention_heads")
    return hidden // heads


def _latent(block: Block) -> Iterator[Linear]:
    """Returns DeepSeek-V3's projections. The first projections are not sharded."""
    config, hidden, heads = block.config, block.hidden, _heads(block)
    q_rank, kv_rank = config.get("q_lora_rank"), config.need("kv_lora_rank")
    rope, plain, value = config.need("qk_rope_head_dim"), config.need("qk_nope_head_dim"), config.need("v_head_dim")
    is_gated = config.value("mla_use_output_gate")
    if q_rank:
        yield block.linear(_SELF, "qkv_a_proj", q_rank + kv_rank + rope, hidden, "q_a_proj", "kv_a_proj_with_mqa")
        yield block.linear(_SELF, "q_b_proj", heads * (plain + rope), q_rank)
    else:
        yield block.linear(_SELF, "kv_a_proj_with_mqa", kv_rank + rope, hidden)
        yield block.linear(_SELF, "q_proj", heads * (plain + rope), hidden)
    # In decoding, this one is folded into the batched products around the attention kernel.
    yield block.linear(_SELF, "kv_b_proj", heads * (plain + value), kv_rank, phase=Phase.PREFILL)
    if is_gated:
        yield block.linear(_SELF, "g_proj", heads * value, hidden)
    yield block.linear(_SELF, "o_proj", hidden, heads * value)

    index_heads, index_dim = config.get("index_n_heads"), config.get("index_head_dim")
    if index_heads and index_dim and q_rank and config.entry("indexer_types", block.index) != "shared":
        yield block.linear(f"{_SELF}.indexer", "wq_b", index_heads * index_dim, q_rank)
        if block.rules.fuses_indexer:
            yield block.plain("indexer.wk_weights_proj", index_dim + index_heads, hidden)
        else:
            yield block.linear(f"{_SELF}.indexer", "wk", index_dim, hidden)
            yield block.plain("indexer.weights_proj", index_heads, hidden)


def _low_rank(block: Block) -> Iterator[Linear]:
    """Returns DeepSeek-V4's projections: one key and value head, and an output of low rank in groups."""
    config, hidden, heads = block.config, block.hidden, _heads(block)
    head, q_rank = config.need("head_dim"), config.need("q_lora_rank")
    groups = block.share(config.need("o_groups"), "o_groups")
    ranks = groups * config.need("o_lora_rank")
    index_heads, index_dim = config.get("index_n_heads"), config.get("index_head_dim")
    config.get("qk_rope_head_dim")  # a part of head_dim
    yield block.linear("attn", "wqkv_a", q_rank + head, hidden, "wq_a", "wkv")
    yield block.linear("attn", "wq_b", heads * head, q_rank)
    batched = block.plain("attn.wo_a", ranks, heads * head // groups)
    yield replace(batched, reason="it is a batched product, and we tune none of those")
    yield block.linear("attn", "wo_b", hidden, ranks)
    if ratio := config.entry("compress_ratios", block.index):
        overlaps = ratio == 4
        yield block.plain("compressor.wkv_gate", (4 if overlaps else 2) * head, hidden)
        if overlaps and index_heads and index_dim:
            yield block.linear("attn.indexer", "wq_b", index_heads * index_dim, q_rank)
            yield block.plain("indexer.weights_proj", index_heads, hidden)
            yield block.plain("indexer.wkv_gate", 4 * index_dim, hidden)


def _gated_delta(block: Block) -> Iterator[Linear]:
    """Yields the linear attention of Qwen3-Next and Qwen3.5."""
    config, hidden, module = block.config, block.hidden, "linear_attn"
    value_heads = block.share(config.need("linear_num_value_heads"), "linear_num_value_heads")
    key_heads = block.share(config.need("linear_num_key_heads"), "linear_num_key_heads")
    values, keys = value_heads * config.need("linear_value_head_dim"), key_heads * config.need("linear_key_head_dim")
    is_fused = block.model_type == "qwen3_next"  # in the checkpoint already
    wide, narrow = ((), ()) if is_fused else (("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a"))
    yield block.linear(module, "in_proj_qkvz", 2 * (keys + values), hidden, *wide)
    small = block.linear(module, "in_proj_ba", 2 * value_heads, hidden, *narrow)
    yield small if block.quantisation.is_declared else replace(small, quant=Quant.BF16)
    yield block.linear(module, "out_proj", hidden, values)
