"""Times a step of a model with and without our tables, in the fresh process."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean, median
from typing import Any, NamedTuple

from tuner.core.shape import Shape
from tuner.core.statistics import LEAST_SAVING, mean_of
from tuner.measure.bench import Bench, Wrong
from tuner.measure.proof import Calls, Configurations, StepQuery, StepTimes
from tuner.measure.timing import Call, Clock, clocks_for, interleave
from tuner.ops.family import Launcher
from tuner.runtime.router import Router
from tuner.tables.comparison import LayerGain

_SIDES = (False, True)  # whether our tables are in force
_LAYER_ROUNDS, _FIRST_ROUNDS, _LEAST_ROUNDS = 9, 5, 3
_MOST_S, _MOST_CHECK_S = 5.0, 0.5  # for the rounds of one step

Variables = Mapping[str, str]
Samples = list[tuple[float, ...]]  # of each side


class _Site(NamedTuple):
    """Layers that are alike in this run the same kernels on the same tensors."""

    shape: Shape
    triton: Configurations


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
        self._launchers: dict[tuple[bool, _Site], Launcher] = {}
        self._side = False

    def time(self, query: StepQuery) -> StepTimes:
        sites = list(dict.fromkeys(map(_site, query.layers)))
        failures = {site: failure for side in _SIDES for site in sites if (failure := self._bind(side, site, query))}
        unsound = {layer.name: failures[_site(layer)] for layer in query.layers if _site(layer) in failures}
        if not (layers := [layer for layer in query.layers if _site(layer) not in failures]):
            return StepTimes([], [], [], unsound)
        calls = {s: self._bench.cold_calls(s.shape, partial(self._launch, s)) for s in sites if s not in failures}
        differs = [len({*(s.triton or (router.choice(s.shape) for router in self._routers))}) > 1 for s in calls]
        groups = list(calls.values())
        if query.is_whole:
            groups.append(_in_order(layers, calls))
            differs.append(any(differs))
        clocks = self._clocks(groups, differs)

        rounds = _FIRST_ROUNDS if query.is_check else _LAYER_ROUNDS
        alone = {site: _race(pair, rounds, len(calls[site])) for site, pair in zip(calls, clocks, strict=False)}
        gains = [self._gain(layer, alone[_site(layer)]) for layer in layers]
        if not query.is_whole:
            before, after = (
                [sum(layer.times * alone[_site(layer)][side][r] for layer in layers) for r in range(rounds)]
                for side in _SIDES
            )
            return StepTimes(gains, before, after, unsound, "summed")
        step_s = sum(gain.count * (gain.before_us + gain.after_us) for gain in gains) / 1e6
        most = min(query.rounds, max(int((_MOST_CHECK_S if query.is_check else _MOST_S) / step_s), _LEAST_ROUNDS))
        samples = _race(clocks[-1], _FIRST_ROUNDS if query.is_check else most)
        if query.is_check and most > _FIRST_ROUNDS and not _is_clear(*samples):
            samples = [a + b for a, b in zip(samples, _race(clocks[-1], most - _FIRST_ROUNDS), strict=True)]
        return StepTimes(gains, samples[0], samples[1], unsound, clocks[-1][0].name)

    def _gain(self, layer: Calls, alone: Samples) -> LayerGain:
        old, new = layer.triton or (router.kernel(layer.shape) for router in self._routers)
        before_us, after_us = map(median, alone)
        return LayerGain(layer.name, layer.times, str(layer.shape), before_us, after_us, (str(old), str(new)))

    def _bind(self, side: bool, site: _Site, query: StepQuery) -> tuple[bool, str] | None:
        """Says how the layer is wrong or raises on this side, if it does."""
        self._switch(side)
        router, shape = self._routers[side], site.shape
        try:
            candidate = site.triton[side] if site.triton else router.tuned(shape)[0]
            launcher = self._launchers[side, site] = router.bind(shape, candidate)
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

    def _launch(self, site: _Site, *args: Any) -> Any:
        return self._launchers[self._side, site](*args)


def _site(layer: Calls) -> _Site:
    return _Site(layer.shape, layer.triton)


def _in_order(layers: Sequence[Calls], calls: Mapping[_Site, Sequence[Call]]) -> list[Call]:
    """Orders the calls block after block, as a model runs them, each time on the next copy of the weights."""
    blocks, copies = range(max(layer.times for layer in layers)), [(one.times, calls[_site(one)]) for one in layers]
    return [own[block % len(own)] for block in blocks for times, own in copies if block < times]


def _race(clocks: Sequence[Clock], rounds: int, calls: int = 1) -> Samples:
    """Returns each side's times for one call. A first round is left out."""
    samples = [tuple(us / calls for us in taken[1:]) for taken in interleave(clocks, rounds + 1)]
    return [samples[0], samples[-1]]


def _is_clear(before: Sequence[float], after: Sequence[float]) -> bool:
    saved = mean_of([old - new for old, new in zip(before, after, strict=True)])
    return not saved.low < LEAST_SAVING * fmean(before) < saved.high
