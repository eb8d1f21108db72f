"""A model's step with and without a directory's tables."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from tuner.core.outcomes import Failed
from tuner.core.shape import Shape
from tuner.core.statistics import mean_of
from tuner.core.table import Key
from tuner.deploy.builds import families_for
from tuner.deploy.fitting import Fit
from tuner.deploy.server import Server
from tuner.deploy.triton_files import configured_with
from tuner.measure.proof import Calls, Configurations, Place, StepQuery, StepTimes
from tuner.ops.family import file_families
from tuner.ops.registry import family_types, op_of
from tuner.runners.verifier import Verifier
from tuner.support.errors import InputError, SetupError
from tuner.tables.comparison import Comparison, StepGain, results_digest
from tuner.tables.manifest import Entry, RunDevice
from tuner.tuning.context import Progress, Watcher
from tuner.tuning.verifying import staged_overlay
from tuner.workload.steps import ServedModel

BATCHES = (1, 4, 16, 64, 256, 1024, 4096, 16384)
_NOT_TUNED = "not tuned for this batch size"


@dataclass(frozen=True)
class TunedModel:
    """This is a model as one engine serves it, beside a directory's results for one device."""

    model: ServedModel
    server: Server
    entries: Mapping[Key, Entry]
    device: RunDevice
    triton: Mapping[str, str] | None  # our files for aiter's Triton GEMMs; None for a step of the tables' layers alone

    def step(self, batch: int) -> tuple[list[Calls], dict[str, str]]:
        """Returns the layers whose kernel the directory chooses, in order; and the others, with the reason."""
        tuned, left_out = [], {}
        for layer in self.model.step(batch):
            if layer.shape is None:
                left_out[layer.name] = layer.reason
            elif not self.keys(layer.shape):
                left_out[layer.name] = _NOT_TUNED
            elif self.triton is None and not op_of(layer.shape).table.is_aiters:
                left_out[layer.name] = "it reads no table of aiter's"
            elif not layer.via_triton:
                tuned.append(Calls(layer.name, layer.count, layer.shape))
            elif configurations := self._configurations(layer.shape, layer.triton_family):
                tuned.append(Calls(layer.name, layer.count, layer.shape, configurations))
            else:
                left_out[layer.name] = "the engine sends it to one of aiter's Triton GEMMs, which was not tuned for it"
        return tuned, left_out

    def _configurations(self, shape: Shape, named: str) -> Configurations:
        """Where the engine's family is not `named`, it is known only if no other does the shape."""
        if self.triton is None or not self.server.tree:
            return None
        families = file_families(families_for(self.device.gfx, self.device.cu_num, self.server.tree))
        called = [family for family in families if family.does(shape) and named in ("", family.name)]
        if len(called) != 1 or not any(called[0].name in self.entries[key].triton for key in self.keys(shape)):
            return None
        before, after = called[0].configured(shape), configured_with(self.triton, called[0], shape)
        return (before, after) if before and after else None

    def keys(self, shape: Shape) -> list[Key]:
        """Returns those of the results that can serve a call, in the order in which aiter looks for them."""
        keys = (Key(self.device.gfx, self.device.cu_num, padded) for padded in shape.lookup_order(self.server.tree))
        return [key for key in keys if key in self.entries]

    def batches(self) -> list[int]:
        """Returns a spread of batch sizes: those at which the fewest layers lack tuning, so that the steps compare."""
        steps = {batch: self.step(batch) for batch in self._spread()}
        gaps = {batch: list(left_out.values()).count(_NOT_TUNED) for batch, (tuned, left_out) in steps.items() if tuned}
        return [batch for batch, count in gaps.items() if count == min(gaps.values())]

    def _spread(self) -> list[int]:
        """Returns the powers of four, or for each the next size that the engine has."""
        wanted, sizes = [batch for batch in BATCHES if batch <= self.model.largest], self.model.sizes
        return sorted({min(size for size in sizes if size >= batch) for batch in wanted}) if sizes else wanted

    def every_batch(self) -> list[int]:
        """Returns the spread, and the largest batch size that each set of rows serves."""
        spread, largest = self._spread(), {}
        own = {key.shape.batch for key in self.entries if key.shape.batch <= self.model.largest}
        for batch in self.model.sizes or sorted({*spread, *own}):
            if rows := tuple(calls.triton or self.keys(calls.shape)[0] for calls in self.step(batch)[0]):
                largest[rows] = batch
        return sorted({*largest.values(), *(batch for batch in spread if self.step(batch)[0])})

    def comparison(self, directory: Path, steps: list[StepGain], faults: Collection[str] = ()) -> Comparison:
        baseline = self.server.described(self.device.gfx.startswith("gfx"))
        digest = results_digest(directory)
        return Comparison(
            self.model.name, self.model.serving, self.device.name, baseline, True, digest, steps, list(faults)
        )


def step_gain(batch: int, times: StepTimes, left_out: Mapping[str, str]) -> StepGain | None:
    """Returns the step as it was measured, or None where none of its layers could be."""
    if not times.layers:
        return None
    unsound = {
        name: f"{'with' if ours else 'without'} the tables: {cause}" for name, (ours, cause) in times.unsound.items()
    }
    saved = mean_of([(old - new) / 1e3 for old, new in zip(times.before_us, times.after_us, strict=True)])
    before_ms, after_ms = fmean(times.before_us) / 1e3, fmean(times.after_us) / 1e3
    return StepGain(
        batch, before_ms, after_ms, times.layers, {**left_out, **unsound}, (saved.low, saved.high), times.timer
    )


def compare_steps(
    directory: Path, fitted: Fit, model: TunedModel, batches: Sequence[int], rounds: int, watcher: Watcher
) -> Comparison:
    assert fitted.tuned.manifest.run
    steps, faults = list[StepGain](), []
    with closing(Verifier(replace(fitted.tuned.manifest.run.settings, seed=0), family_types())) as verifier:
        place = Place(staged_overlay(verifier, fitted.overlay, (model.device.gfx, model.device.cu_num)), 0)
        device, before = verifier.device(place), verifier.staged(model.server.files(fitted.overlay.tables))
        if (device.gfx, device.cu_num) != (model.device.gfx, model.device.cu_num):
            raise InputError(
                f"{directory} was tuned on {model.device.gfx} with {model.device.cu_num} CU, and this is {device}"
            )
        for done, batch in enumerate(batches):
            watcher(Progress("measuring", done, len(batches), f"batch {batch}"))
            layers, left_out = model.step(batch)
            if isinstance(times := verifier.time_step(place, before, StepQuery(layers, rounds)), Failed):
                raise SetupError(f"the step at batch size {batch} could not be measured: {times}")
            faults += [
                f"{name} at batch size {batch}: {cause}" for name, (ours, cause) in times.unsound.items() if ours
            ]
            steps += filter(None, [step_gain(batch, times, left_out)])
    return model.comparison(directory, steps, faults)
