"""What a run knows before its first trial: earlier trials, and the rows of tables. It steers, and never counts."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.core.candidate import Candidate
from tuner.core.machine import Device
from tuner.core.outcomes import Measured
from tuner.core.table import Key, Table, Trial
from tuner.ops.family import Family, chosen_by
from tuner.search.groups import CandidateGroup, Observation, group_name
from tuner.search.surrogate.prior import Prior
from tuner.tables import trials
from tuner.tables.trials import read_recording

_WINNERS = 3  # of an earlier group, that join the rows in the prior


@dataclass(frozen=True, eq=False)
class History:
    families: Collection[Family] = ()  # that are searched
    tables: Sequence[Table] = ()
    earlier: Sequence[Trial] = ()  # from --warm-start
    own: Sequence[Trial] = ()  # of the output directory

    def lessons(self, device: Device, resumed: Collection[Key] = ()) -> tuple[list[CandidateGroup], dict[str, Prior]]:
        """Returns the earlier groups, and a prior for each operation.

        The `resumed` have their trials in their studies.
        """
        groups = self._groups([*self.earlier, *(trial for trial in self.own if trial.key not in resumed)])
        formats = [table.format for table in self.tables]
        winners = [winner for table in self.tables for winner in winners_in(table, self.families)]
        winners += [winner for family in self.families if family.table in formats for winner in family.history()]
        for key, group in groups:
            winners += [(key, seen.candidate) for seen in group.ranking()[:_WINNERS] if seen.us]
        by_op: dict[str, list[tuple[Key, Candidate]]] = {}
        for key, candidate in winners:
            by_op.setdefault(key.shape.OP, []).append((key, candidate))
        priors = {op: Prior(found, device.gfx, device.cu_num) for op, found in by_op.items()}
        return [group for _, group in groups], priors

    def _groups(self, found: Iterable[Trial]) -> list[tuple[Key, CandidateGroup]]:
        """Times are compared only within one shape and device."""
        names = {family.name: group_name(family) for family in self.families}
        groups: dict[tuple[Key, str], dict[Candidate, Observation]] = {}
        for trial in found:
            if name := names.get(trial.candidate.family):
                us = trial.outcome.us if isinstance(trial.outcome, Measured) else None
                groups.setdefault((trial.key, name), {})[trial.candidate] = Observation(trial.candidate, us)
        return [(key, CandidateGroup(key.shape, observations=seen.values())) for (key, _), seen in groups.items()]


def winners_in(table: Table, families: Collection[Family]) -> list[tuple[Key, Candidate]]:
    """Returns what its rows choose, where that is of one of these families."""
    rows = (row for row in table.rows if not row.key.fallback and not row.key.shape.unsupported())
    return [(row.key, candidate) for row in rows if (candidate := chosen_by(families, row))]


def read_earlier(paths: Iterable[Path], err_ratio: float) -> list[Trial]:
    """Reads recordings, or directories that hold one."""
    files = (path / trials.FILE_NAME if path.is_dir() else path for path in paths)
    return [trial for path in files for trial in read_recording(path, err_ratio)]
