"""The checks of `selftest`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from tuner.machine import Machine, may_have_gpu
from tuner.ops.family import Family
from tuner.outcomes import Failed, Fault
from tuner.runners.gpus import gpu_variables
from tuner.runners.local import LocalRunner
from tuner.search.spaces import load_spaces
from tuner.selftest.choice import Sample, confined, sample
from tuner.settings import Settings
from tuner.shape import Shape
from tuner.sources.reading import Request
from tuner.tables.trial import Trial
from tuner.tuning.job import Job
from tuner.tuning.progress import Watcher
from tuner.tuning.results import Result
from tuner.tuning.run import Run
from tuner.verify.proof import SLOWER, Proof

_TIMERS_MAY_DIFFER = 1.25
# A search expects some candidates to be wrong, refused or too large. Any other failure shows a fault in the set-up.
_ROUTINE = (Fault.WRONG, Fault.UNSUPPORTED, Fault.OUT_OF_RESOURCES)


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
        summary = run.tune([Request(shape, str(shape)) for shape in chosen], salvage=False)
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
