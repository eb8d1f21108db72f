"""Trials a second against the number of workers, which wait out each trial's recorded time.

    PYTHONPATH=tests python benchmarks/throughput.py

The coordinator does all that it does in a live run: it samples with the surrogate and stores every trial.
"""

import tempfile
import time
from contextlib import closing
from pathlib import Path

from standins.paper import PaperGpus
from standins.toy import Toy, toy
from tuner.core.outcomes import Outcome
from tuner.runners.local import LocalRunner, RunnerConfig
from tuner.runners.replay import ReplayRunner
from tuner.search.journal import Journal
from tuner.search.loop import search
from tuner.search.study import ShapeStudy
from tuner.search.surrogate import SurrogateSampler

RECORDING = Path(__file__).parent / "recordings/h200_gemm.csv"
SHAPES = 6


def trial_seconds(outcome: Outcome) -> float:
    """The recorded compile time, and the samples at 12 launches each."""
    return outcome.compile_s + 12 * sum(getattr(outcome, "samples_us", ())) / 1e6


def throughput(recording: ReplayRunner, workers: int, trials: int, waits: bool) -> tuple[float, float]:
    """Trials a second, and seconds of recorded work done in a second."""
    (family,) = recording.families.values()
    spaces = {shape: family.candidates(shape, {}) for shape in recording.shapes[:: len(recording.shapes) // SHAPES]}
    seconds = {(s, c): trial_seconds(recording.run(s, c)) * waits for s, space in spaces.items() for c in space}
    with tempfile.TemporaryDirectory() as work:
        config = RunnerConfig(family_types=[Toy], device_worker=PaperGpus(Path(work), workers, seconds))
        with closing(LocalRunner(config)) as runner:
            journal, sampler = Journal(Path(work)), SurrogateSampler(0, recording.machine.device.cu_num)
            studies = [ShapeStudy(s, space, trials, sampler, journal.open(str(s))) for s, space in spaces.items()]
            started = time.perf_counter()
            search(studies, runner)
            elapsed = time.perf_counter() - started
    done = [seconds[study.shape, candidate] for study in studies for candidate in study.outcomes]
    return len(done) / elapsed, sum(done) / elapsed


def noticing_seconds() -> float:
    """From sending a trial that kills its worker to having its outcome, with the restart and the health probe."""
    with (
        tempfile.TemporaryDirectory() as work,
        closing(LocalRunner(RunnerConfig(family_types=[Toy], device_worker=PaperGpus(Path(work))))) as runner,
    ):
        started = time.perf_counter()
        runner.run(None, toy("segfault"))
        return time.perf_counter() - started


def main() -> None:
    recording = ReplayRunner(RECORDING, 0.05)
    _, single = throughput(recording, 1, 3, waits=True)
    for workers, trials in ((8, 48), (32, 128)):
        rate, work = throughput(recording, workers, trials, waits=True)
        print(f"{workers} workers: {rate:.1f} trials/s, {work / single:.2f}x one worker's recorded work")
    print(f"workers that answer at once: {throughput(recording, 8, 64, waits=False)[0]:.0f} trials/s")
    print(f"a dead worker's trial is back after {noticing_seconds():.2f} s")


if __name__ == "__main__":
    main()
