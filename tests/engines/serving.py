"""Launch commands for the real engines, and the models that they are given."""

import json
import os
from pathlib import Path

import pytest

import standins
from conftest import SOURCES
from support import write
from tuner.aiter.tree import AiterTree
from tuner.workload.asking import Question, ask
from tuner.workload.launch import Launch

PYTHON = Path(os.environ["ENGINES_PYTHON"])
STANDIN = standins.HERE / "engine_tree"
VLLM = ("VLLM_ROCM_USE_AITER=1", PYTHON.with_name("vllm"), "serve")
SGLANG = ("SGLANG_USE_AITER=1", PYTHON.with_name("sglang"), "serve")
NEWEST = SOURCES[-1] if SOURCES else None  # the engines need a recent aiter, so it comes last in AITER_SRC
needs_aiter = pytest.mark.skipif(not NEWEST, reason="AITER_SRC names no aiter")

DENSE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 3,
    "vocab_size": 1024,
    "max_position_embeddings": 4096,
    "torch_dtype": "bfloat16",
}
LATENT = {
    **DENSE,
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "moe_layer_freq": 1,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}


def model(config, name="model"):
    return write(f"{name}/config.json", json.dumps(config)).parent


def observe(*words, tree=STANDIN, device=None):
    return ask(Question(Launch.of(list(map(str, words))), device, AiterTree(tree))).observation


def calls(observation, tokens, is_decode=True):
    """By layer: the count, the path and the shape, or else the kernel."""
    (step,) = (step for step in observation.steps if (step.tokens, step.is_decode) == (tokens, is_decode))
    return {
        call.layer.replace("model.layers.*.", ""): (call.count, call.path, str(call.shape or call.kernel))
        for call in step.calls
    }
