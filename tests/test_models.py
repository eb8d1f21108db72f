"""From a model's config.json and an engine to shapes, and what `coverage` and a planned run make of them."""

import json
from pathlib import Path

import pytest

import standins
from support import GEMM_HEADER, GEMM_TABLE, ROOT, cli, cli_json, fresh, gemm_row, miss, python, write
from tuner.aiter.tree import AiterTree
from tuner.core.layers import Quant
from tuner.core.machine import Device, Machine, named_device
from tuner.core.merge import shipped_table
from tuner.deploy.server import Server
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.moe.table import MOE_TABLE
from tuner.ops.registry import op_named
from tuner.tuning.job import Job
from tuner.tuning.start import read_job_sources, wanted_rows
from tuner.workload.model_calls import engine_steps, model_step, on_device
from tuner.workload.models.config import Serving
from tuner.workload.models.engines import RULES, Engine
from tuner.workload.models.model import model_name, read_model
from tuner.workload.sources import read_sources

CASES = ROOT / "tests/cases"
VLLM, SGLANG, ATOM = Engine
BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
FP4 = {part: {"dtype": "fp4", "qscheme": "per_group"} for part in ("weight", "input_tensors")}
MXFP4 = {"quantization_config": {"quant_method": "quark", "global_quant_config": FP4}}
BLOCK_FP8 = "q_dtype_a=float8_e4m3fn:q_dtype_w=float8_e4m3fn:q_type=per_1x128"
HEADS = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 4}
SMALL_MOE = {**HEADS, "n_routed_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, **MXFP4}
DENSE = {
    **MXFP4,
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "vocab_size": 128256,
}
LATENT = {
    **MXFP4,
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "intermediate_size": 18432,
    "vocab_size": 129280,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
}
GPT_OSS = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 128,
    "experts_per_token": 4,
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
}


def saved(config):
    return write("config.json", json.dumps(config))


def layers(source, *flags):
    """The printed shapes without their batch, at TP8."""
    path = saved(source) if isinstance(source, dict) else CASES / source
    listed = cli("shapes", path, "--tp", 8, "--max-tokens", 1, *flags).stdout.split()
    return {read_sources([shape]).requests[0].shape.layer for shape in listed}


def layers_of(path, serving, batch, tree):
    return model_step(read_model(path, serving), serving, batch, Server(tree))


def step(config, engine=ATOM, batch=16, **serving):
    """By name, the count and the layer of each call, or its reason."""
    found = layers_of(saved(config), Serving(**{"tp": 8, **serving}, engine=engine), batch, None)
    return [(layer.name, layer.count, layer.shape.layer if layer.shape else layer.reason) for layer in found]


def calls(config, engine=ATOM, **serving):
    return {name: call for name, _, call in step(config, engine, **serving)}


def quark(dtype, scheme):
    return {part: {"dtype": dtype, "qscheme": scheme} for part in ("weight", "input_tensors")}


def test_case_01_has_each_engines_key_under_expert_parallelism_and_a_log_picks_one():
    write(
        "new/aiter/fused_moe.py", "def get_padded_M(M):", "    return M", "def get_2stage_cfgs(topk):", "    topk -= 1"
    )
    flags = ("--tp", 4, "--ep", 4, "--aiter", "new", "--op", "fmoe", "--quant", "mxfp4")
    by_engine = [layers("01-ep-topk.json", *flags, "--engine", engine.value) for engine in Engine]
    assert by_engine == [{"4096x1024x16x5"}, {"4096x1024x17x6"}, {"4096x1024x17x7"}]
    assert layers("01-ep-topk.json", *flags) == set().union(*by_engine)
    both = cli("shapes", CASES / "01-ep-topk.json", CASES / "01-ep-topk.log", *flags, "--max-tokens", 2)
    assert both.stdout.split() == ["1x4096x1024x17x6", "2x4096x1024x17x6"]
    assert "left out: 4096x1024x16x5, 4096x1024x17x7" in both.stderr


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("02-expert-width-padding.json", {"768x4096", "4096x512", "bf16:64x4096", "4096x256x64x8"}),
        (
            "03a-latent-experts.json",
            {"768x4096", "4096x512", "bf16:64x4096", "2048x4096", "4096x2048"}
            | {"2048x256x64x8:act_type=Situv2:q_dtype_a=bfloat16"},
        ),
        (
            "03b-swiglu-and-dense-width.json",
            {"768x4096", "4096x512", "bf16:64x4096", "2048x4096", "4096x1024"}
            | {"4096x256x64x4:act_type=Swiglu:q_dtype_a=bfloat16"},
        ),
        ("03c-low-rank-attention.json", {"1536x4096", "2048x1024", "4096x1024", "bf16:64x4096", "4096x256x64x6"}),
        (
            "03d-top-k-experts.json",
            {"768x4096", "4096x512", "bf16:64x4096", "512x4096", "4096x256", "4096x256x64x8:act_type=Gelu"},
        ),
        (
            "04a-quark-exclude.json",
            {*(f"bf16:{sizes}" for sizes in ("768x4096", "4096x512", "64x4096", "512x4096", "4096x256"))}
            | {"4096x256x64x8"},
        ),
        (
            "04b-fp8-model.json",
            {
                f"a8w8_blockscale{layout}:{sizes}"
                for layout in ("", "_bpreshuffle")
                for sizes in ("768x4096", "4096x512", "2048x4096", "4096x1024")
            },
        ),
    ],
)
def test_the_model_cases(case, expected):
    assert layers(case, *(() if case.startswith("04") else ("--quant", "mxfp4"))) == expected


def test_a_decode_step_has_its_layers_in_order_with_their_counts():
    shuffled = "a8w8_blockscale_bpreshuffle"
    assert step(LATENT | BLOCKS) == [
        ("self_attn.qkv_a_proj", 61, f"{shuffled}:2112x7168"),
        ("self_attn.q_b_proj", 61, f"{shuffled}:3072x1536"),
        ("self_attn.kv_b_proj", 61, "it runs only in prefill"),
        ("self_attn.o_proj", 61, f"{shuffled}:7168x2048"),
        ("mlp.gate_up_proj", 3, f"{shuffled}:4608x7168"),
        ("mlp.down_proj", 3, f"{shuffled}:7168x2304"),
        ("router", 58, "bf16:256x7168"),
        ("experts", 58, f"7168x256x257x9:{BLOCK_FP8}"),
        ("lm_head", 1, "bf16:16160x7168"),
    ]
    prefill = calls(LATENT | BLOCKS, batch=3000)
    assert prefill["self_attn.kv_b_proj"] == f"{shuffled}:4096x512" and "last token" in prefill["lm_head"]


def test_each_engine_has_its_own_tables():
    def tabled(engine, **serving):
        found = layers_of(saved(LATENT | BLOCKS), Serving(tp=8, engine=engine, **serving), 1000, None)
        assert {layer.shape.batch for layer in found if layer.shape} == {1000}
        return {layer.shape.layer for layer in found if layer.shape and not layer.via_triton}

    router, fnuz = "bf16:256x7168", BLOCK_FP8.replace("e4m3fn", "e4m3fnuz")
    plain = {"a8w8_blockscale:4096x512", "a8w8_blockscale:7168x2304"}
    assert tabled(VLLM) == {*plain, router, f"7168x256x256x8:{BLOCK_FP8}"}
    assert tabled(SGLANG) == {"a8w8_blockscale_bpreshuffle:4096x512", router, f"7168x256x257x9:{BLOCK_FP8}"}
    dense = ("2112x7168", "3072x1536", "4096x512", "7168x2048", "4608x7168", "7168x2304")
    shuffled = {f"a8w8_blockscale_bpreshuffle:{sizes}" for sizes in dense}
    assert tabled(SGLANG, device=named_device("MI300X")) == {*shuffled, router, f"7168x256x257x9:{fnuz}"}
    assert "7168x256x257x9" in calls(LATENT, VLLM, call=(("shared_experts", "1"),))["experts"]
    assert "torch.matmul" in calls(DENSE, SGLANG)["lm_head"]
    router_by_batch = [calls(LATENT, VLLM, batch=batch)["router"] for batch in (4, 8, 16, 256)]
    assert [call if call == router else call.split()[4] for call in router_by_batch] == [
        *("skinny", router, "split-K", router)
    ]


@pytest.mark.parametrize(
    ("quant", "dense", "experts"),
    [
        (Quant.BF16, "bf16:2112x7168", "q_dtype_a=bfloat16:q_dtype_w=bfloat16:q_type=No"),
        (Quant.MXFP4, "2112x7168", "257x9"),
        (Quant.FP8_CHANNEL, "a8w8_bpreshuffle:2176x7168", "per_Token"),
        (Quant.FP8_TENSOR, "bf16:2112x7168:dtype=float8_e4m3fn", "per_Tensor"),
        (Quant.INT8, "a8w8:2112x7168:q_dtype_w=int8", "for int8 on gfx950"),
        (Quant.MXFP4_FP8, "ATOM reads none of aiter's tables for mxfp4-fp8 on gfx950", "q_dtype_a=float8_e4m3fn"),
    ],
)
def test_quant_overrides_the_config(quant, dense, experts, monkeypatch):
    monkeypatch.setenv("AITER_BF16_FP8_MOE_BOUND", "0")
    found = calls(LATENT | BLOCKS, quant=quant)
    assert (found["self_attn.qkv_a_proj"], found["router"]) == (dense, "bf16:256x7168")
    assert found["experts"].endswith(experts)


def test_a_wrapped_config_is_read_for_every_engine_and_its_keys_are_called_a_guess():
    wrapped = {"vision_config": {"hidden_size": 1280}, "text_config": DENSE}
    assert layers(wrapped) == {"1280x8192", "8192x1024", "7168x8192", "8192x3584", "bf16:16032x8192"}
    assert "768x8192" in layers(wrapped, "--tp", 16)  # each rank keeps a whole key and value head
    said = cli("shapes", "config.json", "--max-tokens", 1).stderr
    assert "its keys are a guess" in said and "vLLM, SGLang and ATOM are all covered" in said
    assert "--op only selects" in cli("shapes", saved(DENSE | BLOCKS), "--op", "a4w4", code=2).stderr


def test_a_checkpoint_is_tuned_in_the_type_that_it_is_stored_in():
    plain = HEADS | {"head_dim": 128, "torch_dtype": "bfloat16", "intermediate_size": 16384}
    found = layers(plain, "--engine", "sglang", "--device", "mi300x")
    assert found == {f"bf16:{sizes}" for sizes in ("768x4096", "4096x512", "4096x2048", "4096x4096")}


@pytest.mark.parametrize("model_type", ["deepseek_v4", "kimi_linear"])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_model_that_an_engine_has_its_own_code_for_is_refused_with_the_way_out(model_type, engine):
    said = cli("shapes", saved(SMALL_MOE | {"model_type": model_type}), "--engine", engine, code=2).stderr
    assert "only its launch command" in said


def test_sglang_sends_small_batches_of_a_short_k_to_triton():
    def via_triton(k, batch):
        config = saved(HEADS | {"intermediate_size": k})
        return layers_of(config, Serving(engine=SGLANG), batch, None)[-1].via_triton

    assert [via_triton(*case) for case in ((2048, 64), (2048, 65), (512, 512), (4096, 1))] == [True, False, True, False]


def test_quark_rules_exclusions_first_then_the_first_glob():
    rules = {
        "quant_method": "quark",
        "global_quant_config": quark("fp4", "per_group"),
        "layer_quant_config": {
            "*.o_proj": quark("fp8_e4m3", "per_block"),
            "*self_attn*": quark("fp8_e4m3", "per_channel"),
        },
        "exclude": ["re:.*layers\\.0\\.self_attn", "model.layers.3.mlp.experts.17.down_proj", "mtp.layers.1.mlp"],
    }
    assert step(SMALL_MOE | {"quantization_config": rules}) == [
        ("self_attn.qkv_proj", 1, "bf16:768x4096"),
        ("self_attn.o_proj", 1, "bf16:4096x512"),
        ("router", 4, "bf16:64x4096"),
        ("experts", 3, "4096x256x64x8"),
        ("self_attn.qkv_proj", 3, "a8w8_bpreshuffle:768x4096"),
        ("self_attn.o_proj", 3, "a8w8_blockscale_bpreshuffle:4096x512"),
        ("experts", 1, "4096x256x64x8:q_dtype_a=bfloat16:q_dtype_w=bfloat16:q_type=No"),
    ]


def test_compressed_tensors_groups():
    fp8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
    groups = {
        "rest": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32},
        },
        "attention": {"targets": ["re:.*[qkv]_proj"], "weights": fp8, "input_activations": fp8},
    }
    rules = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["o_proj"]}
    found = calls(SMALL_MOE | {"quantization_config": rules}, SGLANG)
    assert (found["self_attn.qkv_proj"], found["self_attn.o_proj"]) == ("a8w8_bpreshuffle:768x4096", "bf16:4096x512")
    assert "does not call aiter's fused_moe" in found["experts"]
    assert "does not call aiter's fused_moe" in calls(SMALL_MOE | {"quantization_config": rules}, VLLM)["experts"]


def test_gpt_oss_has_biases_and_each_engines_layout():
    by_engine = {engine: calls(GPT_OSS, engine, batch=4096) for engine in (VLLM, ATOM)}
    assert by_engine[ATOM]["self_attn.qkv_proj"] == "bf16:640x2880:bias=True"
    assert by_engine[ATOM]["experts"] == "3072x512x128x4:act_type=Swiglu"
    assert by_engine[VLLM]["experts"] == "3072x512x128x4:act_type=Swiglu:q_dtype_a=float8_e4m3fn"
    assert "so name your --engine" in cli("shapes", "config.json", "--max-tokens", 1).stderr


def test_other_kinds_of_block():
    narrow_values = calls(SMALL_MOE | {"head_dim": 192, "v_head_dim": 128})
    assert (narrow_values["self_attn.qkv_proj"], narrow_values["self_attn.o_proj"]) == ("1088x4096", "4096x512")
    linear = {f"linear_{name}": 128 for name in ("key_head_dim", "value_head_dim")}
    linear |= {"linear_num_key_heads": 16, "linear_num_value_heads": 64, "full_attention_interval": 4}
    hybrid = step(SMALL_MOE | linear | {"attn_output_gate": True})
    assert {("linear_attn.in_proj_qkvz", 3, "2560x4096"), ("self_attn.qkv_proj", 1, "1280x4096")} < set(hybrid)
    indexed = LATENT | {"index_n_heads": 64, "index_head_dim": 128}
    assert calls(indexed)["indexer.wk_weights_proj"] == "bf16:192x7168"
    assert calls(indexed, SGLANG)["indexer.wk"] == "128x7168"
    ungated = calls(SMALL_MOE | {"mlp_hidden_act": "relu2", "n_shared_experts": 1}, VLLM)
    assert (ungated["shared_experts.up_proj"], ungated["experts"][-16:]) == ("256x4096", "relu2 activation")
    assert calls(SMALL_MOE | {"model_type": "llama4_text"})["experts"].endswith("doweight_stage1=1")
    assert "use --ep" in calls(SMALL_MOE | BLOCKS | {"moe_intermediate_size": 1536})["experts"]


@pytest.mark.parametrize(
    ("fields", "warning", "kept"),
    [
        ({"global_head_dim": 512}, "global_head_dim, so layers of attention", {"bf16:64x4096", "4096x256x64x8"}),
        ({"expert_rank": 8}, "expert_rank, so layers of the experts", {"bf16:64x4096", "768x4096", "4096x512"}),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method awq", {"bf16:64x4096"}),
        ({"layer_types": ["mamba"] * 4}, "layer type mamba", {"bf16:64x4096", "4096x256x64x8"}),
        (
            {"quantization_config": {"quant_method": "mxfp4", "ignore": ["q_proj", "experts"]}},
            "q_proj and k_proj and v_proj run as one layer",
            {"bf16:64x4096", "4096x256x64x8:q_dtype_a=bfloat16:q_dtype_w=bfloat16:q_type=No"},
        ),
        ({"engram_dim": 8}, "engram_dim, so any layer", {"bf16:64x4096", "768x4096", "4096x512", "4096x256x64x8"}),
    ],
)
def test_what_is_not_understood_is_named_and_left_out(fields, warning, kept):
    assert layers(SMALL_MOE | fields) == kept
    assert warning in cli("shapes", "config.json", "--max-tokens", 1).stderr.partition("warning: ")[2]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (DENSE | {"num_attention_heads": 60}, "num_attention_heads = 60 does not divide by --tp 8"),
        (DENSE | {"hidden_size": "8192"}, "hidden_size must be a positive whole number"),
        (DENSE | {"num_hidden_layers": 10**6}, "more than the limit"),
        (DENSE | {"layer_types": ["full_attention"]}, "fewer than num_hidden_layers"),
        (DENSE | {"quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}}, "no regular expression"),
        (DENSE | {"quantization_config": ["fp8"]}, "quantization_config must be an object"),
        ({"hidden_size": 64}, "none of its layers can be read"),
        ({}, "no hidden_size"),
        ([], "not a JSON object"),
    ],
)
def test_an_unusable_config_is_refused(config, message):
    assert message in cli("shapes", saved(config), "--tp", 8, code=2).stderr


def test_a_config_that_is_cut_off_is_refused():
    assert "config.json:2: not JSON" in cli("shapes", write("config.json", "{"), code=2).stderr


def test_a_log_outranks_the_model_in_its_own_tables():
    log = write("server.log", miss(16, 1280, 8192), miss(16, 5120, 8192))
    done = cli(
        "shapes", saved(DENSE), log, "--tp", 8, "--max-tokens", 32, "--engine", "atom", "--aiter", standins.AITER_TREE
    )
    head = ["bf16:16x16032x8192", "bf16:32x16032x8192"]
    assert set(done.stdout.split()) == {"16x1280x8192", "32x1280x8192", "16x5120x8192", *head}
    assert "left out: 7168x8192, 8192x1024, 8192x3584" in done.stderr and "--quant: 5120x8192" in done.stderr


def test_decode_sizes_are_retuned_exactly_where_aiter_has_a_closer_row():
    write("tree/aiter/fused_moe.py")
    shipped = (gemm_row(m, 1280, 8192) for m in (1, 3, 4, 24, 48))
    write(f"tree/aiter/configs/{GEMM_TABLE}", GEMM_HEADER, *shipped)
    tree, source = AiterTree.at(Path("tree")), [str(saved(DENSE))]

    def batches(tree, engine=ATOM, device=None, n=1280):
        reading = read_sources(source, Serving(tp=8, max_tokens=64, engine=engine), [op_named("a4w4")])
        rows = (on_device(reading, device, (), Server(tree)) if device else reading).rows(tree)
        return sorted(row.shape.m for row in rows if row.shape.n == n)

    assert batches(tree) == [1, 4, 16, 32, 48, 64]  # ATOM has no graph of 3 or 24
    assert batches(None) == [1, 2, 4, 8, 16, 32, 64]
    assert batches(tree, VLLM) == [1, 4, 8, 16, 32, 64]  # the ranges of a Triton JSON file
    assert batches(tree, n=7168) == batches(None, device=Device("sm90", 132)) == [16, 32, 64]
    assert batches(tree, device=named_device("gfx942")) == []


def test_a_run_takes_a_models_keys_for_its_own_gpu():
    job = Job(Path("out"), (str(saved(LATENT | BLOCKS)),), Serving(tp=8, max_tokens=1), (op_named("fmoe"),))
    rows, _ = wanted_rows(job, read_job_sources(job), Machine(Device("gfx942", 304)))
    assert [(row.shape.expert, row.shape.q_dtype_w) for row in rows] == [
        (count, "torch.float8_e4m3fnuz") for count in (256, 257)
    ]
    assert "--op only selects" in cli("tune", "config.json", "--op", "a4w4", code=2).stderr


def test_rows_serve_every_batch_size_and_say_how_often_they_run():
    rows = read_sources([str(saved(LATENT))], Serving(tp=8, max_tokens=3000, engine=VLLM)).rows(None)
    by_shape = {row.shape: row for row in rows}
    assert all(by_shape.keys() & set(A4w4Shape(m, 2112, 7168).lookup_order()) for m in range(1, 3001))
    described = [by_shape[A4w4Shape(*sizes)] for sizes in ((16, 2112, 7168), (1024, 4608, 7168), (16, 4096, 512))]
    assert [(row.per_step, row.is_decode, row.via_triton) for row in described] == [
        *((61, True, True), (3, False, True), (61, False, True))
    ]


def test_a_model_is_named_after_its_place():
    places = ["R1/config.json", "r1.config.json", "hub/models--org--R1-FP4/snapshots/0a1b/config.json"]
    assert [model_name(write(place)) for place in places] == ["R1", "r1", "R1-FP4"]


def test_a_run_ends_with_the_steps_for_the_operations_that_it_used():
    assert all(op_named(name) for rules in RULES.values() for name in rules.steps)
    vllm = "\n".join(engine_steps(VLLM, [op_named("a4w4")]))
    assert "VLLM_ROCM_USE_AITER=1" in vllm and "FP4_ASM_GEMM" not in vllm and "install-triton" in vllm
    assert "SGLANG" not in vllm and "bf16" not in vllm
    first, *rest = engine_steps(None, [op_named("a4w4")])
    assert "all covered" in first and {line.partition(":")[0] for line in rest} == {"vLLM", "SGLang", "ATOM"}


def test_case_06_coverage_sees_a_directorys_per_model_tables():
    (found,) = cli_json("coverage", CASES / "06-coverage-dir", "16x4096x256x64x8")["shapes"]
    assert found["result"] == "exact" and "mymodel_fp4_tuned_fmoe.csv:2" in found["row"]["origin"]


def test_coverage_counts_aiters_rows_without_a_table_and_beside_a_directory():
    def results(*args, code):
        found = cli_json("coverage", *args, "32x4096x512", "--aiter", standins.AITER_TREE, code=code)
        return [shape["result"] for shape in found["shapes"]]

    listed, table = write("a4w4.csv", "M,N,K", "9,1024,2048"), write(f"out/{GEMM_TABLE}", GEMM_HEADER, gemm_row())
    assert results(listed, code=1) == ["padded", "miss"]
    assert results("out", listed, code=0) == ["padded", "exact"]
    assert results(table, listed, code=1) == ["miss", "exact"]  # naming one file hides aiter's own
    saved(DENSE)
    assert set(results(".", "--tp", 8, "--max-tokens", 1, code=1)) == {"miss"}


def test_coverage_without_a_table_or_an_aiter_says_so(monkeypatch):
    monkeypatch.setattr(AiterTree, "installed", lambda: None)
    assert "use --aiter DIR" in cli("coverage", "16x4096x512", code=2).stderr


def test_a_run_is_planned_for_an_absent_gpu_without_torch():
    args = ["tune", str(saved(LATENT)), "--tp", "8", "--max-tokens", "1", "--engine", "atom", "--op", "a4w4"]
    args += ["--dry-run", "--device", "gfx950", "--aiter", str(standins.AITER_TREE), "--json"]
    script = f"""
        import sys
        from typer.testing import CliRunner
        from tuner.cli import app
        print(json.dumps([json.loads(CliRunner().invoke(app, {args}).stdout), "torch" in sys.modules]))
    """
    plan, has_torch = python(script, fresh())
    assert not has_torch and not Path("out").exists()
    assert {shape["shape"]: shape["candidates"] for shape in plan["shapes"]}["16x2112x7168"] > 0
    assert "needs --dry-run" in cli("tune", "16x64x256", "--device", "gfx950", code=2).stderr
    assert "no GPU is called h100" in cli("tune", "16x64x256", "--dry-run", "--device", "h100", code=2).stderr


def test_our_keys_are_those_that_aiter_ships(real):
    tree = AiterTree(real[0])
    shipped = {row.key.shape.with_batch(1) for row in shipped_table(MOE_TABLE, tree).rows}
    for quant in (Quant.MXFP4, Quant.FP8):
        found = layers_of(saved(LATENT), Serving(tp=8, engine=ATOM, quant=quant), 1, tree)
        assert [layer.shape in shipped for layer in found if layer.name == "experts"] == [True]
