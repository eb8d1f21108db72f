"""aiter's libraries for the bf16 and 8-bit tables: over a small stand-in, and over each real aiter of AITER_SRC."""

import shutil
from pathlib import Path

import pytest

import standins
from support import ASM as A4W4_ASM
from support import GEMM_HEADER, GEMM_TABLE, cli, cli_json, gemm_row, python, rows, run, write
from tuner.aiter.tree import AiterTree
from tuner.core.machine import Device, Machine
from tuner.ops.family import available
from tuner.ops.gemm.a8w8.tables import BlockscaleShape
from tuner.ops.gemm.bf16.table import Bf16Shape
from tuner.ops.gemm.native.ck import BlockscaleCk
from tuner.ops.gemm.native.family import LibraryFamily
from tuner.ops.registry import OPERATIONS, aiter_files, families_on
from tuner.search.spaces import load_spaces, space_warnings
from tuner.tables.check.tables import check_table

GEMMS = [op for name, op in OPERATIONS.items() if name not in ("a4w4", "fmoe")]
RESULTS = "kernelId,splitK,us,kernelName"
HEADERS = {
    "bf16": "gfx,cu_num,M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle,libtype,solidx,splitK,us,kernelName",
    "a8w8_blockscale": f"gfx,cu_num,M,N,K,libtype,{RESULTS}",
    "a8w8_blockscale_bpreshuffle": f"gfx,cu_num,M,N,K,libtype,{RESULTS}",
    "a8w8_bpreshuffle": f"gfx,cu_num,M,N,K,q_dtype_w,libtype,{RESULTS}",
    "a8w8": f"gfx,cu_num,M,N,K,q_dtype_w,{RESULTS}",
}
PLAIN, FP8 = "False,torch.bfloat16,torch.bfloat16,False,False", "torch.float8_e4m3fn"
ASM = "_ZN5aiter_bf16gemm_{}E".format


def overlaid(directory):
    """The stand-in aiter, with the other GEMM tables."""
    tree = shutil.copytree(standins.AITER_TREE, directory / "tree")
    shutil.copytree(standins.HERE / "gemm_tree", tree, dirs_exist_ok=True)
    with (tree / "aiter/__init__.py").open("a") as file:
        file.write("import torch, types\nfrom aiter.ops.gemm_op_a8w8 import *\n")
        file.write("dtypes = types.SimpleNamespace(fp8=torch.float8_e4m3fn)\n")
    return tree


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    return overlaid(tmp_path_factory.mktemp("gemm"))


def machine(tree, gfx="gfx950", cu_num=256):
    return Machine(Device(gfx, cu_num), aiter=AiterTree(tree), has_flydsl=True)


def findings(op, tree, *lines):
    path = write(f"{op}_tuned_gemm.csv", HEADERS[op], *lines)
    return [found for found in check_table(path, tree and AiterTree(tree))[0] if tree or found.is_judged]


def test_a_run_tunes_deploys_and_verifies_three_tables(tree):
    env = standins.environment("gfx950", tree, FASTEST="splitk|32x64x128")
    shapes = ("bf16:16x64x256", "a8w8_blockscale:16x128x256", "a8w8_bpreshuffle:16x64x256")
    done = run("tune", *shapes, "--iters", 1, env=env)
    (bf16,), (blocks,), (shuffled,) = (rows(f"out/{shape.partition(':')[0]}_tuned_gemm.csv") for shape in shapes)
    assert (bf16["libtype"], bf16["kernelName"], int(bf16["splitK"]) > 1) == ("asm", ASM("32x64_splitk"), True)
    assert (blocks["libtype"], blocks["kernelId"], shuffled["kernelName"]) == ("ck", "1", "a8w8_bpreshuffle_32x64x128")
    assert {trial["status"] for trial in rows("out/trials.csv")} == {"ok"}
    assert done.stdout.count(" yes ") == 3
    assert not cli("deploy", "out", "--aiter", tree).stderr
    assert run("verify", "out", env=env).stdout.count(" ok ") == 3

    shutil.rmtree("out/modules")  # so that aiter builds them as it starts, and here from its own rows
    run("deploy", "out", env=env)
    stale = run("verify", "out", env={**env, "STANDIN_STALE": "1"}, code=1).stdout
    assert "a8w8_bpreshuffle_16x64x128 ran instead" in stale and "built without the row's kernel" in stale
    assert [len(rows(path)) for path in sorted(Path("out/deploy").glob("a8w8*.csv"))] == [1, 1]  # aiter's own


VERDICTS = """
    import os
    from standins.launches import Launches
    from tuner.ops.gemm.a4w4.table import A4w4Shape
    from tuner.ops.gemm.a8w8.tables import BpreshuffleShape
    from tuner.support.patching import variables_set
    launches, found = Launches(), {}
    shapes = {"aiter_a8w8_bpreshuffle_ck": BpreshuffleShape(16, 64, 256), "aiter_ck": A4w4Shape(16, 64, 256)}
    for name, shape in shapes.items():
        family = next(family for family in launches.families if family.name == name)
        last = family.candidates(shape, {"kernelName": ["*"], "splitK": [0]})[-1]
        row = launches.deploy(shape, family.to_cells(last))
        for variables in ({}, {"STANDIN_STALE": "1"}, {"STANDIN_PROFILER": "blind"}, {"STANDIN_PROFILER": "vague"}):
            with variables_set(variables):
                found.setdefault(shape.OP, []).append(launches.verdict(row))
    other = BpreshuffleShape(16, 128, 256)
    cells = {"libtype": "ck", "kernelId": "1", "splitK": "0", "kernelName": "a8w8_bpreshuffle_32x64x128"}
    row = launches.deploy(other, cells)
    with variables_set({"STANDIN_STALE": "1"}):
        found["heuristic"] = launches.verdict(row)
    launches.deploy(other, {**cells, "splitK": "1"})
    found["another row"] = launches.verdict(row)
    found["another library"] = launches.verdict(launches.deploy(other, {**cells, "libtype": "cutlass"}))
    print(json.dumps(found))
"""


def test_a_compiled_in_kernel_is_verified_refuted_or_in_doubt(tmp_path):
    tree = overlaid(tmp_path)
    loader = tree / "aiter/ops/gemm_op_a4w4.py"
    loader.write_text(loader.read_text().replace(", kernelName=kernelName)", ")"))  # as until v0.1.14
    found = python(VERDICTS, standins.environment("gfx950", tree))
    for op, module in (("a8w8_bpreshuffle", "a8w8_bpreshuffle"), ("a4w4", "a4w4_blockscale")):
        fresh, stale, blind, vague = found[op]
        assert fresh == "verified"
        assert stale.startswith(f"ignored: {module}_") and "builds the module" in stale
        assert blind.startswith("cannot tell") and "saw nothing" in blind
        assert vague.startswith("cannot tell") and "do not tell the kernels apart" in vague
    assert found["heuristic"].startswith("cannot tell") and "matches no kernel" in found["heuristic"]
    assert found["another row"].startswith("ignored: gemm_a8w8_bpreshuffle_ck(1)")
    assert found["another library"].startswith("ignored: gemm_a8w8_bpreshuffle_ck(0)")


@pytest.mark.parametrize(
    ("op", "row", "level", "words"),
    [
        ("bf16", f"16,64,256,{PLAIN},cutlass,0,0,5,x", "error", "raises KeyError"),
        ("bf16", f"16,64,256,{PLAIN},opus,9,0,5,x", "error", "this aiter has no library type 'opus'"),
        ("bf16", f"16,64,256,{PLAIN},asm,0,1,5,{ASM('8x8')}", "error", "no asm kernel"),
        ("bf16", f"16,64,256,{PLAIN},asm,0,1,5,", "error", "without a name"),
        ("bf16", f"16,64,256,{PLAIN},asm,0,0,5,{ASM('32x64_splitk')}", "error", "needs 2 to 16 slices"),
        ("bf16", f"16,64,256,{PLAIN},asm,0,4,5,{ASM('32x64')}", "error", "needs splitK = 1"),
        ("bf16", f"16,96,256,{PLAIN},asm,0,1,5,{ASM('32x64')}", "error", "multiple of 64"),
        ("bf16", f"16,64,256,{PLAIN},asm,0,1,5,{ASM('32x64_bshuffle')}", "error", "for shuffled weights"),
        ("bf16", f"16,256,256,True{PLAIN[5:]},asm,0,1,5,{ASM('256x256')}", "error", "takes no bias"),
        ("bf16", f"2048,2048,256,{PLAIN},asm,0,2,5,{ASM('32x64_splitk')}", "error", "above M = 1024"),
        ("bf16", f"16,64,256,{PLAIN[:-5]}True,torch,0,0,5,native", "error", "no torch kernels for this row's types"),
        ("a8w8_blockscale", "16,64,256,asm,0,0,5,x", "error", "fails an assertion"),
        ("a8w8_blockscale", "16,64,256,ck,0,0,5,a8w8_blockscale_8x8", "error", "no ck kernel"),
        ("a8w8_blockscale", "16,64,256,ck,0,16,5,a8w8_blockscale_16x64x128", "error", "log2"),
        ("a8w8_blockscale", "16,64,256,ck,0,0,5,a8w8_blockscale_32x64x128", "warning", "raises an error until"),
        ("a8w8_bpreshuffle", f"16,64,256,{FP8},asm,0,1,5,x", "error", "logs a hit"),
        ("a8w8_bpreshuffle", f"16,64,256,{FP8},ck,1,0,5,a8w8_bpreshuffle_16x64x128", "error", "names another kernel"),
        ("a8w8_bpreshuffle", f"32,64,256,{FP8},ck,0,0,5,a8w8_bpreshuffle_16x64x128", "warning", "silently runs"),
        ("a8w8_bpreshuffle", f"16,64,256,{FP8}uz,ck,0,0,5,a8w8_bpreshuffle_16x64x128", "warning", "no call looks up"),
    ],
)
def test_check_names_each_trap(tree, op, row, level, words):
    (finding,) = findings(op, tree, f"gfx950,256,{row}")
    assert (finding.level, words in finding.cause) == (level, True), finding


def test_check_without_an_aiter_knows_the_tables_own_rules():
    name = "a8w8_blockscale_bpreshuffle"
    (ignored,) = findings(name, None, f"gfx950,256,16,128,256,ck,0,2,5,{name}_16")
    assert "ignore splitK = 2" in ignored.cause
    cli("check", f"{name}_tuned_gemm.csv", "--fix")
    assert rows(f"{name}_tuned_gemm.csv")[0]["splitK"] == "0"

    lines = (f"16,64,256,{FP8},0,0,5,a8w8_rowwise_a", "16,64,256,torch.int8,1,0,5,a8w8_rowwise_b")
    shared, padded = findings(
        "a8w8", None, *(f"gfx950,256,{x}" for x in (*lines, f"48,64,256,{FP8},0,1,5,a8w8_rowwise_a"))
    )
    assert "one kernel for both types" in shared.cause and "but not its kernel" in padded.cause


def test_a_bf16_table_without_gfx_is_an_error_where_aiter_reads_that_column(tmp_path, tree):
    newer = overlaid(tmp_path)
    with (newer / "aiter/tuned_gemm.py").open("a") as file:
        file.write('KEY = ["gfx", "cu_num"]\n')
    header = HEADERS["bf16"].removeprefix("gfx,")
    path = write("bf16_tuned_gemm.csv", header, f"256,16,64,256,{PLAIN},torch,0,0,5,native")
    levels = [{finding.level for finding in check_table(path, AiterTree(root))[0]} for root in (tree, newer)]
    assert levels == [{"warning"}, {"warning", "error"}]


def test_rows_of_another_architecture_are_not_judged(tree):
    (other,) = findings("bf16", tree, f"gfx1250,256,16,64,256,{PLAIN},opus,0,0,5,x")
    assert not other.is_judged


def test_an_opus_a4w4_name_is_an_error_only_where_aiter_has_no_such_kernels(tmp_path, tree):
    path, newer = write(GEMM_TABLE, GEMM_HEADER, gemm_row(name="opus_a4w4_kid3")), overlaid(tmp_path)
    with (newer / "aiter/ops/gemm_op_a4w4.py").open("a") as file:
        file.write('OPUS_A4W4_PREFIX = "opus_a4w4_"\n')
    found = [check_table(path, AiterTree(root))[0] for root in (tree, newer)]
    assert [(finding.is_error, finding.is_judged) for (finding,) in found] == [(True, True), (False, False)]


def test_rows_that_need_one_rebuild_share_a_warning(tree):
    lines = (f"gfx950,256,{m},64,256,{FP8},ck,0,0,5,a8w8_bpreshuffle_16x64x128" for m in (16, 32, 64, 128))
    (finding,) = findings("a8w8_bpreshuffle", tree, *lines)  # the first is aiter's own
    assert finding.origin.endswith(":3") and "this and 2 more rows" in finding.cause


def test_an_unreadable_catalogue_costs_only_its_own_kernels(tmp_path):
    tree = overlaid(tmp_path)
    write(tree / "csrc/ck_gemm_a8w8_blockscale/gemm_a8w8_blockscale_instance.py", "moved = {}")
    write(tree / "csrc/ck_gemm_a4w4_blockscale/gemm_a4w4_blockscale_common.py", "moved = {}")
    families = families_on(machine(tree))
    assert "KeyError" in families["aiter_ck"].warnings()[0] and len(families["aiter_asm"].listing.kernels) > 1
    spaces, broken, asm = load_spaces(families), families["aiter_a8w8_blockscale_ck"], families["aiter_bf16_asm"]
    assert "KeyError: 'candidate_kernels_dict'" in broken.warnings()[0] and not asm.warnings()
    assert broken.candidates(BlockscaleShape(16, 64, 256), spaces[broken.name]) == []
    assert broken.default(BlockscaleShape(16, 64, 256))
    assert len(asm.candidates(Bf16Shape(16, 64, 256), spaces[asm.name])) == 4
    (finding,) = findings("a8w8_blockscale", tree, "gfx950,256,16,64,256,ck,0,0,5,a8w8_blockscale_16x64x128")
    assert not finding.is_judged


def test_asm_kernels_of_another_architecture_only_are_unavailable_without_a_warning(tree):
    family = families_on(machine(tree, "gfx942", 304))["aiter_bf16_asm"]
    assert family.unavailable() == "this aiter has no such kernels for gfx942"


def test_a_sweep_of_aiters_tuner_is_replayed_with_its_library_types():
    sweep = write(
        "bf16_tuned_gemm_profile.csv",
        f"{HEADERS['bf16']},err_ratio",
        f"gfx950,256,16,64,256,{PLAIN},torch,0,0,9.0,native,0.0",
        f"gfx950,256,16,64,256,{PLAIN},asm,3,4,5.0,{ASM('32x64_splitk')},0.0",
        f"gfx950,256,16,64,256,{PLAIN},opus,200,2,1.0,opus_gemm_a,0.5",
        f"gfx950,256,32,64,256,{PLAIN},torch,0,0,9.0,native,0.0",
        f"gfx950,256,32,64,256,{PLAIN},hipblaslt,7001,0,4.0,None,0.0",
    )
    cli_json("tune", "--replay", sweep)
    chosen = [(row["libtype"], row["solidx"], row["splitK"]) for row in rows("out/bf16_tuned_gemm.csv")]
    assert chosen == [("asm", "3", "4"), ("hipblaslt", "7001", "0")]


EVERY_LIBRARY = """
    import os
    from standins import native_gemm
    from standins.launches import Launches
    from tuner.ops.gemm.a8w8.tables import *
    from tuner.ops.gemm.bf16.table import Bf16Shape
    from tuner.ops.gemm.shape import FP32, INT8
    launches, found = Launches(), {}
    fp8 = BlockscaleShape(1, 1, 1).dtype_on(launches.machine.device.gfx)
    shapes = [
        *(Bf16Shape(4, 64, 512), Bf16Shape(32, 128, 1024, bias=True), Bf16Shape(16, 64, 512, outdtype=FP32)),
        *(Bf16Shape(16, 64, 256, shuffled=True), Bf16Shape(16, 64, 256, dtype=fp8, scaled=True)),
        *(BlockscaleShape(16, 256, 512), BlockscaleBpreshuffleShape(16, 256, 1024)),
        *(kind(16, 256, 512, dtype) for kind in (BpreshuffleShape, A8w8Shape) for dtype in (fp8, INT8)),
    ]
    for shape in (shape for shape in shapes if any(family.does(shape) for family in launches.families)):
        launches.check_default(shape)
        for family, candidate in launches.sample(shape):
            found.setdefault(family.name, set()).add(launches.round_trip(family, shape, candidate))
            if (family.name, shape) == ("aiter_bf16_opus", shapes[0]):
                opus_cells = family.to_cells(candidate)
    if "aiter_bf16_opus" in found:  # a module holds the ids that our trials had built, and no others
        os.environ["STANDIN_STALE"] = "1"
        row = launches.deploy(shapes[0], opus_cells)
        assert launches.verdict(row) == "verified"
        native_gemm.OPUS_IDS.clear()
        assert "built without the row's kernel" in launches.verdict(row)
    print(json.dumps({name: sorted(verdicts) for name, verdicts in found.items()}))
"""


@pytest.mark.parametrize("device", ["gfx950:256", "gfx942:80"])
def test_a_row_of_every_library_type_is_what_the_public_op_launches(real, device):
    tree, gfx = AiterTree(real[0]), device.partition(":")[0]
    found = python(EVERY_LIBRARY, {**real[1], "STANDIN_DEVICE": device})
    libraries = (kind(machine(tree.root, gfx)) for op in GEMMS for kind in op.families if kind.in_aiter)
    expected = {library.name for library in libraries if gfx in library.devices and not LibraryFamily.absence(library)}
    if not tree.path(f"hsa/{gfx}/i8gemm").is_dir():
        expected.remove("aiter_a8w8_bpreshuffle_asm")
    assert len(expected) >= 12
    assert found == {name: ["verified"] for name in expected}


def test_a_coordinator_with_only_a_snapshot_of_aiter_has_the_same_candidates(real, tmp_path):
    for name, content in AiterTree(real[0]).snapshot(aiter_files()).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)

    def candidates(root):
        families = families_on(machine(root, "gfx942", 304), [f for op in GEMMS for f in op.families if f.in_aiter])
        spaces, sizes = load_spaces(families), {"M": "32", "N": "512", "K": "1024"}
        usable = available(families.values())
        return [c for f in usable for c in f.candidates(f.table.shape_type.from_cells(sizes), spaces[f.name])]

    assert candidates(tmp_path) == candidates(real[0]) != []


def test_aiters_own_winners_are_in_our_spaces(real):
    for gfx, cu_num in (("gfx950", 256), ("gfx942", 304), ("gfx942", 80)):
        ours = [family(machine(real[0], gfx, cu_num)) for op in GEMMS for family in op.families]
        assert available(family for family in ours if family.in_aiter)
        warnings = space_warnings(machine(real[0], gfx, cu_num), ours)
        assert [warning for warning in warnings if "lacks" in warning] == []


def test_a_row_of_another_cu_count_does_not_put_its_kernel_into_a_build(tmp_path):
    tree = overlaid(tmp_path)
    name = BlockscaleCk(machine(tree, "gfx942", 304)).listing.kernels[-1].name
    row = f"gfx942,{{}},16,128,256,ck,1,0,5.0,{name}".format
    write(tree / "aiter/configs/a8w8_blockscale_tuned_gemm.csv", HEADERS["a8w8_blockscale"], row(80))
    assert [bool(findings("a8w8_blockscale", tree, row(cu_num))) for cu_num in (80, 304)] == [False, True]


def test_a_row_that_we_cannot_parse_is_launched_through_the_public_op(any_aiter):
    found = python(
        f"""
        from standins import natives
        from tuner.core.candidate import Candidate
        from tuner.measure.device_worker import DeviceWorker
        from tuner.ops.gemm.a4w4.table import A4w4Shape
        from tuner.core.outcomes import status
        from tuner.core.settings import Settings
        cells = {{"kernelId": 0, "splitK": 0, "kernelName": "{A4W4_ASM("64x128")}"}}
        worker = DeviceWorker([], Settings(iters=1), 0)
        outcome = worker.run(A4w4Shape(16, 256, 256), Candidate.of("aiter_row", cells), None)
        print(json.dumps([status(outcome), natives.CALLS[-1][0]]))
        """,
        any_aiter[1],
    )
    assert found == ["ok", A4W4_ASM("64x128")]
