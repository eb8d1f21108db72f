"""The MoE adapter and cfg_2stages.py, over the stand-in aiter and over each real one of AITER_SRC."""

import ast
from pathlib import Path

import pytest

import standins
from support import FP4, FP8, MOE_HEADER, MOE_KEY, MOE_TABLE, cli, moe_row, python, rows, run, write
from tuner.aiter.tree import AiterTree
from tuner.machine import Device, Machine
from tuner.ops.moe import table as moe_table
from tuner.ops.moe.aiter_family import AiterMoe
from tuner.ops.moe.catalogue import forces_flydsl, stage_kernels
from tuner.ops.moe.shape import MoeShape
from tuner.search.spaces import load_spaces
from tuner.tables.table import Key, Row, Table

ASKED = """
    import importlib, os, runpy
    from tuner.ops.moe import calls
    from tuner.ops.moe.shape import MoeShape
    def ask(*tokens):
        return [list(vars(calls.launched(MoeShape(t, 7168, 256, 257, 9))).values()) for t in tokens]
"""


def family_of(tree):
    family = AiterMoe(Machine(Device("gfx950", 256), aiter=AiterTree(tree), has_flydsl=True))
    return family, load_spaces({family.name: family})[family.name]


def our_rows(tree, env):
    """A CK pair, the ksplit path and, where it can run, a FlyDSL pair; and what aiter should then report."""
    family, space = family_of(tree)
    shape = MoeShape(16, 7168, 256, 257, 9)
    every = [candidate.values() for candidate in family.candidates(shape, space)]
    chosen = [
        next(v for v in every if v["block_m"] == 128 and "_ck2" in v["kernelName1"] and "_ck2" in v["kernelName2"]),
        next(v for v in every if v["ksplit"] == 7),
    ]
    if python("from tuner.aiter import imported; print(json.dumps(imported.has_flydsl()))", env):
        chosen.append([v for v in every if v["block_m"] == 64 and "flydsl_moe2_a" in v["kernelName2"]][-1])
    keys = [Key("gfx950", 256, shape.with_batch(token)) for token in (16, 32, 64)]
    table = tuple(
        Row(key, {**key.cells(), **{k: str(x) for k, x in v.items()}}) for key, v in zip(keys, chosen, strict=False)
    )
    write(f"out/{MOE_TABLE}", Table(moe_table.MOE_TABLE, table).render().strip())
    return [[v["block_m"], v["ksplit"], v["kernelName1"], v["kernelName2"]] for v in chosen]


def test_aiter_chooses_our_rows_from_the_table_and_from_apply(any_aiter):
    tree, env = any_aiter
    expected = our_rows(tree, env)
    tokens = [13, 32, 64][: len(expected)]
    activated = f"from tuner import runtime; runtime.activate('out'); print(json.dumps(ask(*{tokens})))"
    assert python(f"{ASKED}    {activated}", env) == expected

    cli("export", f"out/{MOE_TABLE}", "--out", "cfg_2stages.py")
    cli("merge", write("none.csv", MOE_HEADER), "--aiter", tree, "--out", "shipped.csv")
    for first in ("pass", f"ask(*{tokens})"):
        asked, kept = python(
            f"""{ASKED}    {first}
    apply = runpy.run_path("cfg_2stages.py")["apply"]
    apply(), apply()
    tables = importlib.import_module("aiter.fused_moe").cfg_2stages
    others = [key for key in (tables[0] if isinstance(tables, tuple) else tables) if 257 not in key]
    print(json.dumps([ask(*{tokens}), len(others)]))""",
            {**env, moe_table.MOE_TABLE.variable: "shipped.csv"},
        )
        assert asked == expected
        assert kept >= 2


@pytest.mark.parametrize("form", ["dict", "pair enum", "pair gfx"])
def test_apply_works_on_the_other_forms_of_the_table(form):
    write("t.csv", MOE_HEADER, moe_row(16), moe_row(32, ksplit=2, names="cktile,cktile"))
    cli("export", "t.csv", "--out", "cfg_2stages.py")
    env = standins.environment("gfx950", standins.AITER_TREE, STANDIN_FORM=form)
    asked = python(
        f"{ASKED}    ask(16); exec(open('cfg_2stages.py').read()); apply(); print(json.dumps(ask(16, 32)))", env
    )
    assert [(ksplit, name[:6]) for _, ksplit, name, _ in asked] == [(0, "flydsl"), (2, "cktile")]


def test_a_kernel_name_stays_text_in_the_overrides():
    name = "x'\\'''), print(1) #"
    cli("export", write("t.csv", MOE_HEADER, moe_row(names=f'"{name}",y')), "--out", "o.py")
    assignment = next(s for s in ast.parse(Path("o.py").read_text()).body if isinstance(s, ast.AnnAssign))
    assert ast.literal_eval(assignment.value)[0][1]["kernelName1"] == name


def test_tune_ranks_the_whole_call_and_keeps_other_rows(any_aiter):
    tree, env = any_aiter
    untuned = write("untuned.csv", MOE_KEY, f"3,512,256,3,2,{FP4}", f"16,512,256,3,2,{FP8}")
    write(f"out/{MOE_TABLE}", MOE_HEADER, moe_row(16, "512,256,3,2", FP8))
    (foreign,) = rows(f"out/{MOE_TABLE}")
    space = write("aiter_moe.toml", "[parameters]", 'kernelName1 = "moe_ck*"', 'kernelName2 = "moe_ck*"')
    fastest = "gemm1_256x128x128x128.*gemm2_256x128x128x128"
    done = run("tune", untuned, "--family", "aiter_moe", "--space", space, env={**env, "FASTEST": fastest}, code=1)
    assert "untuned.csv:3" in done.stderr and "unsupported" in done.stderr and "FAILED" not in done.stdout

    ours, theirs = rows(f"out/{MOE_TABLE}")
    assert (ours["token"], ours["block_m"], ours["ksplit"], ours["run_1stage"]) == ("4", "128", "0", "0")
    assert "gemm2_256x128x128x128" in ours["kernelName2"]
    assert foreign.items() <= theirs.items()
    assert [t["status"] for t in rows("out/trials.csv") if t["ksplit"] == "2"] == ["ok"]
    is_forced = forces_flydsl(AiterTree(tree))
    assert ("AITER_FLYDSL_FORCE=0" in Path("out/env.sh").read_text()) == is_forced == ("FLYDSL_FORCE" in done.stdout)
    assert len(rows(f"out/deploy/{MOE_TABLE}")) > 3


def test_verify_sees_a_row_that_aiter_replaces():
    names = "moe_ck2stages_gemm1_256x32x128x128_FP4X2,moe_ck2stages_gemm2_256x32x128x128_FP4X2"
    write(f"out/{MOE_TABLE}", MOE_HEADER, moe_row(4, "512,256,3,2", names=names))
    cli("deploy", "out", "--aiter", standins.AITER_TREE)
    script = Path("out/env.sh")
    script.write_text(script.read_text().replace("export AITER_FLYDSL_FORCE=0\n", ""))
    env = standins.environment("gfx950", standins.AITER_TREE, AITER_FLYDSL_FORCE="0")
    assert "ignored: the heuristic kernel" in run("verify", "out", env=env, code=1).stdout


def test_only_stage_kernels_of_the_rows_block_m_are_paired(any_aiter):
    family, space = family_of(any_aiter[0])
    pairs = [c for c in family.candidates(MoeShape(16, 7168, 256, 257, 9), space) if not c.values()["ksplit"]]
    assert any("flydsl" in str(candidate) for candidate in pairs)
    assert len(set(pairs)) == len(pairs)
    kernels = stage_kernels(family.tree)
    for values in map(dict, (candidate.params for candidate in pairs)):
        assert kernels[values["kernelName1"]].block_m == kernels[values["kernelName2"]].block_m == values["block_m"]
        assert f"{values['block_m']}x" in values["kernelName1"]
