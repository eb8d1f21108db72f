"""The rows that SGLang brings, and the rows and files on which vLLM moves a whole layer."""

import importlib.util
import json
import shutil
from pathlib import Path

import pandas
import pytest

import standins
from standins.scripted import times
from support import ASM, GEMM_HEADER, GEMM_TABLE, cli, cli_json, gemm_row, rows, source, tree_with, write
from tuner.aiter.tree import TRITON_CONFIGS, AiterTree
from tuner.core.candidate import Candidate
from tuner.core.machine import Device, Machine
from tuner.core.merge import shipped_table
from tuner.core.table import Key, Row, Table
from tuner.deploy import guard, sglang, vllm
from tuner.deploy.overlay import make_overlay
from tuner.deploy.server import Server
from tuner.deploy.triton_files import layer_files
from tuner.ops.gemm.a8w8.families import TritonBlockscale
from tuner.ops.gemm.a8w8.tables import BlockscaleShape
from tuner.ops.registry import OPERATIONS, op_of
from tuner.tables.directory import Tuned
from tuner.tables.manifest import Entry, Gain, Manifest
from tuner.workload.sources import typed_shape

VARIABLE = "AITER_CONFIG_GEMM_A4W4"


def row(m, tile, *more):
    return ",".join([gemm_row(m, 512, 1024, ASM(tile)), *more])


def tiles(path=f"out/deploy/{GEMM_TABLE}"):
    return {int(r["M"]): r["kernelName"].rpartition("_")[2].rstrip("E") for r in rows(path) if r["N"] == "512"}


@pytest.fixture
def with_sglang(monkeypatch):
    def install(*lines):
        write("site/sglang/__init__.py")
        write("site/sglang/srt/utils/aiter_tuned_configs/a4w4/m.csv", f"{GEMM_HEADER},base_kernelName,rocm", *lines)
        monkeypatch.syspath_prepend("site")
        return Path("site").resolve()

    return install


def test_sglangs_rows_stay_with_their_conditions_and_are_the_baseline(use, with_sglang):
    tree = tree_with(row(32, "64x128"), row(64, "64x128"), row(128, "64x128"))
    site = with_sglang(
        row(16, "256x256", "", ""),
        row(32, "256x256", ASM("64x128"), ""),
        row(64, "256x256", ASM("32x128"), ""),  # aiter has moved on
        row(128, "256x256", "", ""),  # aiter has a row by now
        row(256, "256x256", "", ""),
        row(512, "256x256", "", "1.0"),
    )
    use(times(t32x128=5.0, t256x256=10.0), tree=tree)
    gain = cli_json("tune", "16x512x1024")["shapes"][0]["gain"]
    assert (gain["source"], gain["speedup"][0]) == ("SGLang's own row", 2)
    status, found, _ = source("out/env.sh", tree, site)
    assert status == 0
    assert tiles(found[VARIABLE]) == {16: "32x128", 32: "256x256", 64: "64x128", 128: "64x128", 256: "256x256"}


def test_env_sh_changes_nothing_once_sglang_has_other_rows(use, with_sglang):
    use(times(t32x128=5.0))
    cli("tune", "16x512x1024")
    site = with_sglang(row(256, "256x256", "", ""))
    assert source("out/env.sh", standins.AITER_TREE, site)[:2] == (1, {})
    cli("deploy", "out", "--aiter", standins.AITER_TREE)
    assert source("out/env.sh", standins.AITER_TREE, site)[0] == 0 and tiles() == {16: "32x128", 256: "256x256"}


@pytest.mark.skipif(not guard.package_root("sglang"), reason="SGLang is not installed")
def test_we_resolve_the_tables_that_sglang_does(real):
    root = guard.package_root("sglang")
    spec = importlib.util.spec_from_file_location("theirs", root / "sglang/srt/utils/aiter_tuned_tables.py")
    theirs = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(theirs)
    for table in theirs.TABLES:
        stock = shipped_table(OPERATIONS[table.name].table, AiterTree(real[0])).fastest()
        own = pandas.concat([pandas.read_csv(path, dtype={"rocm": str}) for path in table.csv_paths()])
        own = own[own["rocm"].isna()] if "rocm" in own else own
        frame = pandas.read_csv(write("stock.csv", stock.render()))
        expected, counts = theirs.apply_intree_rows(frame, own, table.key_cols, table.kernel_cols)
        found = pandas.read_csv(write("ours.csv", sglang.with_its_rows(stock, root, "Other", "", True).render()))
        columns = [*table.key_cols, *table.kernel_cols]
        assert counts["added"] + counts["applied"] + counts["superseded"] + counts["missing"]
        assert sorted(map(str, theirs.row_keys(found, columns))) == sorted(map(str, theirs.row_keys(expected, columns)))


def table_of(op, *sizes):
    keys = (Key("gfx950", 256, typed_shape(f"{op}:{m}x512x1024")) for m in sizes)
    return Table(OPERATIONS[op].table, tuple(Row(key, key.cells()) for key in keys))


@pytest.mark.parametrize("op", ["a8w8", "a8w8_bpreshuffle"])
def test_only_the_first_row_of_a_per_channel_layer_moves_it(op):
    key = table_of(op, 16).rows[0].key
    assert f"would move this layer to aiter's {op}" in vllm.moved(key, table_of(op), table_of(op, 16), None)
    assert "away from" in vllm.moved(key, table_of(op, 16), table_of(op), None)
    assert not vllm.moved(key, table_of(op, 1024), table_of(op, 16, 1024), None)


def test_the_row_that_would_move_an_mxfp4_layer_is_withdrawn_for_vllm_alone(use, monkeypatch):
    monkeypatch.setattr("tuner.tuning.scope.too_large", lambda *_: None)
    tree = tree_with(row(1024, "64x128"))
    name = f"{TRITON_CONFIGS}/gemm/gfx950-GEMM-AFP4WFP4_PRESHUFFLED"
    shutil.copy(tree / f"{name}.json", tree / f"{name}-N=512-K=1024.json")
    use(times(t32x128=5.0), tree=tree)
    cli("tune", "16x512x1024", "--engine", "vllm")
    assert "vLLM would move this layer to aiter's a4w4" in cli("tune", "8192x512x1024", "--engine", "vllm").stdout
    assert tiles().keys() == {16, 1024}
    cli("tune", "8192x512x1024", "--engine", "atom", "-o", "atom")
    assert 8192 in tiles(f"atom/deploy/{GEMM_TABLE}")


def test_vllms_probe_for_rows_is_not_tuned():
    said = "[aiter] shape is M:{}, N:{}, K:1024, q_dtype_w:torch.float8_e4m3fn, not found tuned config in {}, will use default config!"  # noqa: E501
    calls = [*((m, 512) for m in vllm.PROBED_BATCHES), (16, 256)]
    log = write("s.log", *(said.format(m, n, "/tmp/aiter_configs/a8w8_bpreshuffle_tuned_gemm.csv") for m, n in calls))
    found = cli("shapes", log, "--json")
    assert "vLLM only asked whether 1 layers have rows" in found.stderr
    assert [shape["N"] for shape in json.loads(found.stdout)["a8w8_bpreshuffle"]] == [256]


@pytest.mark.parametrize(
    ("engine", "has_file", "gains", "is_written"),
    [
        ("vllm", False, True, False),
        ("vllm", True, True, True),
        ("atom", False, True, True),
        ("atom", True, False, False),
    ],
)
def test_a_triton_file_is_written_only_where_it_gains_and_moves_no_layer(engine, has_file, gains, is_written):
    op, shape = TritonBlockscale.triton_op, BlockscaleShape(32, 512, 1024)
    write("aiter/__init__.py", 'ONLY = os.getenv("AITER_TRITON_ONLY")')
    write(f"aiter/ops/triton/gemm/basic/{op.module}.py", f"def {op.function}(): ...")
    write(f"aiter/ops/triton/_triton_kernels/gemm/basic/{op.module}.py", "def kernel(NUM_KSPLIT: int): ...")
    config = {
        "BLOCK_SIZE_M": 32,
        "BLOCK_SIZE_N": 64,
        "BLOCK_SIZE_K": 128,
        "GROUP_SIZE_M": 1,
        "num_warps": 4,
        "num_stages": 2,
    }
    for ending in ("", "-N=512-K=1024")[: 1 + has_file]:
        write(f"{TRITON_CONFIGS}/gemm/gfx950-{op.config_name}{ending}.json", json.dumps({"any": config}))
    tree = AiterTree(Path.cwd())
    stock = TritonBlockscale(Machine(Device("gfx950", 256), aiter=tree)).configured(shape)
    best = Candidate.of(stock.family, stock.values() | {"num_warps": 8}) if gains else stock
    gain = Gain("aiter's own file", str(stock), 9.0, str(best), 5.0 if gains else 9.0, [1.0] * 3)
    entry = Entry({}, 1, "", 1.0, 0.0, "", triton={best.family: str(best)}, triton_gains={best.family: gain})
    entries = {Key("gfx950", 256, shape): entry}
    tuned = Tuned({op_of(shape): Table(op_of(shape).table)}, {}, Manifest(entries=entries))
    server = Server(tree, engines={engine: None})
    files, withheld, _ = layer_files(tuned, server, make_overlay(tuned, server))
    assert (bool(files), bool(withheld)) == (is_written, gains and not is_written)
