"""A checkpoint's quantisation is read from each form that describes it, and never assumed."""

import json
from types import SimpleNamespace

import pytest
import torch
from test_models import ATOM, BLOCK_FP8, BLOCKS, HEADS, SGLANG, VLLM, calls, layers, saved, step

import standins
from support import cli, write
from tuner.workload.models.module_rules import ModuleRules
from tuner.workload.probe.driver import follow

PLAIN = {**HEADS, "intermediate_size": 16384}
SPARSE = {**HEADS, "n_routed_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32}
QKV = {
    "bf16": "bf16:768x4096",
    "tensor": "bf16:768x4096:dtype=float8_e4m3fn",
    "channel": "a8w8_bpreshuffle:768x4096",
    "block": "a8w8_blockscale_bpreshuffle:768x4096",
    "mxfp4": "768x4096",
}
FP8_EXPERTS = "4096x256x64x8:q_dtype_a=float8_e4m3fn:q_dtype_w=float8_e4m3fn:q_type="


def fp8(per, **more):
    return {"dtype": "fp8_e4m3", "qscheme": f"per_{per}", **more}


def quark(weight, inputs, **more):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight, "input_tensors": inputs}, **more}


def compressed(weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def floats(bits=8, **more):
    return {"type": "float", "num_bits": bits, **more}


def having(config, quantisation):
    return {**config, "quantization_config": quantisation}


@pytest.mark.parametrize(
    ("quantisation", "expected"),
    [
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "tensor"),
        ({"quant_algo": "FP8", "config_groups": {"group_0": {"weights": floats()}}}, "tensor"),
        ({"quant_method": "modelopt", "quantization": {"quant_algo": "fp8_pb_wo"}}, "block"),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "channel"),
        ({"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"}, "bf16"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*self_attn*"]}, "bf16"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "tensor"),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, "channel"),
        ({"quant_method": "fp8", "ignored_layers": ["self_attn.qkv_proj"]}, "bf16"),
        ({"quant_method": "fbgemm_fp8"}, "tensor"),
        ({"quant_method": "w8a8_fp8"}, "channel"),
        (quark([fp8("channel")], [fp8("channel")]), "channel"),
        (quark(fp8("block", block_size=[128, 128]), fp8("group", group_size=128)), "block"),
        (quark(FP4, fp8("tensor")), "mxfp4"),
        (compressed(floats(), floats()), "tensor"),
        (compressed(floats(group_size=-1), floats(strategy="token")), "channel"),
        (compressed(floats(4, strategy="group", group_size=32), floats(4)), "mxfp4"),
    ],
)
def test_each_form_gives_the_table_that_atom_reads(quantisation, expected):
    assert calls(having(PLAIN, quantisation))["self_attn.qkv_proj"] == QKV[expected]


def test_an_older_checkpoint_calls_it_a_compression_config():
    assert calls({**PLAIN, "compression_config": compressed(floats(), floats())})["self_attn.qkv_proj"] == QKV["tensor"]


@pytest.mark.parametrize(
    ("quantisation", "name"),
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "ModelOpt's NVFP4"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "gptq", "bits": 4}, "quant_method gptq"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"bits": 4}, "without a quant_method"),
        (quark({**FP4, "group_size": 16}, FP4), "NVFP4"),
        (quark([{**FP4, "group_size": 16}, fp8("tensor")], None), "NVFP4"),
        (quark({**FP4, "scale_format": "float32"}, FP4), "fp4 weights per group of 32"),
        (quark(FP4, {**FP4, "dtype": "fp6_e2m3"}), "with fp6_e2m3 activations"),
        (quark(fp8("channel"), fp8("tensor")), "per channel with fp8 activations per tensor"),
        (compressed(floats(4, strategy="tensor_group", group_size=16), floats(4)), "NVFP4"),
        (compressed({"num_bits": 4, "group_size": 128}), "int4 weights per group of 128 with plain"),
    ],
)
def test_a_type_without_a_table_is_named_and_gives_no_shape(quantisation, name):
    assert name in cli("shapes", saved(having(PLAIN, quantisation)), code=2).stderr


def test_mxfp4_experts_with_fp8_inputs_have_each_engines_key():
    config = having(SPARSE, quark(FP4, fp8("tensor"), exclude=["*self_attn*", "lm_head"]))
    assert layers(config, "--engine", "sglang") == {
        *("bf16:768x4096", "bf16:4096x512", "bf16:64x4096", "4096x256x64x8:act_type=Swiglu:q_dtype_a=bfloat16")
    }
    assert [calls(config, engine, batch=256)["experts"] for engine in (VLLM, SGLANG, ATOM)] == [
        *("4096x256x64x8:q_dtype_a=float8_e4m3fn", "4096x256x64x8:act_type=Swiglu", "4096x256x64x8")
    ]


def test_per_tensor_experts_go_where_each_engine_sends_them():
    own, modelopt = having(SPARSE, {"quant_method": "fp8"}), having(SPARSE, {"quant_algo": "FP8"})
    assert calls(own, VLLM)["experts"] == calls(modelopt, VLLM)["experts"] == f"{FP8_EXPERTS}per_Tensor"
    assert calls(own, SGLANG)["experts"] == f"{FP8_EXPERTS}per_Token"
    assert "its own Triton kernel" in calls(modelopt, SGLANG)["experts"]


def test_modelopts_file_beside_the_config_is_read_unless_the_config_has_its_own():
    beside = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "exclude_modules": ["o_proj"]}}
    write("hf_quant_config.json", json.dumps(beside))
    assert layers(PLAIN, "--engine", "atom") == {
        *(f"bf16:{sizes}:dtype=float8_e4m3fn" for sizes in ("768x4096", "4096x4096", "4096x2048")),
        "bf16:4096x512",
    }
    assert calls(PLAIN | BLOCKS)["self_attn.qkv_proj"] == QKV["block"]
    write("hf_quant_config.json", "{")
    assert "hf_quant_config.json:2: not JSON" in cli("shapes", saved(PLAIN), code=2).stderr


def test_modelopt_mixes_types_by_layer():
    by_layer = {f"model.layers.0.self_attn.{part}_proj": {"quant_algo": "FP8_PB_WO"} for part in "qkv"}
    by_layer["model.layers.0.mlp.experts"] = {"quant_algo": "FP8"}
    by_layer["model.layers.1.mlp.experts.5.w1"] = {"quant_algo": "NVFP4", "group_size": 16}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": by_layer}
    found = step(having(SPARSE, {"quant_method": "modelopt", **mixed}))
    assert {(count, call) for name, count, call in found if name in ("experts", "self_attn.qkv_proj")} == {
        *((1, QKV["block"]), (3, QKV["bf16"]), (1, f"{FP8_EXPERTS}per_Tensor")),
        (2, "4096x256x64x8:q_dtype_a=bfloat16:q_dtype_w=bfloat16:q_type=No"),
    }
    assert "ModelOpt's NVFP4" in cli("shapes", "config.json", "--max-tokens", 1).stderr


def test_the_rules_say_what_a_checkpoint_calls_the_module_with_its_experts():
    by_layer = {f"model.layers.{block}.block_sparse_moe.experts.0.w1": {"quant_algo": "FP8"} for block in range(4)}
    config = having(SPARSE, {"quant_algo": "MIXED_PRECISION", "quantized_layers": by_layer})
    assert calls(config)["experts"] == f"{FP8_EXPERTS}per_Tensor"


def test_what_modelopt_ignores_in_an_fp8_checkpoint_stays_fp8():
    converted = {"ignore": ["*.self_attn.*"], "quantized_layers": {"layers.0.mlp.experts": {"quant_algo": "NVFP4"}}}
    found = step(having(SPARSE, BLOCKS["quantization_config"] | converted))
    assert {("self_attn.qkv_proj", 4, QKV["block"]), ("experts", 3, f"4096x256x64x8:{BLOCK_FP8}")} < set(found)


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        ("model.layers.1.self_attn", [1]),
        ("model.layers.1*", [1, 12]),
        ("*layers.1.*", [1]),
        ("model.layers.[23].self_attn", [2, 3]),
        ("model.layers.?.self_attn.q_proj", [1, 2, 3]),
        ("layers.1*.mlp", []),
        (r"re:^model\.layers\.(2|12)\..*proj$", [2, 12]),
        (r"re:.*layers\.3\.|^model\.layers\.1\.", [1, 3]),
        ("re:.*self_attn$", []),
    ],
)
def test_a_rule_names_modules_as_the_engines_take_it(entry, named):
    rules = ModuleRules([[entry]])
    assert [block for block in (1, 2, 3, 12) if rules.first(f"layers.{block}.self_attn.q_proj") == 0] == named


@pytest.mark.parametrize("spelling", ["model.{}", "*{}*", "re:.*{}$"])
def test_a_thousand_rules_give_what_the_few_that_they_stand_for_give(spelling):
    block = {"weight": fp8("block"), "input_tensors": fp8("group")}
    experts = [f"layers.2.mlp.experts.{e}.{part}_proj" for e in range(334) for part in ("gate", "up", "down")]
    many = quark(FP4, FP4, layer_quant_config={spelling.format(name): block for name in experts})
    few = quark(FP4, FP4, layer_quant_config={"model.layers.2.mlp.experts": block})
    assert step(having(SPARSE, many)) == step(having(SPARSE, few)) != step(having(SPARSE, quark(FP4, FP4)))


def test_the_parts_of_a_model_that_are_left_out_are_named():
    towers = {"vision_config": {"depth": 8}, "audio_config": {"d_model": 512}}
    config = {"thinker_config": {**towers, "text_config": {**PLAIN, "num_nextn_predict_layers": 1}}}
    said = cli("shapes", saved(config), "--max-tokens", 1).stderr
    assert all(f"the layers of {tower} are left out" in said for tower in towers) and "MTP layers" in said
    notes, model = [], torch.nn.ModuleDict({"visual": torch.nn.Identity(), "lm_head": torch.nn.Identity()})
    follow(SimpleNamespace(name_layers=lambda *_: None, note=notes.append), model)
    assert len(notes) == 1 and "the layers of visual are left out" in notes[0]


def test_no_shapes_at_all_is_no_success():
    config = saved(having(PLAIN, quark(FP4, FP4)))
    for command in (["shapes"], ["tune", "--dry-run", "--aiter", standins.AITER_TREE]):
        said = cli(*command, config, "--engine", "atom", "--device", "mi300x", code=2).stderr
        assert "reads none of aiter's tables for mxfp4 on gfx942" in said
    assert "no usable shape" in cli("shapes", write("bf16.csv", "M,N,K"), code=2).stderr


def test_a_long_prefill_has_a_row_in_aiters_last_tier():
    listed = cli("shapes", saved(SPARSE | BLOCKS), "--tp", 8, "--max-tokens", 131072, "--op", "fmoe").stdout.split()
    assert [int(shape.partition("x")[0]) for shape in listed[-3:]] == [16384, 32768, 131072]
