"""From models, logs and flags to a MoE's keys and calls, and on through a run."""

import json
from pathlib import Path

import pytest

from support import ROOT, cli, cli_json, mentions, run, write
from tuner.aiter.tree import AiterTree
from tuner.core.layers import Quant
from tuner.core.machine import Machine, cpu_device
from tuner.ops.moe.shape import MoeShape
from tuner.ops.registry import families_on
from tuner.service.jobs import read_job_file
from tuner.tables.manifest import read_manifest
from tuner.tuning.job import Job
from tuner.tuning.scope import Scope
from tuner.workload.models.config import Serving
from tuner.workload.models.engines import Engine
from tuner.workload.sources import read_sources

CASES = ROOT / "tests/cases"
BLOCK_FP8 = "q_dtype_a=float8_e4m3fn:q_dtype_w=float8_e4m3fn:q_type=per_1x128"
GPT_OSS = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_hidden_layers": 36,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
}


def aiter_with(name, *lines):
    write(f"{name}/aiter/fused_moe.py", "def get_padded_M(M):", "    return 1 << (M - 1).bit_length()", *lines)
    return AiterTree.at(Path(name))


@pytest.fixture
def lowering():
    return aiter_with("lowering", "def get_2stage_cfgs(topk, gate_mode, is_ep):", "    topk -= int(is_ep)")


def experts(sources, tree=None, **serving):
    if CASES / "01-ep-topk.json" in sources:
        serving["quant"] = Quant.MXFP4
    rows = read_sources(map(str, sources), Serving(**serving)).rows(tree)
    return [row.shape for row in rows if isinstance(row.shape, MoeShape)]


def test_a_model_under_expert_parallelism_gives_the_key_that_aiter_logs(lowering):
    model, log = CASES / "01-ep-topk.json", CASES / "01-ep-topk.log"
    plain, fused, spared = experts([model], lowering, tp=4, ep=4, max_tokens=1)
    assert (plain.sizes, fused.sizes) == ((1, 4096, 1024, 16, 5), (1, 4096, 1024, 17, 6))
    assert plain.call_cells() == {"global_experts": "64", "choices": "6"}
    (logged,) = experts([log], lowering, ep=4)
    assert (logged, logged.call) == (fused, fused.call) and logged.choices == 7
    assert [shape.topk for shape in experts([model], aiter_with("other"), tp=4, ep=4, max_tokens=1)] == [6, 7, 8]
    spare = experts([model], lowering, tp=4, ep=4, max_tokens=1, call=(("spare_slot", "1"),))
    assert (spared, spared.call) == (spare[1], spare[1].call)
    assert [(shape.topk, shape.choices) for shape in spare] == [(6, 7), (7, 8)]


def test_real_releases_lower_topk_exactly_where_they_say_so(real):
    tree = AiterTree(real[0])
    shapes = experts([CASES / "01-ep-topk.json"], tree, tp=4, ep=4, max_tokens=1)
    assert [shape.topk for shape in shapes] == (
        [5, 6, 7] if mentions(tree, "aiter/fused_moe.py", "is_ep") else [6, 7, 8]
    )


def test_a_key_that_looks_expert_parallel_is_pointed_out_unless_ep_is_given():
    log = CASES / "01-ep-topk.log"
    assert "tune with --ep" in cli("shapes", log).stderr
    assert "tune with --ep" not in cli("shapes", log, "--ep", 4).stderr + cli("shapes", "1x7168x256x257x9").stderr


@pytest.mark.parametrize(("gate_mode", "large"), [("separated", "float4_e2m1fn_x2"), ("interleave", "float8_e4m3fn")])
def test_gpt_oss_has_its_formats_by_token_count_and_its_call(gate_mode, large, lowering):
    model = write("config.json", json.dumps(GPT_OSS))
    shapes = experts([model], lowering, tp=8, max_tokens=512, engine=Engine.SGLANG, call=(("gate_mode", gate_mode),))
    formats = [(shape.token, shape.q_dtype_a.removeprefix("torch.")) for shape in shapes]
    assert formats == [*((2**power, "bfloat16") for power in range(9)), (256, large), (512, large)]
    assert {(shape.sizes[1:], shape.activation, shape.gate_mode, shape.clamp) for shape in shapes} == {
        ((3072, 512, 128, 4), "Swiglu", gate_mode, 7.0)
    }
    assert {(s.call.bias, s.call.hidden_pad, s.call.intermediate_pad) for s in shapes} == {(True, 192, 152)}


OLD = (
    "def fused_moe(M, row):",
    "    name = row['kernelName1']",
    "    bound = 512",
    "    if M < bound:",
    "        q_dtype_a = dtypes.bf16",
    "    get_2stage_cfgs(get_padded_M(M))",
)


def test_an_aiter_without_gate_modes_has_its_own_bound_and_layout():
    old, model = aiter_with("old", *OLD), write("config.json", json.dumps(GPT_OSS))
    last = experts([model], old, tp=8, max_tokens=512)[-3:]
    assert [(s.token, s.format.label, s.gate_mode) for s in last] == [
        (256, "bf16 x FP4", "interleave"),
        (512, "bf16 x FP4", "interleave"),
        (512, "FP8 x FP4", "interleave"),
    ]


def test_a_listed_key_takes_its_call_from_the_model_beside_it_and_else_asks_for_flags():
    model, key = write("config.json", json.dumps(GPT_OSS)), "64x3072x512x128x4:act_type=swiglu:q_dtype_a=bf16"
    assert all(shape.call.bias for shape in experts([key, model], tp=8, max_tokens=1))
    assert "needs --bias" in cli("shapes", key).stderr
    assert "needs --bias" not in cli("shapes", key, "--call", "bias=0").stderr


def test_an_fp8_lookup_in_a_log_hits_its_row():
    found = cli_json("coverage", CASES / "12-fp8-moe.csv", CASES / "12-fp8-moe.log")["shapes"]
    assert [(shape["shape"], shape["result"]) for shape in found] == [(f"16x4096x256x64x8:{BLOCK_FP8}", "exact")]


def test_keys_that_differ_in_their_formats_print_apart():
    listed = cli("shapes", CASES / "17-same-label.csv").stdout.split()
    assert listed == ["16x4096x256x64x8", "16x4096x256x64x8:q_dtype_a=float8_e4m3fn"]


def test_a_hit_on_a_whole_implementation_is_read():
    line = (CASES / "01-ep-topk.log").read_text().replace("2stage default", "'impl__flydsl_gfx942__a'")
    assert [request.is_served for request in read_sources([str(write("server.log", line))]).requests] == [True]


def test_aiters_warning_about_unshuffled_weights_is_passed_on():
    assert "not marked as shuffled" in cli("shapes", CASES / "10-not-shuffled.log").stderr


def test_two_ranks_messages_in_one_line_are_both_read_and_a_torn_one_is_not():
    first = (CASES / "01-ep-topk.log").read_text().strip()
    second, third = (first.replace("256, 1, ", f"256, {token}, ") for token in (2, 4))
    log = write("server.log", first + second, "[aiter] [fused_moe] using 2stage (kernelName1='a" + third)
    assert [shape.token for shape in experts([log])] == [1, 2, 4]


@pytest.mark.parametrize(
    ("kind", "given", "used"), [("", "interleave", "separated"), (":q_dtype_a=fp8", "separated", "interleave")]
)
def test_a_key_that_implies_its_layout_keeps_it_and_says_so(kind, given, used):
    key = f"4x256x256x4x2{kind}"
    assert [shape.gate_mode for shape in experts([key], call=(("gate_mode", given),))] == [used]
    assert f"only with gate mode {used}" in cli("shapes", key, "--gate-mode", given).stderr
    assert "gate mode" not in cli("shapes", key, "--gate-mode", used).stderr


def test_a_key_without_a_device_is_read():
    assert experts([CASES / "15-twelve-field-key.log"]) == [MoeShape(16, 4096, 256, 64, 8)]


def test_a_type_that_we_do_not_tune_is_refused_once():
    shapes = [f"{token}x256x256x4x2:dtype=float16" for token in (1, 2, 4)]
    machine = Machine(cpu_device())
    usable, refusals = Scope(Job(Path("out")), machine, families_on(machine)).screen(read_sources(shapes).requests)
    assert not usable and ["only a bf16 output is tuned" in refusal.cause for refusal in refusals] == [True]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--gate-mode", "mixed"], "gate_mode must be separated or interleave"),
        (["--call", "beta=0"], "beta must be a positive number"),
        (["--call", "swiglu_limit=nan"], "swiglu_limit must be a positive number"),
        (["--call", "bais=1"], "no option bais; it has gate_mode, bias"),
        (["--call", "beta"], "such as beta=4"),
        (["--call", "hidden_pad=256"], "smaller than the sizes that they pad"),
        (["--call", "global_experts=2"], "does not lie between"),
    ],
)
def test_a_bad_option_is_refused(args, words):
    assert words in cli("shapes", "4x256x256x4x2", *args, code=2).stderr


def test_a_job_file_gives_the_call():
    job = write("job.toml", 'out = "o"', "ep = 2", "bias = true", "swiglu_limit = 10", 'call = ["beta=2"]')
    (shape,) = experts(["4x256x256x4x2"], **vars(read_job_file(job).job.serving))
    assert shape.call_cells() == {"bias": "1", "swiglu_limit": "10.0", "beta": "2.0"} | {
        "global_experts": "8",
        "choices": "2",
    }


def test_a_run_records_its_call_and_verify_makes_that_call():
    # Only under its mask is this shape legal: it chooses more experts than it holds.
    run("tune", f"2x128x128x2x3:{BLOCK_FP8}", "--ep", 4, "--bias", "--trials", 1)
    manifest = read_manifest(Path("out/manifest.json"))
    ((key, entry),) = manifest.entries.items()
    assert entry.status.ships and entry.call == {"bias": "1", "global_experts": "8", "choices": "3"}
    assert "bias=1" in entry.conditions["call"] and manifest.as_called(key).shape.is_masked
