"""Measures a model's steps in a fresh process, before and after env.sh."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from statistics import fmean
from threading import Event
from typing import NamedTuple, Protocol

from tuner.compare.command import environments
from tuner.compare.paired import mean_of
from tuner.compare.steps import TunedLayer, TunedModel
from tuner.errors import InputError, SetupError
from tuner.measure.interface import Description
from tuner.ops.registry import family_types
from tuner.outcomes import Failed
from tuner.settings import Settings
from tuner.store.comparison import Comparison, LayerGain, StepGain
from tuner.tuning.progress import Step, Watcher
from tuner.worker import LazyFactory, Worker

Sides = Mapping[bool, Mapping[str, str]]  # the variables without env.sh (False), and with it


class StepTimes(NamedTuple):
    layers: list[LayerGain]
    before_us: Sequence[float]  # of the whole step, one for each round
    after_us: Sequence[float]
    unsound: dict[str, tuple[bool, str]]  # layers that are wrong or raise: whether with env.sh, and how
    timer: str = ""


class StepCalls(Protocol):
    def describe(self) -> Description: ...

    def time_step(self, layers: Sequence[TunedLayer], sides: Sides, rounds: int) -> StepTimes | Failed: ...


def measure(model: TunedModel, batches: Sequence[int], settings: Settings, rounds: int, watcher: Watcher) -> Comparison:
    sides = environments(model.directory)
    factory = partial(LazyFactory("tuner.compare.timer", "StepTimer"), family_types(), settings, 0)
    steps, faults = [], []
    with closing(Worker[StepCalls](factory, sides[False], Event())) as worker:
        found = worker.call(settings.timeout_s, StepCalls.describe)
        if isinstance(found, Failed):
            raise SetupError(f"the device could not be opened: {found.detail}")
        device = found.machine.device
        if (device.gfx, device.cu_num) != (model.device.gfx, model.device.cu_num):
            raise InputError(
                f"{model.directory} was tuned on {model.device.gfx} with {model.device.cu_num} CU, and this is {device}"
            )
        for done, batch in enumerate(batches):
            watcher(Step("measuring", done, len(batches), f"batch {batch}"))
            layers, left_out = model.step(batch)
            times = worker.call(len(layers) * settings.timeout_s, StepCalls.time_step, layers, sides, rounds)
            if isinstance(times, Failed):
                raise SetupError(f"the step at batch size {batch} could not be measured: {times}")
            for name, (is_tuned, cause) in times.unsound.items():
                left_out[name] = f"{'with' if is_tuned else 'without'} env.sh: {cause}"
                if is_tuned:
                    faults.append(f"{name} at batch size {batch}: {cause}")
            if times.layers:
                saved = mean_of([(old - new) / 1e3 for old, new in zip(times.before_us, times.after_us, strict=True)])
                before_ms, after_ms = fmean(times.before_us) / 1e3, fmean(times.after_us) / 1e3
                steps.append(
                    StepGain(batch, before_ms, after_ms, times.layers, left_out, (saved.low, saved.high), times.timer)
                )
    return model.comparison(steps, is_measured=True, faults=faults)
