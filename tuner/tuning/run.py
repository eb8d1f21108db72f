"""A run from end to end: plan, search, proof, tables, overlay."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tuner.core.machine import Machine
from tuner.core.shape import Shape
from tuner.deploy.overlay import Overlay
from tuner.measure.proof import Proof
from tuner.support.errors import SetupError
from tuner.tables.comparison import Comparison, write_comparison
from tuner.tables.manifest import Status
from tuner.tuning.asking_again import ask_again, for_the_engine
from tuner.tuning.context import Run
from tuner.tuning.plan import make_plans
from tuner.tuning.proving import prove
from tuner.tuning.remembering import remember
from tuner.tuning.results import Result, applied
from tuner.tuning.searching import Search
from tuner.workload.reach import Reach
from tuner.workload.requests import Refusal, Request


@dataclass
class Summary:
    machine: Machine
    mode: str
    directory: Path
    refusals: list[Refusal]
    warnings: list[str] = field(default_factory=list)  # see Run.warnings
    results: list[Result] = field(default_factory=list)
    comparison: Comparison | None = None  # the steps of the model, where one is known
    overlay: Overlay | None = None  # what env.sh gives this shell's server; None where there is no env.sh
    reach: Reach | None = None  # what the engine said with our tables in place, where it could be asked
    interrupted: bool = False
    unfinished: list[Shape] = field(default_factory=list)  # for want of time; some may have a result all the same

    @property
    def is_clean(self) -> bool:
        if self.refusals or (self.reach and self.reach.problems()):
            return False
        return all(r.entry and r.entry.status is not Status.UNPROVEN for r in self.results)

    @property
    def proofs(self) -> list[Proof]:
        return [proof for result in self.results for proof in result.proofs]


def tune(run: Run, requests: Sequence[Request], salvage: bool = True) -> Summary:
    """Tunes the rows that a workload needs.

    With `salvage`, a KeyboardInterrupt ends the search, and what it has found is proven. Another ends that too.
    """
    plans, refusals = make_plans(run, requests)
    summary = Summary(run.runner.machine, run.runner.mode, run.output.directory, refusals, run.warnings)
    remember(run.output.directory, run.workload)
    if not plans:
        if run.output.tuned.tables and not refusals:
            summary.overlay = run.output.write_overlay(run.output.write_tables(run.output.tuned), run.server)
        return summary

    search, steps = Search(run, plans), None
    try:
        results, is_settled = for_the_engine(run, search.run(salvage)), False
        while not is_settled:
            proven, steps = prove(run, results)
            results, summary.reach = ask_again(run, proven)
            is_settled = results == proven
    except KeyboardInterrupt:
        if not salvage:
            raise
        results, steps, summary.interrupted = search.cut_off(), None, True
    except SetupError:
        run.output.write_overlay(run.output.write_tables(applied(run, search.cut_off().values())), run.server)
        raise
    tables = run.output.write_tables(applied(run, results.values()))
    summary.overlay = run.output.write_overlay(tables, run.server)

    summary.results, summary.unfinished = list(results.values()), search.unfinished
    summary.interrupted |= search.was_interrupted
    if steps:
        summary.comparison = steps.model.comparison(run.output.directory, steps.gains)
        write_comparison(run.output.directory, summary.comparison)
    return summary
