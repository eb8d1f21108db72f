"""From a shape's verdict to its rows."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace

from tuner.core.candidate import Candidate
from tuner.core.outcomes import Failed, Fault, Measured, Outcome
from tuner.core.statistics import speedup
from tuner.core.table import Key, Row, Trial
from tuner.deploy.server import DEFAULT
from tuner.measure.proof import Proof
from tuner.ops import as_written
from tuner.ops.family import TableFamily, chosen_by
from tuner.ops.registry import op_of, operations
from tuner.search.race import RaceResult
from tuner.tables.directory import Tuned, as_new_row
from tuner.tables.dispatch import Route
from tuner.tables.manifest import Entry, Gain, Manifest, Status
from tuner.tuning.context import Run
from tuner.tuning.plan import Plan
from tuner.tuning.scope import Scope


@dataclass(frozen=True)
class Result:
    key: Key
    entry: Entry | None  # None where nothing passed
    row: Row | None  # what our table holds for the key from now on
    route: Route | None
    notes: list[str]
    proofs: Sequence[Proof] = ()

    @property
    def ships(self) -> bool:
        return bool(self.entry and self.entry.status.ships)

    def refutes(self, tuned: Tuned) -> bool:
        """Tells whether its proof failed for the very kernels that the directory holds for the shape."""
        return any(proof.objection for proof in self.proofs) and tuned.routes.get(self.key) == self.route


Results = dict[Key, Result]


def judge(
    plan: Plan, outcomes: Mapping[Candidate, Outcome], verdict: RaceResult, scope: Scope, tuned: Tuned, complete: bool
) -> Result:
    is_live, op = not scope.is_replay, op_of(plan.shape)
    key, incumbents = scope.key(plan.shape), verdict.incumbents
    existing = tuned.table(op).by_key.get(key)
    notes = []
    for role, incumbent in (("the default kernel", incumbents.default), ("the row that served it", incumbents.row)):
        if incumbent and isinstance(failure := verdict.results.get(incumbent), Failed):
            notes.append(f"{role} is not sound here: {failure}")
    best, served = verdict.time_of(verdict.winner), verdict.time_of(verdict.served)
    if not best or not verdict.winner:
        return Result(key, None, existing, tuned.routes.get(key), [_why_nothing({**outcomes, **verdict.results})])

    row, needs, rocm_build = None, {}, ""
    if stays := bool(verdict.served and verdict.served.family == as_written.FAMILY):
        row = existing if existing and as_written.is_row(str(verdict.served), existing) else None
        notes.append("nothing beats the row that serves it now")
    elif verdict.served and served and scope.fits_table(verdict.served):
        family = scope.families.get(verdict.served.family)
        cells = family.to_cells(verdict.served) if family else as_written.row_of(verdict.served, key).cells
        figures = op.measured_cells(plan.shape, served.kernel_us or served.us, served.err_ratio)
        row = Row(key, {**key.cells(), **cells, **figures})
        if existing and chosen_by(scope.usable, existing) == verdict.served:
            is_respelt = tuned.is_ours(existing, scope.usable) and as_new_row(existing) != as_new_row(row)
            row = row if is_respelt else existing
        if isinstance(family, TableFamily) and family.is_tied_to_rocm(row):
            rocm_build = scope.machine.rocm_build
        if isinstance(family, TableFamily) and (needs := family.needed_variables(plan.shape)):
            settings = " ".join(f"{name}={value}" for name, value in needs.items())
            notes.append(f"aiter looks this row up only where the server sets {settings}, which this shell does not")
    elif served and op.table.reader:
        notes.append(f"nothing that a row can name clearly beats {op.table.reader}'s default, so there is no row")
    elif op.table.reader:
        notes.append("no kernel that aiter can launch is right here, so there is no row; serve it with tuner.runtime")

    masks = [] if row or stays else plan.exposed
    notes += [
        f"the server's own row for {mask.shape} is left out of deploy/, so that it cannot serve" for mask in masks
    ]

    default = verdict.time_of(incumbents.default)
    blocks_neighbour = bool(row and served and default and incumbents.needs_row and default.us < served.us)
    if blocks_neighbour:
        notes.append("the default is no slower, but without this row a neighbour's would serve the shape")
    stock = {candidate.family: candidate for candidate in incumbents.configured}
    triton_gains = {c.family: _gain("aiter's own file", stock[c.family], c, verdict) for c in verdict.configured}
    entry = Entry(
        conditions=scope.conditions(plan.shape),
        status=Status.DONE if complete else Status.UNFINISHED,
        via_triton=plan.request.via_triton or not op.table.reader,
        trials=len(outcomes),
        winner=str(verdict.winner),
        us=round(best.us, 4),
        rel_err=float(f"{best.rel_err:.3g}"),
        timer=best.timer,
        default=str(incumbents.default) if incumbents.default else None,
        default_us=round(default.us, 4) if default else None,
        speedup=_interval(best, default) if default else None,
        triton={c.family: str(c) for c in verdict.configured if not _is_untimed(verdict, stock[c.family])},
        masks=[mask.stored_cells() for mask in masks],
        blocks_neighbour=blocks_neighbour,
        gain=_gain(plan.baseline_source, incumbents.baseline, verdict.served, verdict),
        triton_gains={family: gain for family, gain in triton_gains.items() if gain},
        call=plan.shape.call_cells(),
        raced=plan.rivals if is_live else None,
        needs=needs,
        rocm_build=rocm_build,
    )
    route = Route(entry.winner, str(entry.us), str(verdict.served or ""), str(round(served.us, 4)) if served else "")
    before = tuned.routes.get(key)
    is_same = before and (before.kernel, before.table_kernel) == (route.kernel, route.table_kernel)
    result = Result(key, entry, row, before if is_same else route, notes)
    cause = _why_it_stays(plan, verdict) if is_live else ""
    return held_back(result, Status.UNPROVEN, cause) if cause else result


def _why_it_stays(plan: Plan, verdict: RaceResult) -> str:
    """Says why nothing is known to beat what serves the shape now. Only a row that is shown to be bad goes untimed."""
    incumbents, is_a_row = verdict.incumbents, plan.baseline_source != DEFAULT
    if is_a_row and incumbents.baseline is None:
        return f"{plan.baseline_source} names a kernel that cannot be timed here, so it stays"
    for what, candidate in ((plan.baseline_source, incumbents.baseline), ("the row that serves it", incumbents.row)):
        failure = verdict.results.get(candidate) if candidate else None
        is_refused = isinstance(failure, Failed) and failure.fault is Fault.UNSUPPORTED
        if _is_untimed(verdict, candidate) or (is_refused and is_a_row and candidate == incumbents.baseline):
            return f"{what} could not be timed, so it stays: {failure}"
    return ""


def _is_untimed(verdict: RaceResult, candidate: Candidate | None) -> bool:
    """Tells whether it failed in a way that says nothing against it."""
    failure = verdict.results.get(candidate) if candidate else None
    return isinstance(failure, Failed) and failure.fault.may_pass


def _gain(source: str, before: Candidate | None, after: Candidate | None, verdict: RaceResult) -> Gain | None:
    """Returns none unless both are sound here."""
    old, new = verdict.time_of(before), verdict.time_of(after)
    if not (old and new):
        return None
    return Gain(source, str(before), float(f"{old.us:.6g}"), str(after), float(f"{new.us:.6g}"), _interval(new, old))


def _interval(new: Measured, old: Measured) -> list[float]:
    return [1.0, 1.0, 1.0] if new is old else [round(value, 3) for value in astuple(speedup(new, old))]


def held_back(result: Result, status: Status, cause: str) -> Result:
    """Returns the result as one that does not ship."""
    return replace(result, entry=_held_back(result.entry, status, cause)) if result.entry else result


def _held_back(entry: Entry, status: Status, cause: str) -> Entry:
    return replace(entry, status=status, cause=cause, gain=None, masks=[], blocks_neighbour=False, triton_gains={})


def _why_nothing(outcomes: Mapping[Candidate, Outcome]) -> str:
    failures = [outcome for outcome in outcomes.values() if isinstance(outcome, Failed)]
    if not failures:
        return "no candidate fits this shape"
    faults = Counter(failure.fault for failure in failures)
    example = next(failure for failure in failures if failure.fault is faults.most_common(1)[0][0])
    if set(faults) == {Fault.WRONG}:
        return f"all {len(failures)} candidates are wrong, so the reference or the set-up is suspect: {example.detail}"
    counts = ", ".join(f"{count} {fault.value}" for fault, count in faults.most_common())
    return f"no candidate passed ({counts}), for example: {example}"


def trials_of(
    plan: Plan, outcomes: Mapping[Candidate, Outcome], verdict: RaceResult | None, scope: Scope
) -> list[Trial]:
    """Returns a shape's rows for trials.csv.

    A candidate that passed its trial and then failed an audit counts as failed.
    """
    key, trials = scope.key(plan.shape), []
    failures = {c: o for c, o in verdict.results.items() if isinstance(o, Failed)} if verdict else {}
    for candidate, outcome in {**outcomes, **failures}.items():
        family, kernel_id = scope.families.get(candidate.family), ""
        if family and family.in_aiter and candidate.params and isinstance(outcome, Measured):
            kernel_id = family.to_cells(candidate).get(family.table.id_column, "")
        trials.append(Trial(key, candidate, outcome, bool(verdict and candidate == verdict.winner), kernel_id))
    return trials


def applied(run: Run, results: Iterable[Result]) -> Tuned:
    """Returns the directory as these results leave it. This is the one place where a result becomes a row.

    A result that does not ship writes none. An earlier row stays, unless it is ours and the result speaks against it.
    """
    tuned, families = run.output.tuned, run.scope.usable
    entries, routes = dict(tuned.manifest.entries), dict(tuned.routes)
    rows: dict[Key, Row | None] = {}
    for result in results:
        key, entry, earlier = result.key, result.entry, entries.get(result.key)
        if not entry or (
            entry.status is Status.UNPROVEN and earlier and earlier.status.ships and not result.refutes(tuned)
        ):
            continue
        entries[key], row = entry, tuned.table(op_of(key.shape)).by_key.get(key)
        if entry.status.ships and result.route:
            rows[key], routes[key] = result.row, result.route
            continue
        routes.pop(key, None)
        if row and (tuned.is_ours(row, families) or tuned.is_half_written(row)):
            rows[key] = None
    tables = dict(tuned.tables)
    for op in operations():
        if any(op_of(key.shape) is op for key in entries.keys() - tuned.manifest.entries.keys() | rows.keys()):
            ours = {key: row for key, row in rows.items() if op_of(key.shape) is op}
            tables[op] = tuned.table(op).updated(filter(None, ours.values()), (key for key in ours if not ours[key]))
    half_written = frozenset(new_row for new_row in tuned.half_written if new_row[0] not in rows)
    return Tuned(tables, routes, Manifest(run.record, entries), half_written, tuned.modules)


def stored_result(tuned: Tuned, key: Key) -> Result:
    """Returns the result of an earlier run."""
    return Result(
        key, tuned.manifest.entries[key], tuned.table(op_of(key.shape)).by_key.get(key), tuned.routes[key], []
    )
