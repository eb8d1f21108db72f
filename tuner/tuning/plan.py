"""What to try for each shape."""

import logging
import math
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

from tuner.core.candidate import Candidate
from tuner.core.merge import merge_tables
from tuner.core.outcomes import Failed
from tuner.core.shape import Shape
from tuner.core.table import Key, Row, Table
from tuner.deploy.overlay import make_overlay
from tuner.deploy.server import DEFAULT
from tuner.ops import as_written
from tuner.ops.family import Family, chosen_by, default_for, file_families, table_families
from tuner.ops.faults import barring_fault, without_faults
from tuner.ops.registry import op_of
from tuner.runners import Runner
from tuner.search.race import Incumbents
from tuner.search.settings import SEARCH
from tuner.search.spaces import space_warnings
from tuner.tables.directory import Tuned
from tuner.tuning import costs
from tuner.tuning.borrowing import UnlistedRows
from tuner.tuning.context import Progress, Run
from tuner.tuning.history import History, read_earlier
from tuner.tuning.job import Job
from tuner.tuning.scope import Scope
from tuner.tuning.stakes import stakes, worthwhile_gain
from tuner.workload.requests import Refusal, Request

log = logging.getLogger(__name__)
_Listed = dict[tuple[Shape, Family], list[Candidate]]


@dataclass(frozen=True)
class Plan:
    request: Request
    candidates: list[Candidate]
    budget: int
    incumbents: Incumbents
    first: list[Candidate]
    history: History  # the same for all of a run
    exposed: list[Key]  # of the server's own rows, which would serve the shape if we gave it none
    rivals: list[str]  # see Entry.raced
    baseline_source: str  # what chose `incumbents.baseline`
    borrowed: int = 0  # of `first`, the rows of other shapes that are tried as they are written
    stake: float = 1.0  # see `stakes`
    worthwhile: float | None = None  # see ShapeStudy
    trial_seconds: float = costs.REPLAYED_TRIAL_S
    audit_compile_s: float = 0.0

    @property
    def shape(self) -> Shape:
        return self.request.shape

    @cached_property
    def trials(self) -> int:
        return max(min(self.budget, len({*self.candidates, *self.first})), len(self.first))

    @property
    def expected_trials(self) -> int:
        if not self.worthwhile:
            return self.trials
        sampled = costs.sampled_trials(self.worthwhile, max(self._sampled_families, 1))
        return min(self.trials, len(self.first) + sampled)

    @cached_property
    def _sampled_families(self) -> int:
        listed = set(self.first)
        return len({candidate.family for candidate in self.candidates if candidate not in listed})


def make_plans(run: Run, requests: Sequence[Request], probe: bool = True) -> tuple[list[Plan], list[Refusal]]:
    """Plans the shapes that can be tuned here, and refuses the others. Only `probe` launches anything."""
    usable, refusals = run.scope.screen(requests)
    run.output.accept(run.runner.mode, [request.shape for request in usable])
    in_use = [family for family in run.scope.searched if any(family.does(request.shape) for request in usable)]
    for family in table_families(in_use) if probe else ():
        if missing := family.probe(run.runner.run):
            log.warning("this build of aiter lacks %d %s kernels: %s", len(missing), family.name, ", ".join(missing))
    plans = []
    for plan in _plans(run, usable, _listed_on_device(run, usable) if probe else {}):
        has_space = any(family.parameters for family in in_use if family.does(plan.shape))
        if plan.candidates or plan.borrowed or (plan.first and not has_space):
            plans.append(plan)
        else:
            refusals.append(Refusal(plan.request.origin, f"{plan.shape}: no candidate of the search space fits it"))
    asked = [family for family in run.scope.searched if any(family.does(request.shape) for request in requests)]
    run.warnings += [] if run.job.replay else space_warnings(run.runner.machine, asked)
    for warning in run.warnings:
        log.warning("%s", warning)
    return plans, refusals


def _listed_on_device(run: Run, requests: Sequence[Request]) -> _Listed:
    """Asks the GPUs for the candidates that only they can list."""
    spaces, families = run.scope.spaces, table_families(run.scope.searched)
    shapes = (request.shape for request in requests)
    asked = [(s, f) for s in shapes for f in families if f.does(s) and f.lists_on_device(s, spaces[f.name])]
    budget_s = (run.job.time_budget_s or math.inf) * SEARCH.screening_share * run.runner.devices
    seconds, listed, failures = min(SEARCH.screening_s, budget_s / max(len(asked), 1)), _Listed(), {}
    with ThreadPoolExecutor(run.runner.devices) as threads:
        try:
            answers = [threads.submit(run.runner.listed, s, f.name, spaces[f.name], seconds) for s, f in asked]
            for done, ((shape, family), answer) in enumerate(zip(asked, answers, strict=True)):
                run.watcher(Progress("listing kernels", done, len(asked), str(shape)))
                if isinstance(found := answer.result(), Failed):
                    failures[family.name] = found
                else:
                    listed[shape, family] = found
        except BaseException:
            run.runner.cancel()
            raise
    for name, failure in failures.items():
        run.warnings.append(
            f"some kernels of {name} are unknown and not tried, as the GPU did not list them: {failure}"
        )
    return listed


def _plans(run: Run, requests: Sequence[Request], listed: _Listed) -> list[Plan]:
    job, scope, output, server, runner = run.job, run.scope, run.output, run.server, run.runner
    ops, overlaid = (
        dict.fromkeys(op_of(request.shape) for request in requests),
        make_overlay(output.tuned, server).tables,
    )
    if job.replay:  # whose rows need no aiter
        overlaid = {op: merge_tables([output.tuned.table(op), server.table(op)]).table for op in ops}
    serving = {op: overlaid.get(op) or server.table(op) for op in ops}
    earlier = read_earlier(job.warm_starts, job.settings.err_ratio)
    history = History(scope.searched, list(serving.values()), earlier, output.trials)
    unset, plans = server.with_variables_unset() if server.users else server, []
    # The user's tables can hide aiter's, whose kernels are there all the same.
    tables = (
        [] if job.replay else [table for op in ops for table in (serving[op], _hidden(unset.table(op), serving[op]))]
    )
    unlisted = UnlistedRows(tables, scope, is_narrowed=bool(job.families))
    most = min(SEARCH.borrowed_rows, job.trials // 4) if job.trials else SEARCH.borrowed_rows
    for request in requests:
        op, key = op_of(request.shape), scope.key(request.shape)
        looked_up = map(scope.key, request.shape.lookup_order(scope.machine.aiter))
        exposed = [key for key in looked_up if key in server.table(op).by_key and not job.replay]
        had, stock = server.row_for(key), unset.row_for(key)
        incumbents = _incumbents(key, scope, output.tuned, serving[op], had, stock)
        rivals = list(dict.fromkeys(op.table.choice(row.cells) for row in (had, stock) if row))
        source = server.source_of(had) if had else DEFAULT
        by_family = {f: [*c, *listed.get((request.shape, f), ())] for f, c in scope.candidates(request.shape).items()}
        borrowed = unlisted.nearest(request.shape, most, incumbents.as_written.values())
        if not job.replay:
            by_family = {family: without_faults(family, key, found) for family, found in by_family.items()}
            borrowed = [c for c in borrowed if not barring_fault(as_written.row_of(c, key), scope.machine.aiter)]
        search = _search(job, by_family, incumbents, borrowed)
        plans.append(Plan(request, *search, history, exposed, rivals, source, len(borrowed)))
    counts = Counter(plan.shape.OP for plan in plans)
    return _with_stakes([_paced(plan, job, runner, counts[plan.shape.OP]) for plan in plans], job, runner)


def _hidden(stock: Table, serving: Table) -> Table:
    return Table(stock.format, tuple(row for row in stock.rows if serving.by_key.get(row.key) is not row))


def _with_stakes(plans: Sequence[Plan], job: Job, runner: Runner) -> list[Plan]:
    device, weighed = runner.machine.device, []
    seconds = [costs.trial_seconds(plan.shape, device, 1, 0.0) if not job.replay else 1.0 for plan in plans]
    quickest = {plan.shape.OP: own for own, plan in sorted(zip(seconds, plans, strict=True), key=lambda pair: -pair[0])}
    for plan, own, stake in zip(plans, seconds, stakes([plan.request for plan in plans], device), strict=True):
        worthwhile = None if job.trials or job.exhaustive else worthwhile_gain(stake, own, quickest[plan.shape.OP])
        weighed.append(replace(plan, stake=stake, worthwhile=worthwhile))
    return weighed


def _paced(plan: Plan, job: Job, runner: Runner, shapes: int) -> Plan:
    """Returns the plan with the cost of a trial."""
    if job.replay:
        return plan
    compiling = {c.family for c in plan.candidates if runner.families[c.family].needs_compiling(c)}
    compilers = runner.slots - runner.devices
    each_s = max((runner.families[name].compile_s for name in compiling), default=0.0)
    compile_s = each_s / compilers if compilers else 0.0
    if file_families(runner.families[name] for name in compiling):
        audit_s = 4 * compile_s  # these are compiled anew for each batch size, and two audits have two more each
    else:
        audit_s, compile_s = 0.0, compile_s * costs.share_compiled(shapes)
    trial_s = costs.trial_seconds(plan.shape, runner.machine.device, runner.devices, compile_s)
    return replace(plan, trial_seconds=trial_s, audit_compile_s=audit_s)


def _incumbents(key: Key, scope: Scope, tuned: Tuned, serving: Table, had: Row | None, stock: Row | None) -> Incumbents:
    """`serving` is the server's table with the directory's rows, and `had` the server's own row for the key."""
    shape, op, tree = key.shape, op_of(key.shape), scope.machine.aiter
    has_aiter = scope.machine.device.is_amd and tree is not None
    written: dict[Candidate, Candidate] = {}

    def chosen(row: Row | None) -> Candidate | None:
        parsed = chosen_by(scope.usable, row) if row else None
        parsed = parsed if parsed and scope.fits_table(parsed) else None
        if row and has_aiter:
            if barring_fault(Row(key, {**row.cells, **key.cells()}), tree):
                parsed = None  # so it may go on serving, and never gets a row of ours
            parsed = parsed or as_written.candidate_of(row)
            written[parsed] = as_written.candidate_of(row)
        return parsed

    own, route = tuned.table(op).by_key.get(key), tuned.routes.get(key)
    runtime_kernel, default = route.runtime_kernel if route else None, default_for(scope.usable, shape)
    row = serving.lookup(key.gfx, key.cu_num, shape, tree)
    return Incumbents(
        default,
        chosen(row or had) or (default if op.default_is_a_row else None),
        runtime_kernel if runtime_kernel and scope.families.get(runtime_kernel.family) in scope.usable else None,
        tuple(
            filter(None, (family.configured(shape) for family in file_families(scope.searched) if family.does(shape)))
        ),
        baseline=chosen(had) if had else default,
        needs_row=any(scope.key(padded) in serving.by_key for padded in shape.lookup_order(tree)[1:]),
        least_gain=op.least_gain,
        stock=chosen(stock),
        row_is_users=bool(own and not tuned.is_ours(own, scope.usable)),
        as_written=written,
    )


def _search(
    job: Job, by_family: Mapping[Family, list[Candidate]], incumbents: Incumbents, borrowed: list[Candidate]
) -> tuple[list[Candidate], int, Incumbents, list[Candidate]]:
    """Returns the candidates, the most trials, the incumbents that can take part, and the candidates to try first."""
    candidates = [candidate for members in by_family.values() for candidate in members]
    if job.replay:  # only what was recorded can take part
        recorded = set(candidates)
        row, dispatch = (c if c in recorded else None for c in (incumbents.row, incumbents.dispatch))
        baseline = incumbents.baseline if incumbents.baseline in (*recorded, incumbents.default) else None
        incumbents = replace(
            incumbents, row=row, dispatch=dispatch, baseline=baseline, stock=None, configured=(), as_written={}
        )
    first = [candidate for candidate in incumbents.all() if candidate.family != as_written.FAMILY] + borrowed
    if job.exhaustive or (job.time_budget_s and not job.trials):
        budget = sys.maxsize
    elif job.trials:
        budget = job.trials
    else:
        small = [
            members
            for family, members in by_family.items()
            if not family.compiles and len(members) <= SEARCH.enumerable
        ]
        listed = [candidate for members in small for candidate in members]
        listed += [
            c for f in table_families(by_family) if by_family[f] not in small for c in f.always_tried(by_family[f])
        ]
        first += listed
        budget = SEARCH.base_trials + SEARCH.trials_per_family * (len(by_family) - len(small))
        budget += len(listed) + len(borrowed)
    few = job.trials or len({*first}) + SEARCH.few_candidates
    if job.exhaustive or (not job.time_budget_s and len({*first, *candidates}) <= few):
        first += candidates
    return candidates, budget, incumbents, list(dict.fromkeys(first))
