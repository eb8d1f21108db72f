"""The GEMM adapters, over the stand-in aiter and over each real one of AITER_SRC."""

import json
import shutil
from pathlib import Path

import pytest

import standins
from support import ASM, GEMM_HEADER, GEMM_TABLE, cli, contents, gemm_row, python, rows, run, write
from tuner.aiter.tree import AiterTree
from tuner.core.machine import Device, Machine
from tuner.core.merge import shipped_table
from tuner.ops.family import file_families
from tuner.ops.gemm.a4w4.table import A4W4_TABLE, A4w4Shape
from tuner.ops.registry import families_on
from tuner.search.spaces import load_spaces

NATIVE = ("--family", "aiter_asm", "--family", "aiter_ck", "--iters", 1)
STANDIN = standins.environment("gfx950", standins.AITER_TREE)
DISPATCHED = """
    from standins import natives
    from tuner import runtime
    from tuner.ops.gemm.a4w4 import calls
    from tuner.quant.draw import Draw
    runtime.activate("out")
    draw, ran = Draw(0, False, "cpu"), []
    for m, n, k in {shapes}:
        a, (b, b_scale) = draw.activations(m, k), draw.weights(8, n, k, 1.0)
        calls.public_gemm(calls.quantise(a), b, b_scale)
        runtime.gemm(a, b, b_scale)
        ran.append(natives.CALLS[-2:])
    print(json.dumps(ran))
"""


def test_aiter_dispatches_to_each_winner(any_aiter):
    tree, env = any_aiter
    before = contents(tree / "aiter/configs")
    done = run("tune", "16x512x1024", *NATIVE, env={**env, "FASTEST": "Shuffle_256x256"})
    assert "lacks 1 aiter_asm kernels" in done.stderr
    run("tune", "32x256x256", *NATIVE[2:], env={**env, "FASTEST": "blockscale_256x64x128x128"})

    ck, asm = rows(f"out/{GEMM_TABLE}")
    # More splits are faster still, and wrong.
    assert ("256x256" in asm["kernelName"], asm["splitK"], asm["gfx"]) == (True, "1", "gfx950")
    assert ck["kernelName"].startswith("a4w4_blockscale_256x64x128x128")
    assert float(asm["errRatio"]) > 0.01  # as the atomic adds leave it
    trials = rows("out/trials.csv")
    assert {trial["status"] for trial in trials if trial["splitK"] == "2"} == {"wrong"}
    assert not any("_96x128" in trial["kernelName"] for trial in trials)
    assert not any("32x128E" in trial["kernelName"] and trial["splitK"] != "0" for trial in trials)

    ran = python(DISPATCHED.format(shapes=[(16, 512, 1024), (3, 512, 1024), (20, 256, 256)]), env)
    assert ran == [[[row["kernelName"], int(row["splitK"])]] * 2 for row in (asm, asm, ck)]
    assert len(rows(f"out/deploy/{GEMM_TABLE}")) == len(shipped_table(A4W4_TABLE, AiterTree(tree)).rows) + 2
    assert contents(tree / "aiter/configs") == before


def test_a_k_that_asm_gets_wrong_has_no_asm_row_and_a_ck_winner_gets_its_module():
    done = run("tune", "16x64x320", *NATIVE, env=STANDIN)
    assert [row["kernelName"] for row in rows(f"out/{GEMM_TABLE}")] == ["a4w4_blockscale_256x128x128x128"]
    assert "the default kernel is not sound here: wrong" in done.stdout
    assert [path.name for path in Path("out/modules").glob("*/*.so")] == ["module_gemm_a4w4_blockscale.so"]


def test_verify_names_what_ran_instead_of_an_ignored_row():
    write(f"out/{GEMM_TABLE}", GEMM_HEADER, gemm_row(16, 64, 256))
    done = run("verify", "out", env={**STANDIN, "STANDIN_IGNORES_ROWS": "1"}, code=1)
    assert "ignored: aiter's heuristic kernel ran instead" in done.stdout


def test_small_batches_go_to_triton_and_large_ones_to_the_table(tmp_path):
    tree = shutil.copytree(standins.AITER_TREE, tmp_path / "tree")
    env = standins.environment("gfx950", tree)
    space = write(
        "space.toml",
        'family = "aiter_triton_a16wfp4_preshuffle"',
        "[parameters]\nBLOCK_SIZE_M = 32\nBLOCK_SIZE_N = [32, 64]\nnum_warps = 4\nwaves_per_eu = 2\nNUM_KSPLIT = 1",
        'cache_modifier = "none"\nGROUP_SIZE_M = 1\nnum_stages = 1',
    )
    run(
        "tune", "16x128x256", "128x128x256", "--family", "aiter_asm", "--family", "*a16wfp4*", "--space", space, env=env
    )
    small, large = rows("out/dispatch.csv")
    assert small["kernel"].startswith("aiter_triton_a16wfp4") and small["table_kernel"].startswith("aiter_asm")
    assert large["kernel"] == large["table_kernel"]
    table = rows(f"out/{GEMM_TABLE}")
    assert all(row["kernelName"].startswith("_ZN") for row in table)
    few, many = python(DISPATCHED.format(shapes=[(9, 128, 256), (100, 128, 256)]), env)
    assert [few[0][0], few[1][0], many[1][0]] == [table[0]["kernelName"], "a16wfp4", table[1]["kernelName"]]

    name = "gemm/gfx950-GEMM-A16WFP4_PRESHUFFLED-N=128-K=256.json"
    tiles = {
        bound: config["BLOCK_SIZE_N"] for bound, config in json.loads(Path("out/triton", name).read_text()).items()
    }
    assert (tiles["M_LEQ_16"], tiles["M_LEQ_64"], tiles["any"]) == (32, 128, 128)
    configs = tree / "aiter/ops/triton/configs"
    write(configs / name, '{"M_LEQ_4": null}')
    before = contents(configs)
    for _ in range(2):
        cli("install-triton", "out", "--aiter", tree)
    assert (configs / name).read_text() == Path("out/triton", name).read_text()
    cli("install-triton", "--undo", "--aiter", tree)
    assert contents(configs) == before


def test_each_triton_family_gets_its_operands_in_its_own_layout():
    faults = python(
        """
        from tuner.ops.family import file_families
        from tuner.ops.registry import family_types
        from tuner.core.settings import Settings
        from tuner.measure.device_worker import DeviceWorker
        from tuner.ops.gemm.a4w4.table import A4w4Shape
        worker, shape = DeviceWorker(family_types(), Settings(), 0), A4w4Shape(32, 64, 512)
        chosen = filter(None, (family.configured(shape) for family in file_families(worker.families.values())))
        print(json.dumps({c.family: str(worker.audit(shape, c)) for c in chosen}))
        """,
        STANDIN,
    )
    assert list(faults.values()) == ["None"] * 3


def test_triton_candidates_differ_after_aiter_normalises_them(any_aiter):
    tree = AiterTree(any_aiter[0])
    families = families_on(Machine(Device("gfx950", 256, warp_size=64), aiter=tree))
    spaces = load_spaces(families)
    for family in (family for family in file_families(families.values()) if family.table is A4W4_TABLE):
        launches = []
        for values in (c.values() for c in family.candidates(A4w4Shape(16, 2112, 7168), spaces[family.name])):
            asked = values.pop("BLOCK_SIZE_K"), values.pop("NUM_KSPLIT")
            launches.append((family.triton_op.normalise(tree, 7168, *asked), str(values)))
        assert len(set(launches)) == len(launches)
        assert {1, 7, 14} <= {splits for (_, splits), _ in launches}


def test_aiter_reads_our_triton_files_at_every_m(real):
    found = python(
        """
        from importlib import import_module
        from tuner.aiter.tree import AiterTree
        from tuner.deploy.triton_files import install, uninstall
        from tuner.ops.gemm.a4w4.operation import A4W4_GEMM
        from tuner.ops.gemm.a4w4.table import A4w4Shape
        tree, found = AiterTree.installed(), []
        for op in (family.triton_op for family in A4W4_GEMM.families if hasattr(family, "triton_op")):
            ours = {**op.installed_config(tree, A4w4Shape(16, 1040, 2048)), "num_stages": 7}
            install({op.file_for(tree, 1040, 2048): op.layer_file(tree, 1040, 2048, {16: ours})}, tree)
            ask = import_module(f"aiter.ops.triton._triton_kernels.gemm.basic.{op.module}")._get_config
            sizes = (1, 8, 9, 16, 17, 32, 99999)
            stages = {m: ask(m, 1040, 1024, *[True][: op.preshuffled])[0]["num_stages"] for m in sizes}
            found.append([m for m in stages if stages[m] == 7])
        uninstall(tree)
        print(json.dumps(found))
        """,
        real[1],
    )
    assert found == [[9, 16]] * 3


def test_our_quantiser_and_shuffles_equal_aiters_bit_for_bit(real):
    equal = python(
        """
        import torch
        from tuner.quant import mxfp4
        from tuner.kernels.quantise import quantise_activations
        from tuner.quant.draw import Draw
        from aiter.ops.shuffle import shuffle_weight
        from aiter.ops.triton.quant import dynamic_mxfp4_quant
        from aiter.utility.fp4_utils import e8m0_shuffle
        x = Draw(0, False, "cpu").activations(40, 576) * 2.0 ** torch.arange(3, 43)[:, None].bfloat16()
        values, scales = dynamic_mxfp4_quant(x.float())
        ours, our_scales = quantise_activations(x)
        theirs = e8m0_shuffle(scales).view(torch.uint8)
        weights = torch.randint(256, (48, 96), dtype=torch.uint8)
        print(json.dumps([
            torch.equal(ours, values),
            our_scales.shape == theirs.shape,
            torch.equal(mxfp4.unshuffle_scales(our_scales, 40, 576), scales),
            torch.equal(mxfp4.unshuffle_scales(theirs, 40, 576), scales),
            torch.equal(mxfp4.shuffle_weights(weights), shuffle_weight(weights, (16, 16))),
        ]))
        """,
        real[1],
    )
    assert equal == [True] * 5


@pytest.mark.parametrize(("space", "expected"), [('["*x128E"]', 3), ("[4, 7]", 1 + 3)])
def test_a_space_picks_asm_kernels_by_pattern_or_id(space, expected):
    families = families_on(Machine(Device("gfx950", 256), aiter=AiterTree(standins.AITER_TREE)))
    spaces = load_spaces(families, [write("aiter_asm.toml", "[parameters]", f"kernelName = {space}")])
    candidates = families["aiter_asm"].candidates(A4w4Shape(16, 512, 1024), spaces["aiter_asm"])
    assert len(candidates) == expected
    assert candidates[0].values() == {"kernelName": ASM("32x128"), "splitK": 0}
