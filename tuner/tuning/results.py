"""From a shape's verdict to its rows."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, replace

from tuner.candidate import Candidate
from tuner.measure.speedup import speedup
from tuner.ops.family import chosen_by
from tuner.ops.registry import op_of, operations
from tuner.outcomes import Failed, Fault, Measured, Outcome
from tuner.search.race import Verdict
from tuner.store.directory import Tuned
from tuner.store.dispatch import Route
from tuner.store.manifest import Entry, Gain, Manifest, RunRecord
from tuner.tables.table import Key, Row
from tuner.tables.trial import Trial
from tuner.tuning.plan import Plan
from tuner.tuning.scope import Scope


@dataclass(frozen=True)
class Result:
    key: Key
    entry: Entry | None  # None where nothing passed
    row: Row | None  # what our table holds for the key from now on
    route: Route | None
    notes: list[str]


def judge(
    plan: Plan, outcomes: Mapping[Candidate, Outcome], verdict: Verdict, scope: Scope, tuned: Tuned, complete: bool
) -> Result:
    key, incumbents = scope.key(plan.shape), plan.incumbents
    existing = tuned.table(op_of(plan.shape)).by_key.get(key)
    notes = []
    for role, incumbent in (("the default kernel", incumbents.default), ("the row that served it", incumbents.row)):
        if incumbent and isinstance(failure := verdict.results.get(incumbent), Failed):
            notes.append(f"{role} is not sound here: {failure}")
    best, served = verdict.time_of(verdict.winner), verdict.time_of(verdict.served)
    if not best or not verdict.winner:
        return Result(key, None, existing, tuned.routes.get(key), [_why_nothing({**outcomes, **verdict.results})])

    row = None
    if verdict.served and served and scope.fits_table(verdict.served):
        family = scope.families[verdict.served.family]
        figures = op_of(plan.shape).measured_cells(plan.shape, served.kernel_us or served.us, served.err_ratio)
        row = Row(key, {**key.cells(), **family.to_cells(verdict.served), **figures})
        if existing and chosen_by(scope.usable, existing) == verdict.served:
            row = existing
        notes += filter(None, [family.deployment_note(row)])
    elif served:
        notes.append("nothing that aiter's table can name beats its default, so there is no row")
    else:
        notes.append("no kernel that aiter can launch is right here, so there is no row; serve it with tuner.runtime")

    masks = [] if row else plan.exposed
    notes += [f"aiter's own row for {mask.shape} is left out of deploy/, so that it cannot serve" for mask in masks]

    default = verdict.time_of(incumbents.default)
    shields = bool(row and served and default and incumbents.needs_row and default.us < served.us)
    if shields:
        notes.append("the default is no slower, but without this row a neighbour's would serve the shape")
    stock = {candidate.family: candidate for candidate in incumbents.configured}
    triton_gains = {c.family: _gain("aiter's own file", stock[c.family], c, verdict) for c in verdict.configured}
    entry = Entry(
        conditions=scope.conditions(plan.shape),
        complete=complete,
        unfinished=not complete,
        via_triton=plan.request.via_triton,
        trials=len(outcomes),
        winner=str(verdict.winner),
        us=round(best.us, 4),
        rel_err=float(f"{best.rel_err:.3g}"),
        timer=best.timer,
        default=str(incumbents.default) if incumbents.default else None,
        default_us=round(default.us, 4) if default else None,
        speedup=_interval(best, default) if default else None,
        triton={candidate.family: str(candidate) for candidate in verdict.configured},
        masks=[mask.stored_cells() for mask in masks],
        shields=shields,
        gain=_gain(plan.baseline_source, incumbents.baseline, verdict.served, verdict),
        triton_gains={family: gain for family, gain in triton_gains.items() if gain},
        call=plan.shape.call_cells(),
    )
    route = Route(entry.winner, str(entry.us), str(verdict.served or ""), str(round(served.us, 4)) if served else "")
    before = tuned.routes.get(key)
    is_same = before and (before.kernel, before.table_kernel) == (route.kernel, route.table_kernel)
    return Result(key, entry, row, before if is_same else route, notes)


def _gain(source: str, before: Candidate | None, after: Candidate | None, verdict: Verdict) -> Gain | None:
    """None unless both are sound here."""
    old, new = verdict.time_of(before), verdict.time_of(after)
    if not (old and new):
        return None
    return Gain(source, str(before), float(f"{old.us:.6g}"), str(after), float(f"{new.us:.6g}"), _interval(new, old))


def _interval(new: Measured, old: Measured) -> list[float]:
    return [1.0, 1.0, 1.0] if new is old else [round(value, 3) for value in astuple(speedup(new, old))]


def unverified(result: Result, cause: str) -> Result:
    """The result as one that the next run has to take up again, if there is a cause."""
    if not (result.entry and cause):
        return result
    return replace(result, entry=replace(result.entry, complete=False, unverified=cause))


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


def trials_of(plan: Plan, outcomes: Mapping[Candidate, Outcome], verdict: Verdict | None, scope: Scope) -> list[Trial]:
    """A shape's rows for trials.csv. A candidate that passed its trial and then failed an audit counts as failed."""
    key, trials = scope.key(plan.shape), []
    failures = {c: o for c, o in verdict.results.items() if isinstance(o, Failed)} if verdict else {}
    for candidate, outcome in {**outcomes, **failures}.items():
        family = scope.families[candidate.family]
        is_numbered = family.in_aiter and candidate.params and isinstance(outcome, Measured)
        kernel_id = family.to_cells(candidate).get(family.table.id_column, "") if is_numbered else ""
        trials.append(Trial(key, candidate, outcome, bool(verdict and candidate == verdict.winner), kernel_id))
    return trials


def with_results(tuned: Tuned, results: Iterable[Result], run: RunRecord) -> Tuned:
    done = [result for result in results if result.entry]
    tables = dict(tuned.tables)
    for op in operations():
        if ours := [result for result in done if op_of(result.key.shape) is op]:
            dropped = [result.key for result in ours if not result.row]
            tables[op] = tuned.table(op).updated((result.row for result in ours if result.row), dropped)
    routes = tuned.routes | {result.key: result.route for result in done if result.route}
    entries = tuned.manifest.entries | {result.key: result.entry for result in done if result.entry}
    return replace(tuned, tables=tables, routes=routes, manifest=Manifest(run, entries))
