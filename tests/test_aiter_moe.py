"""The MoE adapter and cfg_2stages.py, running the stand-in aiter and each real one of AITER_SRC."""

import ast
import importlib.util
import json
import pickle
from pathlib import Path

import pytest
from test_moe_catalogue import DEEPSEEK, family_of, offered, typed

import standins
from support import (
    CK_PAIR,
    FLYDSL_PAIR,
    FP4,
    FP8,
    MOE_HEADER,
    MOE_KEY,
    MOE_TABLE,
    cli,
    mentions,
    moe_row,
    python,
    rows,
    run,
    write,
)
from tuner.aiter.capabilities import MOE_OP
from tuner.core.candidate import Candidate
from tuner.core.table import Key, Row, Table
from tuner.ops.moe import table as moe_table
from tuner.ops.moe.shape import MoeShape

TINY = MoeShape(4, 512, 256, 4, 2)
BLOCKS = {"q_dtype_a": "fp8", "q_dtype_w": "fp8", "q_type": "per_1x128"}
# What aiter chooses for the DeepSeek layer, for each token count and type.
ASK = """
    import importlib, os, runpy, aiter, torch
    from tuner.ops.moe.choice import Stages
    def ask(*calls):
        moe, answers = importlib.import_module("aiter.fused_moe"), []
        for token, dtype, kind in calls:
            types = (torch.bfloat16, *[getattr(torch, dtype)] * 2, getattr(aiter.QuantType, kind))
            rest = (True, aiter.ActivationType.Silu, False, 0, 0, True)
            chosen = moe.get_2stage_cfgs(token, 7168, 256, 257, 9, *types, *rest)
            answers.append(list(vars(Stages.of(chosen)).values()))
        return answers
"""
# The outcome of a trial of each pair of a shape and a candidate.
TRIALS = """
    import pickle
    from tuner.measure.device_worker import DeviceWorker
    from tuner.ops.moe.aiter_family import AiterMoe
    from tuner.core.settings import Settings
    worker = DeviceWorker([AiterMoe], Settings(iters=1), 0)
    outcomes = [worker.run(shape, candidate, None) for shape, candidate in pickle.load(open("trials.pickle", "rb"))]
    print(json.dumps([f"{o.fault.value}: {o.detail}" if hasattr(o, "fault") else "ok" for o in outcomes]))
"""


def asked_for(shape):
    return shape.token, shape.q_dtype_w.removeprefix("torch."), shape.q_type.removeprefix("QuantType.")


def write_rows(path, chosen):
    keys = {Key("gfx950", 256, shape): values for shape, values in chosen.items()}
    table = tuple(Row(key, {**key.cells(), **{k: str(x) for k, x in v.items()}}) for key, v in keys.items())
    write(path, Table(moe_table.MOE_TABLE, table).render().strip())


def stages_of(values):
    second = "" if "run_1stage" in values else values["kernelName2"]
    return [values["block_m"], values["ksplit"], values["kernelName1"], second]


def trial_outcomes(trials, env):
    Path("trials.pickle").write_bytes(pickle.dumps([(s, Candidate.of("aiter_moe", values)) for s, values in trials]))
    return python(TRIALS, env)


def one_of_each_kind(values):
    """A candidate for each pairing of backends, and each way in which they hand over."""

    def kind(name):
        words = ("layout", "mxmoe", "flydsl", "opus", "cktile", "ck2", "stage1", "Bf16", "_ZN")
        return *(word for word in words if word in name), name.endswith(("_fp4", "_fp8"))

    kinds = {(kind(v["kernelName1"]), kind(v["kernelName2"]), bool(v["ksplit"]), v.get("flat")): v for v in values}
    return list(kinds.values())


def every_type(tree, gfx="gfx950"):
    """A tiny shape of each type that the tree has kernels for. No two differ only in the activation."""
    fp8 = "fp8" if gfx == "gfx950" else "fp8_fnuz"
    kinds = [
        *((act, a, "fp4", "per_1x32", 0) for act in ("Silu", "Swiglu", "Situv2") for a in ("fp4", fp8, "bf16")),
        *((act, fp8, fp8, quant, 0) for act in ("Silu", "Gelu") for quant in ("per_1x128", "per_Token")),
        *((act, fp8, fp8, "per_1x32", 0) for act in ("Silu", "Swiglu")),
        ("Silu", fp8, fp8, "per_Token", 1),
        ("Silu", fp8, fp8, "per_Tensor", 0),
        ("Silu", "bf16", "int4", "per_1x32", 0),
        ("Silu", "bf16", "bf16", "No", 0),
        ("Gelu", "bf16", "bf16", "No", 1),
    ]
    columns = ("act_type", "q_dtype_a", "q_dtype_w", "q_type", "doweight_stage1")
    experts = {"Silu": "4", "Gelu": "6", "Swiglu": "8", "Situv2": "10"}
    shapes = (typed(TINY, expert=experts[kind[0]], **dict(zip(columns, map(str, kind), strict=True))) for kind in kinds)
    family = family_of(tree, gfx, 256 if gfx == "gfx950" else 304)
    call = {} if mentions(family.tree, MOE_OP, "gate_mode") else {"gate_mode": "interleave"}  # as tune settles it
    return [
        shape for shape in shapes if not family.refusal(shape.with_call(call if shape.activation == "Swiglu" else {}))
    ]


def test_aiter_chooses_our_rows_from_the_table_and_from_apply(any_aiter):
    tree, env = any_aiter
    family, blocks = family_of(tree), typed(**BLOCKS)
    chosen = {
        DEEPSEEK: [v for v in offered(family) if v["block_m"] == 64 and "flydsl_moe2_a" in v["kernelName2"]][-1:],
        blocks: [v for v in offered(family, blocks) if "run_1stage" in v][:1],
        blocks.with_batch(32): [v for v in offered(family, blocks) if v["kernelName1"].startswith("_ZN")][-1:],
    }
    if mentions(family.tree, MOE_OP, "bypass tuned results"):  # it reads no row for small batches of block FP8
        chosen = {shape.with_batch(8 * shape.token): values for shape, values in chosen.items()}
    chosen = {shape: values[0] for shape, values in chosen.items() if values}
    write_rows(f"out/{MOE_TABLE}", chosen)
    calls, expected = [asked_for(shape) for shape in chosen], [stages_of(values) for values in chosen.values()]
    cli("export", f"out/{MOE_TABLE}", "--out", "cfg_2stages.py")
    cli("merge", write("none.csv", MOE_HEADER), "--aiter", tree, "--out", "shipped.csv")
    applied, kept, applied_again, activated = python(
        f"""{ASK}    apply = runpy.run_path("cfg_2stages.py")["apply"]
    apply()
    results, tables = [ask(*{calls})], importlib.import_module("aiter.fused_moe").cfg_2stages
    results.append(sum(257 not in key for key in (tables[0] if isinstance(tables, tuple) else tables)))
    from tuner.ops.registry import forget_tables
    forget_tables(), ask(*{calls}), apply(), apply()
    results.append(ask(*{calls}))
    from tuner import runtime
    runtime.activate("out")
    print(json.dumps([*results, ask(*{calls})]))""",
        {**env, moe_table.MOE_TABLE.variable: "shipped.csv"},
    )
    assert len(expected) >= 2 and applied == applied_again == activated == expected
    assert kept >= 2


def test_apply_keeps_a_ck_pair_for_its_own_key_alone(any_aiter):
    tree, env = any_aiter
    pair = next(v for v in offered(family_of(tree, has_flydsl=False)) if v["kernelName1"].startswith("moe_ck"))
    write_rows("t.csv", {DEEPSEEK: pair})
    cli("export", "t.csv", "--out", "cfg_2stages.py")
    calls = [asked_for(DEEPSEEK.with_batch(token)) for token in (16, 1)]
    before, after, variable = python(
        f"""{ASK}    before = ask(*{calls})
    runpy.run_path("cfg_2stages.py")["apply"]()
    print(json.dumps([before, ask(*{calls}), os.environ.get("AITER_FLYDSL_FORCE")]))""",
        {**env, moe_table.MOE_TABLE.variable: str(write("none.csv", f"{MOE_HEADER},_tag"))},
    )
    assert after == [stages_of(pair), before[1]] and variable is None


@pytest.mark.parametrize("form", ["dict", "pair gfx"])
def test_apply_works_on_the_other_forms_of_the_table(form):
    write("t.csv", MOE_HEADER, moe_row(16), moe_row(32, names=CK_PAIR))
    cli("export", "t.csv", "--out", "cfg_2stages.py")
    env = standins.environment("gfx950", standins.AITER_TREE, STANDIN_FORM=form)
    calls = [asked_for(DEEPSEEK.with_batch(token)) for token in (16, 32)]
    asked = python(
        f"{ASK}    ask(*{calls}); exec(open('cfg_2stages.py').read()); apply(); print(json.dumps(ask(*{calls})))", env
    )
    assert [name[:6] for _, _, name, _ in asked] == ["flydsl", "moe_ck"]


def test_a_kernel_name_stays_text_in_the_overrides():
    name = "x'\\'''), print(1) #"
    cli("export", write("t.csv", MOE_HEADER, moe_row(names=f'"{name}",y')), "--out", "o.py")
    assignment = next(s for s in ast.parse(Path("o.py").read_text()).body if isinstance(s, ast.AnnAssign))
    assert ast.literal_eval(assignment.value)[0][1]["kernelName1"] == name


def test_tune_ranks_the_whole_call_and_keeps_other_rows(any_aiter):
    _, env = any_aiter
    no_kernel = FP4.replace("Silu", "Gelu").replace("float4_e2m1fn_x2", "float8_e4m3fn", 1)
    untuned = write(
        "untuned.csv", MOE_KEY, f"3,512,256,3,2,{FP4}", *(f"{t},512,256,3,2,{no_kernel}" for t in (1, 2, 4))
    )
    write(f"out/{MOE_TABLE}", MOE_HEADER, moe_row(16, "512,256,3,2", FP8, names=CK_PAIR.replace("FP4X2", "F8")))
    (foreign,) = rows(f"out/{MOE_TABLE}")
    patterns = ('kernelName1 = "moe_ck*"', 'kernelName2 = ["moe_ck*", "flydsl_moe2_a*_t32x*x256_atomic"]')
    space = write("aiter_moe.toml", "[parameters]", "block_m = 32", "ksplit = 0", *patterns)
    env = {**env, "FASTEST": "gemm1_256x32x128x128.* flydsl"}
    done = run("tune", untuned, "--family", "aiter_moe", "--space", space, env=env, code=1)
    assert done.stderr.count("no kernel for Gelu experts") == 1 and "FAILED" not in done.stdout

    ours, theirs = rows(f"out/{MOE_TABLE}")
    assert (ours["token"], ours["block_m"], ours["ksplit"], ours["run_1stage"]) == ("4", "32", "0", "0")
    assert "gemm1_256x32x128x128" in ours["kernelName1"] and ours["kernelName2"].startswith("flydsl_")
    assert foreign.items() <= theirs.items()
    assert {trial["status"] for trial in rows("out/trials.csv")} == {"ok"}
    assert "FLYDSL_FORCE" not in Path("out/env.sh").read_text() + done.stdout
    assert len(rows(f"out/deploy/{MOE_TABLE}")) > 3


@pytest.mark.parametrize(("gfx", "ranks"), [("gfx950", 1), ("gfx950", 2), ("gfx942", 2)])
def test_each_type_tunes_and_its_row_is_launched(real, gfx, ranks):
    tree, env = real
    shapes = [shape.with_batch(128 if "1x128" in shape.q_type else 4) for shape in every_type(tree, gfx)]
    if ranks > 1:
        shapes = [shape for shape in shapes if (shape.activation, shape.q_dtype_a) != ("Situv2", "torch.bfloat16")]
    assert len(shapes) >= 8
    env = {**env, "FASTEST": ".", "STANDIN_DEVICE": f"{gfx}:{256 if gfx == 'gfx950' else 304}"}
    run(
        "tune",
        *shapes,
        "--family",
        "aiter_moe",
        "--trials",
        2,
        "--iters",
        1,
        "--sampler",
        "random",
        "--ep",
        ranks,
        env=env,
    )
    assert {MoeShape.from_cells(row) for row in rows(f"out/{MOE_TABLE}")} == set(shapes)
    entries = json.loads(Path("out/manifest.json").read_text())["shapes"]
    assert len(entries) == len(shapes) and all(entry["complete"] and not entry.get("unverified") for entry in entries)


def test_verify_calls_with_the_mask_that_was_tuned_for(real):
    tree, env = real
    flat = [values for values in offered(family_of(tree), TINY) if values.get("flat")]
    if not flat:
        pytest.skip("this aiter has no kernel that skips the sorting")
    env = {**env, "FASTEST": "."}
    run("tune", TINY, "--family", "aiter_moe", "--trials", 2, "--iters", 1, "--sampler", "random", "--ep", 2, env=env)
    write_rows(f"out/{MOE_TABLE}", {TINY: flat[0]})  # right in a call without a mask
    cli("deploy", "out", "--aiter", tree)
    assert "wrong: " in run("verify", "out", env=env, code=1).stdout


def test_every_pairing_of_backends_is_launched_and_right(real):
    tree, env = real
    family, trials = family_of(tree), []
    for shape in every_type(tree):
        if shape.activation == "Silu" and shape.q_dtype_a != "torch.bfloat16":
            shape = shape.with_batch(128 if "1x128" in shape.q_type else 4)
            trials += [(shape, values) for values in one_of_each_kind(offered(family, shape))]
    if not mentions(family.tree, MOE_OP, "is_mxfp4_moe_shape_supported"):  # the stand-in's sort takes any shape
        trials += [(TINY, values) for values in one_of_each_kind(offered(family, kernelName1=["*mxmoe*_nt"]))]
    outcomes = trial_outcomes(trials, env)
    failed = [(str(shape), v, outcome) for (shape, v), outcome in zip(trials, outcomes, strict=True) if outcome != "ok"]
    # From v0.1.14 the CKTile path misreads separated weights.
    assert len(trials) > 15 and [entry for entry in failed if entry[1]["kernelName1"] != "cktile"] == []


def test_kernels_that_drop_a_part_of_the_call_are_rejected(any_aiter):
    tree, env = any_aiter
    family, trials, expected = family_of(tree), [], []
    for call, stages in (({"bias": "1"}, "12"), ({"swiglu_limit": "3"}, "1")):
        is_passed_on = mentions(family.tree, MOE_OP, "flydsl_moe_stage1")
        for values in one_of_each_kind(offered(family, TINY.with_call(call))):
            trials.append((TINY.with_call(call), values))
            is_whole = is_passed_on and all(values[f"kernelName{stage}"].startswith("flydsl_") for stage in stages)
            expected.append("ok" if is_whole else "wrong")
    assert "wrong" in expected and [outcome.partition(":")[0] for outcome in trial_outcomes(trials, env)] == expected


def test_gpt_oss_is_called_with_its_biases_pads_and_either_layout(real):
    tree, env = real
    family, trials = family_of(tree), []
    if not mentions(family.tree, MOE_OP, "gate_mode"):
        pytest.skip("this aiter has one layout for Swiglu")
    call = {"bias": "1", "swiglu_limit": "7", "hidden_pad": "192", "intermediate_pad": "64"}
    mask = {"global_experts": "8", "choices": str(2 + mentions(family.tree, MOE_OP, r"topk -= int\(is_ep\)"))}
    for a, mode in (("bf16", "separated"), ("bf16", "interleave"), ("fp4", "separated"), ("fp8", "interleave")):
        shape = typed(TINY, act_type="Swiglu", q_dtype_a=a, model_dim="768")
        for each in (shape.with_call({**call, "gate_mode": mode, **more}) for more in ({}, mask)):
            trials += [(each, values) for values in ({}, *one_of_each_kind(offered(family, each)))]
    outcomes = trial_outcomes(trials, env)
    # Some releases give a CKTile second stage no bias, which validation has to catch.
    drops_bias = mentions(family.tree, MOE_OP, "stage2_has_bias=enable_bias and is_flydsl2,")
    is_wrong = [drops_bias and values.get("kernelName2", "").startswith("cktile_") for _, values in trials]
    expected = ["wrong" if wrong else "ok" for wrong in is_wrong]
    assert len(trials) > 16 and [outcome.partition(":")[0] for outcome in outcomes] == expected


def test_verify_sees_a_row_that_aiter_replaces():
    env = standins.environment("gfx950", standins.AITER_TREE, AITER_FLYDSL_FORCE="0")
    write(f"out/{MOE_TABLE}", MOE_HEADER, moe_row(4, "512,256,3,2", names=CK_PAIR))
    cli("deploy", "out", "--aiter", standins.AITER_TREE)
    assert "ignored: the heuristic kernel" in run("verify", "out", env=env, code=1).stdout


def test_a_trial_fails_where_aiter_replaces_its_row_or_drops_it_at_the_call():
    env = standins.environment("gfx950", standins.AITER_TREE, AITER_FLYDSL_FORCE="0")
    ck, flydsl = (
        dict(zip(("kernelName1", "kernelName2"), pair.split(","), strict=True), block_m=32, ksplit=0)
        for pair in (CK_PAIR, FLYDSL_PAIR)
    )
    trials = [(TINY, ck), (TINY, flydsl), (TINY.with_call({"intermediate_pad": "64"}), flydsl)]
    # This aiter takes FP4 activations for every call, and so looks up another key.
    cktile = {"block_m": 16, "ksplit": 0, "kernelName1": "cktile", "kernelName2": "cktile"}
    trials.append((typed(TINY, act_type="Swiglu", q_dtype_a="bf16"), cktile))
    replaced, kept, dropped, other_key = trial_outcomes(trials, {**env, "STANDIN_DROPS_PADDED": "1"})
    assert other_key.startswith("unsupported") and "chosen for q_dtype_a = torch.float4_e2m1fn_x2" in other_key
    assert kept == "ok" and replaced == dropped and dropped.startswith("unsupported: aiter ran the heuristic kernel")


def test_flydsl_counts_as_present_where_aiter_no_longer_asks():
    write("flydsl/__init__.py")
    source = """
        import aiter.fused_moe, sys
        from tuner.aiter.imported import has_flydsl
        del sys.modules["aiter.fused_moe"].is_flydsl_available
        print(json.dumps(has_flydsl()))
    """
    assert python(source, standins.environment("gfx950", standins.AITER_TREE))


def test_flydsl_candidates_compile_without_a_gpu(real):
    tree, env = real
    family = family_of(tree)
    values = offered(family, TINY, block_m=[32], kernelName1=["moe_ck*"], kernelName2=["flydsl_*"])[0]
    candidate = Candidate.of(family.name, values)
    if not importlib.util.find_spec("flydsl") or not family.needs_compiling(candidate):
        pytest.skip("needs flydsl, and an aiter with its ahead-of-time compiler")
    source = f"""
        from tuner.aiter.tree import AiterTree
        from tuner.core.candidate import Candidate
        from tuner.core.machine import Device, Machine
        from tuner.ops.moe.aiter_family import AiterMoe
        from tuner.ops.moe.shape import MoeShape
        from tuner.runners.compiler import Compiler
        machine = Machine(Device("gfx950", 256, warp_size=64), aiter=AiterTree.installed(), has_flydsl=True)
        candidate = Candidate.parse("{candidate}")
        print(json.dumps(Compiler([AiterMoe]).compile(machine, MoeShape(*{TINY.sizes}), candidate)))
    """
    assert python(source, {**env, "STANDIN": "", "FLYDSL_RUNTIME_CACHE_DIR": str(Path("cache").resolve())}) > 0
    # Without ROCm's linker, FlyDSL leaves only the lock of the entry that it was about to write.
    (entry,) = Path("cache").iterdir()
    assert "moe_gemm2" in entry.name
    assert any(entry.glob("*.pkl")) == Path(env.get("ROCM_PATH", "/opt/rocm"), "llvm/bin/ld.lld").exists()
