"""What to try for each shape."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from tuner.aiter.tree import merge_over_shipped
from tuner.candidate import Candidate
from tuner.families import chosen_by, default_for
from tuner.search.race import Holders
from tuner.shapes import Shape
from tuner.shapes.reading import Request
from tuner.tables.formats import format_for
from tuner.tables.table import Table
from tuner.tuning.hints import MOST_HINTS, Hints, read_earlier
from tuner.tuning.job import Job
from tuner.tuning.lineup import Lineup
from tuner.tuning.output import Output

_BASE_TRIALS, _TRIALS_PER_FAMILY = 48, 16
_ENUMERABLE = 200  # candidates of a family that needs no compiling


@dataclass(frozen=True)
class Plan:
    request: Request
    candidates: list[Candidate]
    budget: int
    holders: Holders
    first: list[Candidate]
    hints: list[Candidate]

    @property
    def shape(self) -> Shape:
        return self.request.shape

    @property
    def trials(self) -> int:
        return max(min(self.budget, len({*self.candidates, *self.first})), len(self.first))


def make_plans(job: Job, requests: Sequence[Request], lineup: Lineup, output: Output) -> list[Plan]:
    formats = dict.fromkeys(format_for(request.shape) for request in requests)
    serving = {fmt: merge_over_shipped([output.tuned.table(fmt)], lineup.machine.aiter).table for fmt in formats}
    # A run that resumes has its own trials already, and must not take them for advice.
    keys = {lineup.key(request.shape) for request in requests}
    is_resumed = (output.directory / "state" / "journal.log").exists()
    own = [trial for trial in output.trials if not (is_resumed and trial.key in keys)]
    hints = Hints(lineup.searched, serving.values(), [*read_earlier(job.warm_starts, job.settings.err_ratio), *own])
    return [
        _plan(job, request, lineup, _holders(request.shape, lineup, output, serving[format_for(request.shape)]), hints)
        for request in requests
    ]


def _holders(shape: Shape, lineup: Lineup, output: Output, serving: Table) -> Holders:
    key = lineup.key(shape)
    row = serving.lookup(key.gfx, key.cu_num, shape, lineup.machine.pad_tokens)
    route = output.tuned.routes.get(key)
    incumbent = chosen_by(lineup.usable, row) if row else None
    detour = route.detour if route else None
    return Holders(
        default_for(lineup.usable, shape),
        incumbent if incumbent and lineup.fits_table(incumbent) else None,
        detour if detour and lineup.families.get(detour.family) in lineup.usable else None,
        tuple(filter(None, (family.configured(shape) for family in lineup.searched if family.op == shape.OP))),
    )


def _plan(job: Job, request: Request, lineup: Lineup, holders: Holders, hints: Hints) -> Plan:
    by_family = lineup.candidates(request.shape)
    candidates = [candidate for members in by_family.values() for candidate in members]
    if job.replay:  # only what was recorded can take part
        recorded = set(candidates)
        row, dispatch = (c if c in recorded else None for c in (holders.row, holders.dispatch))
        holders = Holders(holders.default, row, dispatch)
    first = holders.all()
    if job.exhaustive or (job.time_budget_s and not job.trials):
        budget = sys.maxsize
    elif job.trials:
        budget = job.trials
    else:
        small = [
            members for family, members in by_family.items() if not family.compiles and len(members) <= _ENUMERABLE
        ]
        first += [candidate for members in small for candidate in members]
        budget = _BASE_TRIALS + _TRIALS_PER_FAMILY * (len(by_family) - len(small)) + sum(map(len, small))
    if job.exhaustive or (not job.time_budget_s and len({*first, *candidates}) <= budget):
        first += candidates
    advice = hints.for_shape(request.shape, set(candidates), min(MOST_HINTS, max(budget // 4, 1)))
    return Plan(request, candidates, budget, holders, list(dict.fromkeys(first)), advice)
