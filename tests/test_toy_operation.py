"""A third operation, which this file alone defines: rows times a vector of gains."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from conformance import Conformance
from standins import clock
from support import GEMM_HEADER, GEMM_TABLE, cli, cli_json, gemm_row, miss, rows, write
from tuner.core.candidate import Candidate
from tuner.core.shape import Product, Shape, Work, round_up
from tuner.core.table import TableFormat
from tuner.ops.case import Accuracy, Case, relative_error
from tuner.ops.family import Family, Launcher
from tuner.ops.finding import Finding
from tuner.ops.operation import LogFormat, Lookup, Operand, Operation, RowRules
from tuner.ops.registry import OPERATIONS


@dataclass(frozen=True, order=True)
class GainShape(Shape):
    OP = "gain"
    SIZES = COLUMNS = ("rows", "width")

    rows: int
    width: int

    def work(self):
        size = self.rows * self.width
        return Work((Product(self.rows, self.width, 1),), 2 * size, self.width, 2 * size, 2 * self.width, 4 * size)

    def lookup_order(self, tree=None):
        return [self.with_batch(round_up(self.rows, 8))]

    def row_batches(self, tree=None):
        return round_up(self.rows, 8), round_up(self.rows, 8)


TABLE = TableFormat(
    GainShape,
    stem="gain_tuned",
    variable="AITER_CONFIG_GAIN",
    loader="aiter/ops/gain.py",
    columns=("gfx", "cu_num", "rows", "width", "lanes", "routine", "us"),
    kernel_columns=("routine",),
    choice_columns=("routine",),
    integer_columns=("lanes",),
    launch_columns=("lanes",),
)


class GainCase(Case):
    def reference(self, arithmetic):
        return self.operands["x"].float() * self.operands["gains"].float()

    def compare(self, out, reference):
        error = relative_error(out, reference)
        return Accuracy(error, fault=f"relative error {error:.2g}" if error > 0.01 else "")


class Chunked(Family):
    """Larger chunks are faster, and the largest is wrong."""

    name = "chunked"
    table = TABLE
    parameters = ("chunk",)

    def candidates(self, shape, space):
        return [Candidate.of(self.name, {"chunk": chunk}) for chunk in space.get("chunk", (1, 2, 4, 8))]

    def default(self, shape):
        return Candidate.of(self.name, {"chunk": 1})

    def bind(self, shape, candidate):
        chunk = candidate.values()["chunk"]
        if os.environ.get("GAIN_CLOCK"):
            clock.install()

        def run(x, gains):
            clock.spend(100 / chunk)
            return x * gains if chunk < 8 else x.clone()

        return Launcher(run, ((None,),))


def read_line(text):
    match = re.match(r"\[gain\] no row for (\d+) by (\d+)", text)
    return match and Lookup(GainShape(*map(int, match.groups())), is_hit=False)


def findings(table, tree):
    return [Finding(row.origin, "no lookup reaches it", "pad it") for row in table.rows if row.key.shape.rows % 8]


def operands(shape):
    return Operand("x", (shape.rows, shape.width), "bfloat16"), Operand("gains", (1, shape.width), "bfloat16", True)


def case(shape, draw, settings):
    x = draw.activations(shape.rows + 1, shape.width)
    return GainCase({"x": x[1:].clone(), "gains": x[:1].clone()}, (shape.rows, shape.width))


LOG = LogFormat(("[gain] ",), read_line, lambda shape: f"[gain] no row for {shape.rows} by {shape.width}")
GAIN = Operation(TABLE, "gain", (Chunked,), (GainShape(8, 64),), operands, case, LOG, rules=RowRules(findings))

if os.environ.get("GAIN_CLOCK"):  # in a worker, which imports this file for its family
    OPERATIONS["gain"] = GAIN


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(OPERATIONS, "gain", GAIN)


class TestGain(Conformance):
    @pytest.fixture
    def shape(self):
        return GAIN.examples[0]


def test_it_goes_through_every_command(monkeypatch):
    monkeypatch.setenv("GAIN_CLOCK", "1")
    log = write("server.log", "[gain] no row for 5 by 64", miss(3), "[gain] no row for 7 by 64")
    found = cli_json("shapes", log, "gain:16x64", "--out", "found")
    assert found["gain"] == [{"rows": 8, "width": 64}, {"rows": 16, "width": 64}] and len(found["gemm"]) == 1

    write(f"out/{GEMM_TABLE}", GEMM_HEADER, gemm_row())
    summary = cli_json("tune", "found/gain_untuned.csv", "--op", "gain")
    assert [(shape["shape"], shape["winner"]) for shape in summary["shapes"]] == [
        ("gain:8x64", "chunked/chunk=4"),
        ("gain:16x64", "chunked/chunk=4"),
    ]
    assert [proof["ok"] for proof in summary["verified"]] == [True, True]
    assert {trial["status"] for trial in rows("out/trials.csv") if trial["chunk"] == "8"} == {"wrong"}
    assert "2 padded" in cli("coverage", "out", log, "--op", "gain", "--gfx", "cpu").stdout
    cli("tune", "--replay", "out/trials.csv", "--out", "replayed")
    assert [row["routine"] for row in rows("replayed/gain_tuned.csv")] == ["chunked/chunk=4"] * 2

    assert cli_json("check", "out").items() >= {"rows": 3, "findings": []}.items()
    theirs = write("theirs.csv", "gfx,cu_num,rows,width,lanes,routine", "cpu,1,8,64,0,x", "cpu,1,9,64,0,x")
    assert "theirs.csv:3: error: no lookup reaches it" in cli("check", theirs, code=1).stdout
    write(theirs, "gfx,cu_num,rows,width,lanes,routine", "cpu,1,8,64,0,x", "cpu,1,32,64,0,chunked/chunk=4")
    assert "wins over theirs.csv:2" in cli("merge", "out/gain_tuned.csv", theirs, "--out", "merged.csv").stdout
    assert [row["rows"] for row in rows("merged.csv")] == ["8", "16", "32"]
    assert "where one of gain is needed" in cli("merge", theirs, f"out/{GEMM_TABLE}", "-o", "m.csv", code=2).stderr

    Path("out/env.sh").unlink()
    cli("deploy", "out")
    assert "AITER_CONFIG_GAIN=" in Path("out/env.sh").read_text() and len(rows("out/deploy/gain_tuned.csv")) == 2
    cli("report", "out")
    assert "gain:16x64" in Path("out/report.html").read_text()
    assert json.loads(Path("out/manifest.json").read_text())["shapes"][0]["key"]["tuner_op"] == "gain"
