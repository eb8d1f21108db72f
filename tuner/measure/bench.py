"""Validates and times launchers on this process's device."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from random import Random
from statistics import median
from typing import Any

import torch
from torch import Tensor

from tuner.core.candidate import Candidate
from tuner.core.machine import Machine
from tuner.core.outcomes import Measured
from tuner.core.settings import Settings
from tuner.core.shape import Shape, served_extremes
from tuner.core.statistics import CLEARLY_LOST, FIRST_SAMPLES
from tuner.measure.guards import DIRTY_BYTE, NAN_BYTE, run_guarded
from tuner.measure.timing import Call, Clock, NotCapturable, capture, clocks_for, interleave
from tuner.ops.case import Accuracy, Case
from tuner.ops.family import Launcher
from tuner.ops.registry import op_of
from tuner.quant.draw import Draw

_SCREENED = 8  # a glance at a time can be some percent off, and the fastest may be wrong
_MOST_COPIES = 32
_COPIES_BYTES = 2**28
_COPIES_SHARE = 1 / 8  # of the device's memory
_COPIES_FLOPS, _ROUTINGS_FLOPS = 2 * 10**11, 10**12  # of a sample
# The timer's noise counts less in a long sample. So `iters` samples are taken only where they are as short as these.
_TRIAL_SAMPLE_US, _RACE_SAMPLE_US = 100.0, 300.0
_LEAST_ROUNDS = 5  # of a race
_LONG_SAMPLE_US = 1000.0  # in which warming up cannot explain a clear loss


class Wrong(Exception):
    def __init__(self, accuracy: Accuracy, where: str) -> None:
        super().__init__(f"{accuracy.fault} {where}")
        self.rel_err = accuracy.rel_err


class Bench:
    def __init__(self, machine: Machine, settings: Settings) -> None:
        self._machine, self._settings = machine, settings
        self._device = machine.device
        self._cases: OrderedDict[object, Case[Any]] = OrderedDict()

    def prepare(self, shape: Shape, launcher: Launcher) -> None:
        """Makes what a trial of it will be checked against."""
        for wide in (False, True):
            self.case(shape, wide).expected(launcher.arithmetics[0])

    def check(self, shape: Shape, launcher: Launcher) -> Accuracy:
        """Returns the accuracy on both kinds of data. This and all that follow raise Wrong or Trespass."""
        accuracy = _check(self.case(shape), launcher, NAN_BYTE, "on Gaussian data")
        _check(self.case(shape, wide=True), launcher, DIRTY_BYTE, "with wide block scales and dirty buffers")
        return accuracy

    def trial(self, shape: Shape, launcher: Launcher, best_us: float | None = None) -> Measured:
        accuracy = self.check(shape, launcher)
        calls = self.cold_calls(shape, launcher)
        (clock,) = clocks_for([calls], self._device)
        samples = self._trial_samples(clock, len(calls), CLEARLY_LOST * (best_us or math.inf))
        return Measured(samples, accuracy.rel_err or 0.0, accuracy.err_ratio, timer=clock.name)

    def _trial_samples(self, clock: Clock, calls: int, lost_us: float) -> tuple[float, ...]:
        """Takes the fewest samples that show a time above `lost_us`, and else as many as its length calls for."""
        iters, warming = self._settings.iters, self._warm_up([clock])[0]
        if warming and warming[-1] > max(lost_us, _LONG_SAMPLE_US / calls):
            return warming[-1:]
        (samples,) = interleave([clock], min(FIRST_SAMPLES, iters))
        if self._device.kind == "cpu" or min(samples) > lost_us:
            return samples
        wanted = _samples_wanted(iters, _TRIAL_SAMPLE_US, calls * min(samples))
        return samples + interleave([clock], wanted - len(samples))[0]

    def audit(self, shape: Shape, launcher: Launcher) -> None:
        """Makes the further checks that a winner has to pass."""
        case = self._kept(shape, Draw(self._settings.seed + 1, False, self._device.kind))
        _check(case, launcher, DIRTY_BYTE, "on another seed")
        if self._device.kind != "cpu":
            _check_replay(case, launcher, _weight_names(shape))
        del case
        for batch in served_extremes(shape, self._machine.aiter):
            served = self.case(shape.with_batch(batch))
            _check(served, launcher, NAN_BYTE, f"at batch size {batch}, which this row serves too")

    def race(self, shape: Shape, launchers: Sequence[Launcher], parts: bool = True) -> list[Measured]:
        """Times them in turns. With `parts`, those that quantise in a launch of its own are also timed without it."""
        case = self.case(shape)
        accuracies = [_check(case, launcher, NAN_BYTE, "on Gaussian data") for launcher in launchers]
        copies = self._copies(shape)
        ops: list[list[Call]] = [[partial(launcher, *args) for args in copies] for launcher in launchers]
        alone = {}
        for index, launcher in enumerate(launchers):
            if parts and launcher.quantise:
                quantised = launcher.quantise(case.args[0])
                alone[index] = [partial(launcher.run, quantised, *args[1:]) for args in copies]
        clocks = clocks_for([*ops, *alone.values()], self._device)
        self._warm_up(clocks)
        samples = self._rounds(clocks[: len(ops)], len(copies))
        without = dict(zip(alone, interleave(clocks[len(ops) :], FIRST_SAMPLES), strict=True))  # for a row's `us`
        return [
            Measured(
                samples[index],
                accuracy.rel_err or 0.0,
                accuracy.err_ratio,
                timer=clocks[index].name,
                kernel_us=median(without[index]) if index in without else None,
            )
            for index, accuracy in enumerate(accuracies)
        ]

    def screen(
        self, shape: Shape, candidates: Sequence[Candidate], bind: Callable[[Candidate], Launcher], seconds: float
    ) -> list[Candidate]:
        """Returns the fastest few of as many as there is time for, in a seeded order. None of them is checked."""
        copies, times, deadline = self._copies(shape), {}, None
        for candidate in Random(self._settings.seed).sample(candidates, len(candidates)):
            with suppress(RuntimeError):
                launcher = bind(candidate)
                clocks = clocks_for([[partial(launcher, *args) for args in copies]], self._device)
                times[candidate] = min(interleave(clocks, 2)[0])
            deadline = deadline or time.monotonic() + seconds  # the first may have had to build a module
            if time.monotonic() > deadline:
                break
        return sorted(times, key=times.__getitem__)[:_SCREENED]

    def cold_calls(self, shape: Shape, op: Callable[..., Any]) -> list[Call]:
        return [partial(op, *args) for args in self._copies(shape)]

    def case(self, shape: Shape, wide: bool = False) -> Case[Any]:
        return self._kept(shape, Draw(self._settings.seed, wide, self._device.kind))

    def _kept(self, shape: Shape, draw: Draw) -> Case[Any]:
        """A case's reference costs more than a trial, so it is kept until memory runs short."""
        key = (shape, *shape.call_cells().items(), draw)
        if key not in self._cases:
            while self._cases and self._is_crowded():
                self._cases.popitem(last=False)
            self._cases[key] = op_of(shape).case(shape, draw, self._settings)
        self._cases.move_to_end(key)
        return self._cases[key]

    def _is_crowded(self) -> bool:
        if self._device.kind == "cpu":
            return len(self._cases) >= 64
        return torch.cuda.memory_allocated() > self._device.memory / 4

    def _copies(self, shape: Shape) -> list[tuple[Tensor, ...]]:
        case = self.case(shape)
        return [case.args] if self._device.kind == "cpu" else timed_arguments(shape, case, self._device.memory)

    def _rounds(self, clocks: Sequence[Clock], calls: int) -> list[tuple[float, ...]]:
        """Returns a race's samples, of so many calls each."""
        if self._device.kind == "cpu":
            return interleave(clocks, FIRST_SAMPLES)
        most = 2 * self._settings.iters + 1
        samples = interleave(clocks, min(_LEAST_ROUNDS, most))
        wanted = _samples_wanted(most, _RACE_SAMPLE_US, calls * min(map(median, samples)))
        return [first + more for first, more in zip(samples, interleave(clocks, wanted - len(samples[0])), strict=True)]

    def _warm_up(self, clocks: Sequence[Clock]) -> list[tuple[float, ...]]:
        return interleave(clocks, 0 if self._device.kind == "cpu" else self._settings.warmup)


def _samples_wanted(most: int, short_us: float, sample_us: float) -> int:
    return min(int(most * short_us / sample_us), most)


def timed_arguments(shape: Shape, case: Case[Any], memory: int) -> list[tuple[Tensor, ...]]:
    """Returns the arguments of a sample's calls. Each has weights at another address, and so finds them cold.

    Weights that are too large to copy so often are many times larger than any cache.
    """
    weights, flops = _weight_names(shape), shape.work().flops
    size = sum(case.operands[name].nbytes for name in weights)
    routings = [{}, *case.further_routings][: max(_ROUTINGS_FLOPS // flops, 1)]
    count = max(min(_MOST_COPIES, _COPIES_BYTES // size, _COPIES_FLOPS // flops), len(routings))
    clones = min(count, int(_COPIES_SHARE * memory) // size) - 1
    copies = [{}, *({name: case.operands[name].clone() for name in weights} for _ in range(clones))]
    calls = islice(zip(cycle(copies), cycle(routings)), count)
    return [tuple((case.operands | copy | routing).values()) for copy, routing in calls]


def _check(case: Case[Any], launcher: Launcher, fill: int, where: str) -> Accuracy:
    accuracy = case.judge(run_guarded(launcher, case.args, fill), launcher.arithmetics)
    if accuracy.fault:
        raise Wrong(accuracy, where)
    return accuracy


def _weight_names(shape: Shape) -> set[str]:
    return {operand.name for operand in op_of(shape).operands(shape) if operand.is_weight}


def _check_replay(case: Case[Any], launcher: Launcher, weights: set[str]) -> None:
    """Captures on other inputs, so that a kernel which bakes them into the graph is found out."""
    inputs = {
        name: tensor.flip(list(range(tensor.dim()))) for name, tensor in case.operands.items() if name not in weights
    }
    args = (case.operands | inputs).values()
    try:
        graph, out = capture([partial(launcher, *args)])
    except NotCapturable:
        return
    graph.replay()
    for name, tensor in inputs.items():
        tensor.copy_(case.operands[name])
    out.fill_(torch.nan)
    graph.replay()
    if (accuracy := case.judge(out, launcher.arithmetics)).fault:
        raise Wrong(accuracy, "after graph replay")
