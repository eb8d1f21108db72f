"""What runs in the fresh process of `compare`."""

import os
from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import Any

from tuner.compare.measuring import Sides, StepCalls, StepTimes
from tuner.compare.steps import TunedLayer
from tuner.measure.bench import Wrong
from tuner.measure.device_worker import DeviceWorker
from tuner.measure.timing import Call, clocks_for, interleave
from tuner.ops.family import Launcher
from tuner.ops.registry import forget_tables
from tuner.outcomes import Failed
from tuner.runtime.router import Router
from tuner.shape import Shape
from tuner.store.comparison import LayerGain

_SIDES = (False, True)
_LAYER_ROUNDS, _LEAST_ROUNDS = 9, 3
_MOST_S = 5.0  # for the rounds of one step


class StepTimer(DeviceWorker, StepCalls):
    """Times both sides on the same tensors. aiter follows one set of tables at a time, so the sides take turns."""

    _side: bool | None = None

    def time_step(self, layers: Sequence[TunedLayer], sides: Sides, rounds: int) -> StepTimes | Failed:
        self._sides, self._side = sides, None
        self._routers = {side: Router(self.machine, self.families, sides[side], detours=False) for side in _SIDES}
        self._launchers: dict[tuple[bool, Shape], Launcher] = {}
        return self.contained(lambda: self._time(layers, rounds))

    def _time(self, layers: Sequence[TunedLayer], rounds: int) -> StepTimes:
        failures = {shape: self._failure(shape) for shape in dict.fromkeys(layer.shape for layer in layers)}
        unsound = {layer.name: failure for layer in layers if (failure := failures[layer.shape])}
        layers = [layer for layer in layers if not failures[layer.shape]]
        if not layers:
            return StepTimes([], [], [], unsound)
        calls = {
            shape: self.bench.cold_calls(shape, partial(self._launch, shape))
            for shape in {layer.shape for layer in layers}
        }
        alone = {
            shape: [median(samples) / len(copies) for samples in self._race(copies, _LAYER_ROUNDS)[1]]
            for shape, copies in calls.items()
        }
        # Block after block, as a model runs them, each time on the next copy of the weights.
        blocks = range(max(layer.calls for layer in layers))
        step = [
            calls[layer.shape][block % len(calls[layer.shape])]
            for block in blocks
            for layer in layers
            if block < layer.calls
        ]
        gains = [LayerGain(layer.name, layer.calls, str(layer.shape), *alone[layer.shape]) for layer in layers]
        step_s = sum(gain.count * (gain.before_us + gain.after_us) for gain in gains) / 1e6
        timer, (before, after) = self._race(step, min(rounds, max(int(_MOST_S / step_s), _LEAST_ROUNDS)))
        return StepTimes(gains, before, after, unsound, timer)

    def _failure(self, shape: Shape) -> tuple[bool, str] | None:
        """The side on which the shape is wrong or raises, and how. That with env.sh matters more."""
        for side in reversed(_SIDES):
            self._enter(side)
            router = self._routers[side]
            try:
                self._launchers[side, shape] = router.bind(shape, router.tuned(shape)[0])
                self.bench.check(shape, self._launchers[side, shape])
            except (Wrong, LookupError, RuntimeError) as error:
                return side, f"wrong: {error}" if isinstance(error, Wrong) else str(error).partition("\n")[0]
        return None

    def _race(self, calls: Sequence[Call], rounds: int) -> tuple[str, list[tuple[float, ...]]]:
        """The timer, and each side's times for all the calls together. The first round is left out."""
        clocks = clocks_for([[partial(self._run, side, calls)] for side in _SIDES], self.machine.device)
        return clocks[0].name, [samples[1:] for samples in interleave(clocks, rounds + 1)]

    def _run(self, side: bool, calls: Sequence[Call]) -> None:
        self._enter(side)
        for call in calls:
            call()

    def _launch(self, shape: Shape, *args: Any) -> Any:
        return self._launchers[bool(self._side), shape](*args)

    def _enter(self, side: bool) -> None:
        if side is not self._side:
            for name in self._sides[not side].keys() - self._sides[side].keys():
                os.environ.pop(name, None)
            os.environ.update(self._sides[side])
            forget_tables()
            self._side = side
