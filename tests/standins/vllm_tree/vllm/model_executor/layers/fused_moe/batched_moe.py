from .fused_moe import try_get_optimal_moe_config


def config_of_a_launch(w1, w2, top, dtype, tokens):
    return try_get_optimal_moe_config(w1, w2, top_k=top, dtype=dtype, tokens=tokens)
