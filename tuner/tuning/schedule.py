"""The order in which shapes are searched and raced, and how a time budget is spent on them.

Shapes go in waves whose operands and references fit the device's memory together, so that none is built twice. Each
wave is raced while it is still there. Under a budget the decode shapes go first, the most valuable for their cost
ahead of the others, and each wave shows how long the next will take.
"""

import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from tuner.core.candidate import Candidate
from tuner.ops.faults import without_faults
from tuner.search.loop import search
from tuner.search.race import RaceResult, final_race
from tuner.search.settings import SEARCH
from tuner.search.study import ShapeStudy
from tuner.tuning import costs
from tuner.tuning.context import Progress, Run
from tuner.tuning.plan import Plan
from tuner.tuning.stakes import is_decode

_MEMORY_SHARE = 0.2  # of the device's, for a wave. A worker keeps cases up to a quarter.
_WAVE_SHARE = 0.5  # of the time left, for a wave that leaves shapes waiting
_LEAST_WAVE_S = 20.0
_MARGIN = 1.5  # by which the waves to come may outlast their estimate


class Schedule:
    """Fills `verdicts`, which keeps what was decided if the run is cut short."""

    def __init__(self, run: Run, plans: Mapping[ShapeStudy, Plan]) -> None:
        self._job, self._runner, self._plans, self._scope = run.job, run.runner, plans, run.scope
        self._watcher, self._deadline, self._device = run.watcher, run.deadline, run.runner.machine.device
        self._search_pace = self._race_pace = 1.0  # the real time over the estimate: of the last wave, and of all
        self._raced_s = self._expected_s = 0.0
        self.verdicts: dict[ShapeStudy, RaceResult] = {}

    def run(self) -> None:
        if self._deadline:
            waiting = sorted(self._plans, key=self._urgency)
        else:  # small batches are cheap, and teach the large ones
            waiting = sorted(self._plans, key=lambda study: study.shape.batch)
        self._tell("searching")
        while waiting and (chosen := set(self._next_wave(waiting))):
            wave = [study for study in self._plans if study in chosen]
            self._search(wave, self._share(wave, waiting))
            waiting = [study for study in waiting if study not in chosen]
            self._race(wave, self._places(wave), "searching" if waiting else "racing")

    def race_in_haste(self) -> None:
        """Validates the best so far of each shape that has no verdict."""
        self._race([study for study in self._plans if study.best_us and study not in self.verdicts], 1, "racing")

    def _urgency(self, study: ShapeStudy) -> tuple[bool, float]:
        plan = self._plans[study]
        return not is_decode(plan.request), -plan.stake / self._seconds([study], SEARCH.glance)

    def _next_wave(self, waiting: Sequence[ShapeStudy]) -> list[ShapeStudy]:
        """Returns the first that fit the memory and the time together. A run with no verdict yet gets at least one."""
        seconds, trials = self._spare_seconds(), math.inf
        decoding = [study for study in waiting if is_decode(self._plans[study].request)]
        if decoding and self._seconds(decoding) > seconds:  # a few trials of many gain more than many trials of a few
            waiting, trials = decoding, SEARCH.glance
        elif self._seconds(waiting) > seconds:
            seconds = max(_WAVE_SHARE * seconds, min(seconds, _LEAST_WAVE_S))
        room = _MEMORY_SHARE * self._device.memory if self._device.kind != "cpu" else 0
        wave: list[ShapeStudy] = []
        for study in waiting:
            seconds -= self._seconds([study], trials)
            is_crowded = wave and room and costs.held_bytes([s.shape for s in (*wave, study)]) > room
            if is_crowded or (seconds < 0 and (wave or self.verdicts) and not self._job.replay):
                break
            wave.append(study)
        return wave

    def _share(self, wave: Sequence[ShapeStudy], waiting: Sequence[ShapeStudy]) -> float | None:
        """Returns the part of the time left that the wave may use up, where there is more than all shapes need."""
        if not self._deadline or self._job.trials:
            return None
        if len(wave) == len(waiting):
            return 1.0
        needed = _MARGIN * self._seconds(waiting)
        return self._seconds(wave) / needed if needed < self._spare_seconds() else None

    def _search(self, wave: Sequence[ShapeStudy], share: float | None) -> None:
        began, asked, spare = time.monotonic(), sum(study.asked for study in wave), self._spare_seconds()

        def has_time() -> bool:
            finishing = self._finishing_seconds(wave, self._places(wave))
            if share and all(study.is_settled for study in wave):
                return time.monotonic() + finishing < began + share * spare
            return finishing < self._spare_seconds()

        search(
            wave,
            self._runner,
            on_trial=lambda study: self._tell("searching", study),
            has_time=has_time if self._deadline else None,
            stop_early=not self._job.exhaustive,
            past_settled=share is not None,
            finished=[study for study in self._plans if study in self.verdicts],
        )
        if trials := sum(study.asked for study in wave) - asked:
            self._search_pace = (time.monotonic() - began) / (trials * sum(map(self._trial_seconds, wave)) / len(wave))

    def _race(self, studies: Sequence[ShapeStudy], places: int, phase: str) -> None:
        """Races many shapes at once, since an audit's other batch sizes can need compiling."""
        began, expected = time.monotonic(), sum(self._race_seconds(study, places) for study in studies)
        self._tell(phase)
        with ThreadPoolExecutor(self._runner.slots) as threads:
            races = {threads.submit(self._final_race, study, places): study for study in studies}
            try:
                for race in as_completed(races):
                    self.verdicts[races[race]] = race.result()
                    self._tell(phase, races[race])
            except BaseException:
                self._runner.cancel()
                threads.shutdown(cancel_futures=True)
                self._runner.resume()
                raise
        if studies:
            self._raced_s += time.monotonic() - began
            self._expected_s += expected
            self._race_pace = self._raced_s / self._expected_s

    def _final_race(self, study: ShapeStudy, places: int) -> RaceResult:
        def may_win(candidate: Candidate) -> bool:
            """An earlier run may have tried a kernel that is now known to be at fault."""
            family = None if self._job.replay else self._scope.families.get(candidate.family)
            return not family or bool(without_faults(family, self._scope.key(study.shape), [candidate]))

        return final_race(study, self._runner, self._plans[study].incumbents, self._scope.fits_table, places, may_win)

    def _tell(self, phase: str, last: ShapeStudy | None = None) -> None:
        subject, left = str(last.shape) if last else "", self._deadline - time.monotonic() if self._deadline else None
        if phase == "racing":
            self._watcher(Progress(phase, len(self.verdicts), len(self._plans), subject))
            return
        done = sum(len(study.outcomes) for study in self._plans)
        to_come = sum(self._trials_to_come(study) for study in self._plans if study not in self.verdicts)
        is_open_ended = self._deadline and not self._job.trials
        self._watcher(
            Progress(phase, done, None if is_open_ended else done + to_come, subject, left if is_open_ended else None)
        )

    def _trials_to_come(self, study: ShapeStudy) -> int:
        return max(self._plans[study].expected_trials - len(study.outcomes), len(study.pending))

    def _call_seconds(self, study: ShapeStudy) -> float:
        return study.best_us / 1e6 if study.best_us else costs.call_seconds(study.shape, self._device)

    def _trial_seconds(self, study: ShapeStudy) -> float:
        return self._plans[study].trial_seconds

    def _race_seconds(self, study: ShapeStudy, places: int) -> float:
        if self._job.replay:
            return costs.REPLAYED_RACE_S
        on_device = costs.race_seconds(study.shape, self._device, places, self._call_seconds(study))
        return on_device / self._runner.devices + self._plans[study].audit_compile_s

    def _proof_seconds(self, study: ShapeStudy) -> float:
        return 0.0 if self._job.replay else costs.proof_seconds(study.shape, self._device, self._call_seconds(study))

    def _finishing_seconds(self, studies: Sequence[ShapeStudy], places: int) -> float:
        return self._race_pace * sum(
            self._race_seconds(study, places) + self._proof_seconds(study) for study in studies
        )

    def _seconds(self, studies: Sequence[ShapeStudy], trials: float = math.inf) -> float:
        """Returns the time to settle, race and verify them, with at most so many trials each."""
        searching = sum(min(self._trials_to_come(study), trials) * self._trial_seconds(study) for study in studies)
        return self._search_pace * searching + self._finishing_seconds(studies, costs.USUAL_FINALISTS)

    def _spare_seconds(self) -> float:
        """Returns what is left once the shapes that are decided have been verified."""
        if not self._deadline:
            return math.inf
        verifying = self._race_pace * sum(map(self._proof_seconds, self.verdicts)) + (
            0 if self._job.replay else costs.PROOF_START_S
        )
        return self._deadline - time.monotonic() - verifying

    def _places(self, wave: Sequence[ShapeStudy]) -> int:
        """Says how many finalists race. A short budget is better spent on trials."""
        budget = self._job.time_budget_s
        return 1 if budget and self._finishing_seconds(wave, SEARCH.finalists) > budget / 3 else SEARCH.finalists
