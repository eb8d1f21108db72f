"""The checks of `selftest`. No two families get the same shape, so one run can tune them all."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from enum import Enum
from itertools import product
from pathlib import Path
from typing import NamedTuple

from tuner.core.candidate import Candidate
from tuner.core.machine import Machine, may_have_gpu
from tuner.core.outcomes import Failed, Fault, Outcome
from tuner.core.settings import Settings
from tuner.core.shape import Shape
from tuner.core.table import Row, Trial
from tuner.measure.proof import SLOWER, Proof
from tuner.ops.family import Family, Space, TableFamily, file_families
from tuner.ops.registry import OPERATIONS
from tuner.runners.gpus import gpu_variables
from tuner.runners.local import LocalRunner
from tuner.search.spaces import load_spaces
from tuner.tuning.context import Run, Watcher
from tuner.tuning.costs import too_large
from tuner.tuning.job import Job
from tuner.tuning.results import Result
from tuner.tuning.run import tune
from tuner.tuning.searching import one_of_each_source
from tuner.workload.requests import Request

_MOST_SPARE = 10
_BATCHES = (16, 32, 8, 4, 2, 1, 64, 48, 128, 96)
_WIDENINGS = (1, 2, 4, 8)
_GPU_WIDTH = 1024  # the examples are sized for the CPU, and many native kernels refuse less than a whole tile
_TIMERS_MAY_DIFFER = 1.25
# A search expects some candidates to be wrong, refused or too large. Any other failure shows a fault in the set-up.
_ROUTINE = (Fault.WRONG, Fault.UNSUPPORTED, Fault.OUT_OF_RESOURCES)


class Sample(NamedTuple):
    shape: Shape
    first: Sequence[Candidate]
    spare: Sequence[Candidate]  # for when none of the first suits the shape


def sample(family: Family, space: Space, taken: Collection[Shape]) -> Sample | None:
    """Returns the first free shape that the family has candidates for, and a few of them."""
    for shape in _small_shapes(family):
        if shape in taken or not family.does(shape) or family.refusal(shape):
            continue
        if candidates := family.candidates(shape, space):
            usual = [
                c
                for c in (family.default(shape), *(f.configured(shape) for f in file_families([family])))
                if c and c.params
            ]
            first = one_of_each_source(candidates) if family.in_aiter else [*usual, candidates[0]][:2]
            is_slow = family.machine.device.kind == "cpu"
            return Sample(shape, first[:1] if is_slow else first, candidates[:: len(candidates) // _MOST_SPARE + 1])
    return None


def _small_shapes(family: Family) -> Iterator[Shape]:
    """Yields the examples of its operation, at batch sizes that can have a row, and at several widths."""
    machine = family.machine
    widenings = _WIDENINGS if machine.device.kind == "cpu" else (None, *_WIDENINGS)
    for widening, example in product(widenings, OPERATIONS[family.table.op].examples):
        names = [field.name for field in fields(example)[1:3]]
        widths = {name: widening * getattr(example, name) if widening else _GPU_WIDTH for name in names}
        for batch in dict.fromkeys((example.batch, *_BATCHES)):
            shape = replace(example, **widths).with_batch(batch)
            if (
                not (shape.fault() or too_large(shape, machine.device))
                and shape.lookup_order(machine.aiter)[0] == shape
            ):
                yield shape


def confined(family: Family, few: Sequence[Candidate], others: Collection[Shape]) -> Family:
    """Returns the family with only these candidates, and without the shapes of the other families."""

    class Confined(type(family)):  # type: ignore[misc]
        def does(self, shape: Shape) -> bool:
            return family.does(shape) and shape not in others

        def candidates(self, shape: Shape, space: Space) -> Sequence[Candidate]:
            return list(dict.fromkeys(few))

        def default(self, shape: Shape) -> None:
            """A default's win would leave nothing to deploy and to verify."""

        def configured(self, shape: Shape) -> None:
            """Has none, so that only `few` are tried."""

        def offers(self, shape: Shape, space: Space, candidate: Candidate) -> bool:
            return isinstance(family, TableFamily) and family.offers(shape, space, candidate)

        def knows(self, row: Row) -> bool:
            return True

        def probe(self, run: Callable[[Shape, Candidate], Outcome]) -> list[str]:
            return []

    return Confined(family.machine)


class Verdict(str, Enum):
    PASS = "pass"
    FAIL = "FAIL"
    UNKNOWN = "cannot tell"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Check:
    name: str
    verdict: Verdict
    detail: str
    shape: str = ""


def check_machine(machine: Machine) -> Iterator[Check]:
    is_hidden = "" in gpu_variables().values()
    if machine.device.gfx == "cpu" and may_have_gpu() and not is_hidden:
        yield Check(
            "device", Verdict.FAIL, "there is a GPU's driver, and torch sees no GPU; is it a build for this one?"
        )
    else:
        yield Check("device", Verdict.PASS, str(machine.device))
    if not machine.device.is_amd:
        yield Check("aiter", Verdict.SKIPPED, "its native kernels need an AMD GPU")
    elif not machine.aiter or machine.aiter_fault:
        yield Check("aiter", Verdict.FAIL, machine.aiter_fault or "AMD's aiter is not installed")
    else:
        yield Check("aiter", Verdict.PASS, f"{machine.versions['aiter']} imports")


def check_timers(runner: LocalRunner) -> Iterator[Check]:
    if isinstance(readings := runner.check_timers(), Failed):
        yield Check("timers", Verdict.FAIL, str(readings))
        return
    for clock, us, host_us in readings:
        agrees = host_us / _TIMERS_MAY_DIFFER <= us <= host_us * _TIMERS_MAY_DIFFER
        detail = f"{us:,.0f} µs for a load that takes {host_us:,.0f} by the host's clock"
        yield Check(f"{clock} timer", Verdict.PASS if agrees else Verdict.FAIL, detail)


def check_families(
    runner: LocalRunner, families: Sequence[Family], directory: Path, settings: Settings, progress: Watcher
) -> Iterator[Check]:
    """Tunes, deploys and verifies as `tune` does. It leaves the runner with cut-down families."""
    spaces = load_spaces(runner.families)
    chosen: dict[Shape, Family] = {}
    samples: dict[Family, Sample] = {}
    for family in families:
        if found := sample(family, spaces[family.name], chosen):
            chosen[found.shape], samples[family] = family, found
        else:
            yield Check(family.name, Verdict.UNKNOWN, "it has no candidate for any small shape")
    for is_last in (False, True):
        if not chosen:
            return
        runner.families = {}
        for shape, family in chosen.items():
            few = [*samples[family].first, *(samples[family].spare if is_last else ())]
            runner.families[family.name] = confined(family, few, chosen.keys() - {shape})
        run = Run(Job(directory, families=tuple(runner.families), exhaustive=True, settings=settings), runner, progress)
        summary = tune(run, [Request(shape, str(shape)) for shape in chosen], salvage=False)
        for result in summary.results:
            shape = result.key.shape
            tried = [trial for trial in run.output.trials if trial.key == result.key]
            if result.entry or _mishap(tried) or is_last:
                proofs = [proof for proof in summary.proofs if proof.key == result.key]
                yield Check(chosen.pop(shape).name, *_judge(result, tried, proofs), str(shape))
    for shape, family in chosen.items():
        cause = "; ".join(refusal.cause for refusal in summary.refusals if refusal.origin == str(shape))
        yield Check(family.name, Verdict.FAIL, cause, str(shape))


def _mishap(trials: Sequence[Trial]) -> str | None:
    for trial in trials:
        if isinstance(trial.outcome, Failed) and trial.outcome.fault not in _ROUTINE:
            return f"{trial.candidate}: {trial.outcome}"
    return None


def _judge(result: Result, trials: Sequence[Trial], proofs: Sequence[Proof]) -> tuple[Verdict, str]:
    if mishap := _mishap(trials):
        return Verdict.FAIL, mishap
    if not result.entry:
        return Verdict.FAIL, result.notes[-1]
    # One or two trials are no search, so the default may well be faster.
    if faults := [proof.fault for proof in proofs if proof.fault not in ("", SLOWER)]:
        return Verdict.FAIL, f"verify: {faults[0]}"
    if doubts := [proof.doubt for proof in proofs if proof.doubt]:
        return Verdict.UNKNOWN, f"verify: {doubts[0]}"
    if not result.ships and not proofs:
        return Verdict.UNKNOWN, result.entry.cause
    if not (sources := [proof.source for proof in proofs if proof.source in ("table", "dispatch")]):
        return Verdict.UNKNOWN, "it was tuned, and nothing was deployed that names its kernel"
    failures = [trial.outcome for trial in trials if isinstance(trial.outcome, Failed)]
    rejected = f"; {len(failures)} of {len(trials)} candidates were rejected, one as {failures[0]}" if failures else ""
    return Verdict.PASS, f"verified by {' and '.join(sources)}{rejected}"
