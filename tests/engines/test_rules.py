"""The rules for a config.json, held against vLLM and SGLang themselves.

MODEL_CONFIGS names a directory with a folder for each model, which holds its public config.json.
"""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from serving import DENSE, NEWEST, SGLANG, VLLM, model, needs_aiter, observe
from tuner.aiter.tree import AiterTree
from tuner.core.machine import named_device
from tuner.deploy.server import Server
from tuner.workload.model_calls import model_step
from tuner.workload.models.config import Serving
from tuner.workload.models.engines import Engine
from tuner.workload.models.model import read_model

CONFIGS = os.environ.get("MODEL_CONFIGS")
RANKS = {
    "Meta-Llama-3.1-70B": 8,
    "Llama-4-Scout-17B-16E-Instruct": 8,
    "Mixtral-8x7B-v0.1": 8,
    "Qwen3-32B-FP8": 4,
    "Qwen3-30B-A3B": 2,
    "Qwen3-235B-A22B-FP8": 8,
    "Qwen3.5-35B-A3B": 2,
    "DeepSeek-R1": 8,
    "DeepSeek-V3.2": 8,
    "GLM-5-FP8": 8,
    "gpt-oss-120b": 8,
    "Kimi-K2.5": 8,
    "MiniMax-M2.5": 4,
}
CASES = [*((name, "gfx950") for name in RANKS), ("DeepSeek-R1", "gfx942"), ("Kimi-K2.5", "gfx942")]
COMMANDS = {
    Engine.VLLM: (
        *VLLM,
        "--max-num-seqs=256",
        "--cudagraph-capture-sizes",
        1,
        16,
        256,
        "--max-num-batched-tokens=1024",
    ),
    Engine.SGLANG: (*SGLANG, "--cuda-graph-bs-decode", 1, 16, 256, "--chunked-prefill-size=1024"),
}
STEPS = ((1, True), (16, True), (256, True), (1024, False))
SPARSE = {**DENSE, "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_hidden_layers": 1}
SPARSE |= {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head", "*mlp.gate"]}
QUARK_W4A8 = {
    "quant_method": "quark",
    "exclude": ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"],
    "export": {"kv_cache_group": [], "pack_method": "reorder"},
    "layer_quant_config": {},
    "layer_type_quant_config": {},
    "global_quant_config": {
        "weight": {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"},
        "input_tensors": {"dtype": "fp8_e4m3", "qscheme": "per_tensor"},
    },
}


def key(shape, via_triton):
    """A Triton file goes by the sizes alone. A clamp that is not given is Swiglu's own."""
    if via_triton:
        return shape.OP, shape.sizes
    call = replace(shape.call, swiglu_limit=shape.clamp) if shape.OP == "fmoe" else None
    return str(shape), call


@needs_aiter
@pytest.mark.skipif(not CONFIGS, reason="MODEL_CONFIGS names no directory")
@pytest.mark.parametrize("engine", COMMANDS, ids=lambda engine: engine.value)
@pytest.mark.parametrize(("name", "gfx"), CASES)
def test_the_rules_invent_no_key_and_miss_one_only_where_they_say_so(name, gfx, engine):
    hold_against_the_engine(Path(CONFIGS, name), Serving(RANKS[name], engine=engine, device=named_device(gfx)))


@needs_aiter
@pytest.mark.parametrize(
    ("engine", "quantisation"),
    [(Engine.VLLM, MODELOPT), (Engine.SGLANG, QUARK_W4A8)],
    ids=["vllm-modelopt", "sglang-quark"],
)
def test_the_rules_read_a_quantisation_as_the_engine_does(engine, quantisation):
    hold_against_the_engine(model({**SPARSE, "quantization_config": quantisation}), Serving(8, engine=engine))


def hold_against_the_engine(path, serving):
    engine = serving.engine
    flags = (f"--model{'-path' * (engine is Engine.SGLANG)}={path}", f"--tensor-parallel-size={serving.tp}")
    seen, guess = observe(*COMMANDS[engine], *flags, tree=NEWEST, device=serving.device), read_model(path, serving)
    steps = [step for step in seen.steps if (step.tokens, step.is_decode) in STEPS]
    assert len(steps) == len(STEPS)
    for step in steps:
        # A gate with one output is no layer that we tune, and in a prefill the head sees one token.
        made = [
            call for call in step.calls if call.shape and call.shape.sizes[1] > 1 and call.shape.batch == step.tokens
        ]
        observed = {key(call.shape, call.path == "triton") for call in made}
        layers = model_step(guess, serving, step.tokens, Server(AiterTree(NEWEST)))
        if not step.is_decode:  # an indexer makes no queries for prompts as short as those that we ask with
            layers = [layer for layer in layers if not layer.name.endswith(("indexer.wq_b", "indexer.weights_proj"))]
        guessed = {key(layer.shape, layer.via_triton) for layer in layers if layer.shape}
        assert guessed - observed == set()
        assert guess.warnings or observed - guessed == set()
        counts = [sum(layer.count for layer in layers if layer.shape), sum(call.count for call in made)]
        assert guess.warnings or counts[0] == counts[1]
