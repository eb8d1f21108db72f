"""Run in a stand-in's process: deploys one row at a time, and says what `verify` would learn of it."""

import os
from pathlib import Path

from tuner.core.settings import Settings
from tuner.core.table import Key, Row, Table, read_table
from tuner.kernels.device import describe_machine
from tuner.measure.bench import Bench
from tuner.ops.family import Unsupported, available, chosen_by, default_for
from tuner.ops.registry import families_on, forget_tables, op_of
from tuner.search.spaces import load_spaces
from tuner.tables.writing import write_table


class Launches:
    def __init__(self):
        self.machine = describe_machine()
        self.families = available(family for family in families_on(self.machine).values() if family.in_aiter)
        self.spaces = load_spaces({family.name: family for family in self.families})
        self.bench = Bench(self.machine, Settings())
        self._tables = 0

    def sample(self, shape):
        """For each family, its first candidate, and the last of those with the most slices."""
        for family in (family for family in self.families if family.does(shape)):
            candidates = family.candidates(shape, self.spaces[family.name])
            by_split = sorted(candidates, key=lambda candidate: candidate.integers().get("splitK", 0))
            for candidate in dict.fromkeys([*candidates[:1], *by_split[-1:]]):
                yield family, candidate

    def check_default(self, shape):
        default = default_for(self.families, shape)
        family = next(family for family in self.families if family.name == default.family)
        self.bench.check(shape, family.bind(shape, default))
        return str(default)

    def deploy(self, shape, cells):
        """The row, as it is read back from the table that aiter now uses."""
        fmt, key = op_of(shape).table, Key(self.machine.device.gfx, self.machine.device.cu_num, shape)
        self._tables += 1
        path = Path(f"{self._tables}_{fmt.file_name}").absolute()
        write_table(path, Table(fmt, (Row(key, {**key.cells(), **cells, "us": "1.0"}),)))
        os.environ[fmt.variable] = str(path)
        forget_tables()
        return read_table(path, fmt).rows[0]

    def verdict(self, row):
        shape = row.key.shape
        try:
            launched = op_of(shape).aiter.launched(row, self.bench.case(shape).args, os.environ, self.families)
        except Unsupported as error:
            return f"fails: {error}"
        if not launched.obeys_row:
            return f"ignored: {launched.kernel}; {launched.remedy}"
        self.bench.check(shape, launched.launcher)
        return f"cannot tell: {launched.doubt}" if launched.doubt else "verified"

    def round_trip(self, family, shape, candidate):
        """The verdict on a candidate's row, and whether the public op ran just what its trial ran."""
        from standins.natives import CALLS

        CALLS.clear()
        self.bench.check(shape, family.bind(shape, candidate))
        tried, row = set(CALLS), self.deploy(shape, family.to_cells(candidate))
        CALLS.clear()
        op_of(shape).aiter.public(shape)(*self.bench.case(shape).args)
        is_same = set(CALLS) == tried and chosen_by(self.families, row) == candidate
        return self.verdict(row) if is_same else f"{candidate} ran {tried}, and its row {CALLS}"
