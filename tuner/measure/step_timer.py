"""Times a step of a model with and without our tables, in the fresh process."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean, median
from typing import Any

from tuner.core.shape import Shape
from tuner.core.statistics import LEAST_SAVING, mean_of
from tuner.measure.bench import Bench, Wrong
from tuner.measure.proof import Calls, StepQuery, StepTimes
from tuner.measure.timing import Call, Clock, clocks_for, interleave
from tuner.ops.family import Launcher
from tuner.runtime.router import Router
from tuner.tables.comparison import LayerGain

_SIDES = (False, True)  # whether our tables are in force
_LAYER_ROUNDS, _FIRST_ROUNDS, _LEAST_ROUNDS = 9, 5, 3
_MOST_S, _MOST_CHECK_S = 5.0, 0.5  # for the rounds of one step

Variables = Mapping[str, str]
Samples = list[tuple[float, ...]]  # of each side


class StepTimer:
    """Both sides run on the same tensors. aiter follows one set of tables at a time, so they take turns."""

    def __init__(
        self,
        bench: Bench,
        router: Callable[[Variables], Router],
        enter: Callable[[Variables], None],
        sides: Sequence[Variables],
    ) -> None:
        self._bench, self._enter, self._sides = bench, enter, sides
        self._routers = [router(variables) for variables in sides]
        self._launchers: dict[tuple[bool, Shape], Launcher] = {}
        self._side = False

    def time(self, query: StepQuery) -> StepTimes:
        shapes = list(dict.fromkeys(layer.shape for layer in query.layers))
        failures = {
            shape: failure for side in _SIDES for shape in shapes if (failure := self._bind(side, shape, query))
        }
        unsound = {layer.name: failures[layer.shape] for layer in query.layers if layer.shape in failures}
        if not (layers := [layer for layer in query.layers if layer.shape not in failures]):
            return StepTimes([], [], [], unsound)
        calls = {s: self._bench.cold_calls(s, partial(self._launch, s)) for s in shapes if s not in failures}
        differs = [self._routers[0].choice(shape) != self._routers[1].choice(shape) for shape in calls]
        groups = list(calls.values())
        if query.is_whole:
            groups.append(_in_order(layers, calls))
            differs.append(any(differs))
        clocks = self._clocks(groups, differs)

        rounds = _FIRST_ROUNDS if query.is_check else _LAYER_ROUNDS
        alone = {shape: _race(pair, rounds, len(calls[shape])) for shape, pair in zip(calls, clocks, strict=False)}
        gains = [LayerGain(name, times, str(shape), *map(median, alone[shape])) for name, times, shape in layers]
        if not query.is_whole:
            before, after = (
                [sum(n * alone[s][side][r] for _, n, s in layers) for r in range(rounds)] for side in _SIDES
            )
            return StepTimes(gains, before, after, unsound, "summed")
        step_s = sum(gain.count * (gain.before_us + gain.after_us) for gain in gains) / 1e6
        most = min(query.rounds, max(int((_MOST_CHECK_S if query.is_check else _MOST_S) / step_s), _LEAST_ROUNDS))
        samples = _race(clocks[-1], _FIRST_ROUNDS if query.is_check else most)
        if query.is_check and most > _FIRST_ROUNDS and not _is_clear(*samples):
            samples = [a + b for a, b in zip(samples, _race(clocks[-1], most - _FIRST_ROUNDS), strict=True)]
        return StepTimes(gains, samples[0], samples[1], unsound, clocks[-1][0].name)

    def _bind(self, side: bool, shape: Shape, query: StepQuery) -> tuple[bool, str] | None:
        """Says how the shape is wrong or raises on this side, if it does."""
        self._switch(side)
        router = self._routers[side]
        try:
            launcher = self._launchers[side, shape] = router.bind(shape, router.tuned(shape)[0])
            if query.is_check:
                launcher(*self._bench.case(shape).args)
            else:
                self._bench.check(shape, launcher)
        except (Wrong, LookupError, RuntimeError) as error:
            return side, f"wrong: {error}" if isinstance(error, Wrong) else str(error).partition("\n")[0]
        return None

    def _clocks(self, groups: Sequence[Sequence[Call]], differs: Sequence[bool]) -> list[list[Clock]]:
        """Returns a clock for each side of each group of calls; only one, where both sides launch the same."""
        places = [
            (side, index) for side in reversed(_SIDES) for index in range(len(groups)) if differs[index] or not side
        ]
        ops = [[partial(self._run, side, groups[index])] for side, index in places]
        made = dict(zip(places, clocks_for(ops, self._routers[0].machine.device), strict=True))
        return [[made[side, index] for side in _SIDES if (side, index) in made] for index in range(len(groups))]

    def _run(self, side: bool, calls: Sequence[Call]) -> None:
        self._switch(side)
        for call in calls:
            call()

    def _switch(self, side: bool) -> None:
        self._enter(self._sides[side])
        self._side = side

    def _launch(self, shape: Shape, *args: Any) -> Any:
        return self._launchers[self._side, shape](*args)


def _in_order(layers: Sequence[Calls], calls: Mapping[Shape, Sequence[Call]]) -> list[Call]:
    """Orders the calls block after block, as a model runs them, each time on the next copy of the weights."""
    blocks = range(max(layer.times for layer in layers))
    return [calls[shape][block % len(calls[shape])] for block in blocks for _, times, shape in layers if block < times]


def _race(clocks: Sequence[Clock], rounds: int, calls: int = 1) -> Samples:
    """Returns each side's times for one call. A first round is left out."""
    samples = [tuple(us / calls for us in taken[1:]) for taken in interleave(clocks, rounds + 1)]
    return [samples[0], samples[-1]]


def _is_clear(before: Sequence[float], after: Sequence[float]) -> bool:
    saved = mean_of([old - new for old, new in zip(before, after, strict=True)])
    return not saved.low < LEAST_SAVING * fmean(before) < saved.high
