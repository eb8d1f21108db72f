"""What has to hold for every operation. A subclass gives the fixture `shape`, one of an operation's examples."""

import pickle
from dataclasses import replace
from pathlib import Path

import pandas
import pytest
import torch

from support import write
from tuner.core.candidate import Candidate
from tuner.core.machine import Machine, cpu_device
from tuner.core.settings import Settings
from tuner.core.shape import fewest_rows, served_extremes
from tuner.core.table import Key, Row, Table
from tuner.ops.family import available, chosen_by, default_for
from tuner.ops.identity import open_table
from tuner.ops.registry import families_on, op_of, operations, stored_key
from tuner.quant.draw import Draw
from tuner.support.csv_files import render_csv
from tuner.tables.check.tables import check_table
from tuner.tables.writing import write_table
from tuner.workload.sources import read_sources

BATCHES = (1, 3, 16, 17, 255, 300, 5000, 40000)


def shapes_in(source):
    reading = read_sources([str(source)])
    assert not reading.refusals
    return [request.shape for request in reading.requests]


def zeroed(tensor, *index):
    tensor = tensor.clone()
    tensor[index] = 0
    return tensor


FAULTS = {
    "scaled": lambda out: out * 0.9,
    "a row missing": lambda out: zeroed(out, -1),
    "a tail missing": lambda out: zeroed(out, slice(None), slice(-16, None)),
    "rows swapped": lambda out: out.flip(0),
    "one NaN": lambda out: out.flatten().index_fill(0, torch.tensor([1]), torch.nan).view(out.shape),
    "another type": lambda out: out.double(),
    "another size": lambda out: out[:-1],
}


class Conformance:
    @pytest.fixture
    def op(self, shape):
        return op_of(shape)

    @pytest.fixture
    def families(self):
        return available(families_on(Machine(cpu_device())).values())

    def test_its_names_are_its_own(self, op):
        others = [other for other in operations() if other is not op]
        assert not any(
            op.table.stem in other.table.stem or op.table.variable == other.table.variable for other in others
        )
        assert {family.table for family in op.families} == {op.table}
        assert {family.name for family in op.families}.isdisjoint(f.name for other in others for f in other.families)

    def test_a_shape_survives_its_cells_its_printed_form_and_a_worker(self, shape):
        assert not shape.fault()
        assert type(shape).from_cells(shape.cells()) == pickle.loads(pickle.dumps(shape)) == shape
        assert stored_key(Key("gfx950", 256, shape).stored_cells()) == Key("gfx950", 256, shape)
        assert shapes_in(shape) == [shape]

    def test_a_shape_survives_a_log_and_an_untuned_list(self, op, shape):
        assert shapes_in(write("server.log", f"(Worker pid=7) [aiter] {op.log.miss_line(shape)}")) == [shape]
        assert shapes_in(write(op.table.untuned_name, render_csv(shape.COLUMNS, [shape.cells()]))) == [shape]

    @pytest.mark.parametrize("batch", BATCHES)
    def test_lookups_stay_in_the_layer_and_reach_the_row_that_we_would_tune(self, shape, batch):
        call = shape.with_batch(batch)
        order = call.lookup_order()
        assert len(set(order)) == len(order) > 0
        assert {key.with_batch(batch) for key in order} == {call}
        (row,) = fewest_rows([call])
        assert row in order and row.lookup_order()[0] == row
        assert all(row in row.with_batch(served).lookup_order() for served in served_extremes(row))

    def test_its_work_grows_with_the_batch(self, shape):
        small, large = shape.work(), shape.with_batch(8 * shape.batch).work()
        assert large.flops == 8 * small.flops > 0 and large.weights == small.weights > 0
        assert small.flops == pytest.approx(sum(2 * p.m * p.n * p.k * p.groups for p in small.products))

    @pytest.mark.parametrize("wide", [False, True])
    def test_its_case_is_seeded_and_has_the_operands_that_it_declares(self, op, shape, wide):
        first, again, other = (op.case(shape, Draw(seed, wide, "cpu"), Settings()).operands for seed in (0, 0, 1))
        found = [(name, tuple(tensor.shape), str(tensor.dtype)) for name, tensor in first.items()]
        assert found == [(operand.name, operand.size, f"torch.{operand.dtype}") for operand in op.operands(shape)]

        def same(a, b):
            return all(torch.equal(a[name].view(torch.uint8), b[name].view(torch.uint8)) for name in a)

        assert same(first, again) and not same(first, other)

    def test_its_reference_passes_a_sound_kernel_and_rejects_faulty_ones(self, op, shape, families):
        default = default_for(families, shape)
        launcher = next(family for family in families if family.name == default.family).bind(shape, default)
        case, other = (op.case(shape, Draw(seed, False, "cpu"), Settings()) for seed in (0, 1))
        out = launcher(*case.args)
        assert not case.judge(out, launcher.arithmetics).fault

        outputs = {name: spoil(out) for name, spoil in FAULTS.items()}
        activations, *rest = op.operands(shape)
        for name in (activations.name, next(operand.name for operand in rest if operand.is_weight)):
            outputs[f"stale {name}"] = launcher(*(case.operands | {name: other.operands[name]}).values())
        assert [name for name, wrong in outputs.items() if not case.judge(wrong, launcher.arithmetics).fault] == []

    @pytest.mark.parametrize("name", ["its own", "neutral"])
    def test_a_table_is_written_read_back_and_recognised(self, op, shape, families, name):
        candidate = default_for(families, shape)
        family = next(family for family in families if family.name == candidate.family)
        keys = [Key("cpu", 1, row) for row in fewest_rows([shape, shape.with_batch(1000)])]
        cells = {**family.to_cells(candidate), **op.measured_cells(shape, 2.5, 0.0)}
        path = Path(op.table.file_name if name == "its own" else "table.csv")
        write_table(path, Table(op.table, tuple(Row(key, {**key.cells(), **cells}) for key in keys)))

        table = open_table(path)
        assert (table.format, [row.key for row in table.rows]) == (op.table, keys)
        assert chosen_by(families, table.lookup("cpu", 1, shape)) == candidate
        frame = pandas.read_csv(path)
        assert list(frame["us"]) == [2.5, 2.5] and list(frame)[: len(op.table.columns)] == list(op.table.columns)
        assert check_table(path, None)[:2] == ([], 2)
        assert chosen_by(families, replace(table.rows[0], cells=op.table.named_cells(Candidate.parse("x/y=1")))) is None
