"""Clocks: each takes samples of one op, in microseconds a call. When to stop is up to the caller."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from statistics import median
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch._C._autograd import DeviceType

from tuner.core.machine import Device
from tuner.measure.interface import TimerCheck

Call = Callable[[], Any]

# Those on which a capture has failed. HIP leaves such a stream invalid, and torch hands its few streams out again and
# again, so a worker that has one finishes its call on another, and is then replaced.
spoilt_streams: list[torch.cuda.Stream] = []


class Clock(Protocol):
    name: ClassVar[str]

    def start(self) -> Callable[[], float]:
        """Begin a sample, and return a function that waits for it."""


class NotCapturable(Exception):
    pass


def capture(calls: Sequence[Call]) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Returns the graph, and where its last call leaves the result."""
    graph, stream, pool = torch.cuda.CUDAGraph(), _capture_stream(), torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for call in calls:  # what a launcher sets up once must not get into the graph
            out = call()
        stream.synchronize()
        try:
            graph.capture_begin(pool)
            try:
                for call in calls:
                    out = call()
            finally:
                graph.capture_end()
        except RuntimeError as error:
            # torch leaves its allocator capturing, and then cannot free its cache.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            spoilt_streams.append(stream)
            _capture_stream.cache_clear()
            raise NotCapturable from error
    return graph, out


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@cache
def _ballast(size: int) -> Tensor:
    return torch.ones(size // 4, device="cuda")


def flush(device: Device) -> None:
    # Reading, since a write would leave dirty lines for the op to pay for. It also keeps the GPU busy
    # while the host queues the sample.
    _ballast(max(4 * device.cache, 2**28)).sum()


class GraphClock:
    """Events around one replay of a graph that holds all the calls. No host time gets in."""

    name: ClassVar[str] = "graph"

    def __init__(self, calls: Sequence[Call], device: Device) -> None:
        self._graph, _ = capture(calls)
        self._calls, self._device = len(calls), device

    def start(self) -> Callable[[], float]:
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush(self._device)
        begin.record()
        self._graph.replay()
        end.record()

        def finish() -> float:
            end.synchronize()
            return float(1e3 * begin.elapsed_time(end) / self._calls)

        return finish


class ProfilerClock:
    """Takes the device time of the calls' kernels, for ops that cannot be captured."""

    name: ClassVar[str] = "profiler"

    def __init__(self, calls: Sequence[Call], device: Device) -> None:
        self._calls, self._device = calls, device

    def start(self) -> Callable[[], float]:
        flush(self._device)
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for call in self._calls:
                call()
            torch.cuda.synchronize()
        total = sum(event.device_time for event in profile.events() or () if event.device_type == DeviceType.CUDA)
        if not total:
            raise RuntimeError("the op cannot be captured in a graph, and the profiler saw none of its kernels")
        return lambda: float(total / len(self._calls))


class WallClock:
    """Times calls on the CPU, where one returns when it is done."""

    name: ClassVar[str] = "wall"

    def __init__(self, calls: Sequence[Call], device: Device) -> None:
        self._call = calls[0]

    def start(self) -> Callable[[], float]:
        begin = time.perf_counter()
        self._call()
        elapsed = 1e6 * (time.perf_counter() - begin)
        return lambda: elapsed


def clocks_for(ops: Sequence[Sequence[Call]], device: Device) -> list[Clock]:
    """Clocks of one kind, so that their figures compare."""
    if device.kind == "cpu":
        return [WallClock(calls, device) for calls in ops]
    try:
        return [GraphClock(calls, device) for calls in ops]
    except NotCapturable:
        return [ProfilerClock(calls, device) for calls in ops]


def interleave(clocks: Sequence[Clock], rounds: int) -> list[tuple[float, ...]]:
    """Returns a sample from each clock in every round. The order rotates, so that drift favours none."""
    started: list[list[Callable[[], float]]] = [[] for _ in clocks]
    for round_number in range(rounds):
        for turn in range(len(clocks)):
            index = (round_number + turn) % len(clocks)
            started[index].append(clocks[index].start())
    return [tuple(round(finish(), 4) for finish in samples) for samples in started]


def check_clocks(device: Device) -> list[TimerCheck]:
    """Times one load with each clock of the device, and with the host's time of day around many calls."""
    clocks: list[Clock]
    if device.kind == "cpu":
        calls: list[Call] = [partial(time.sleep, 0.1)]
        clocks = [WallClock(calls, device)]
    else:
        # Long enough to hide its launch, and too large for any cache, so that cold and warm calls take alike.
        calls = [torch.ones(2**29, device="cuda").sum] * 16
        clocks = [GraphClock(calls, device), ProfilerClock(calls, device)]

    def by_the_host() -> float:
        begin = time.time()
        outs = [call() for call in calls]
        if device.kind != "cpu":
            outs[-1].item()
        return 1e6 * (time.time() - begin) / len(calls)

    samples, host_us = interleave(clocks, 3), median(by_the_host() for _ in range(3))
    return [TimerCheck(clock.name, median(taken), host_us) for clock, taken in zip(clocks, samples, strict=True)]
