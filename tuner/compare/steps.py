"""The layers of a model's step that a directory has tuned, and what they save by the final races."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from typing_extensions import Self

from tuner.aiter.tree import AiterTree
from tuner.machine import Device
from tuner.models.config import Serving
from tuner.models.engines import RULES
from tuner.shape import Shape
from tuner.sources.models import model_name, model_step
from tuner.store.comparison import Comparison, LayerGain, StepGain, read_comparison, results_digest, write_comparison
from tuner.store.directory import Tuned
from tuner.store.manifest import Entry, Manifest, RunDevice, RunRecord
from tuner.tables.table import Key
from tuner.tuning.baseline import variables_before

BATCHES = (1, 4, 16, 64, 256, 1024, 4096, 16384)
_NOT_TUNED = "not tuned for this batch size"


class TunedLayer(NamedTuple):
    name: str
    calls: int  # in one step
    shape: Shape
    entry: Entry


@dataclass(frozen=True)
class TunedModel:
    """A model as it is served, beside a directory's results for one device."""

    path: Path
    serving: Serving
    tree: AiterTree | None
    directory: Path
    entries: Mapping[Key, Entry]
    run: RunRecord

    @classmethod
    def of(cls, path: Path, serving: Serving, directory: Path, manifest: Manifest) -> Self | None:
        """None unless the directory holds the results of a live run."""
        if not manifest.run or manifest.run.mode != "live":
            return None
        return cls(path, serving, AiterTree.installed(), directory, manifest.entries, manifest.run)

    @property
    def device(self) -> RunDevice:
        return self.run.device

    def step(self, batch: int) -> tuple[list[TunedLayer], dict[str, str]]:
        """The layers whose kernel env.sh chooses, in order; and the others, with the reason."""
        tuned, left_out = [], {}
        device = Device(self.device.gfx, self.device.cu_num)
        serving = replace(self.serving, device=device) if device.is_amd else self.serving
        for layer in model_step(self.path, serving, batch, self.tree):
            if layer.shape is None:
                left_out[layer.name] = layer.reason
            elif layer.via_triton:
                left_out[layer.name] = "the engine sends it to aiter's Triton GEMM, which only install-triton changes"
            elif entry := self._entry(layer.shape):
                tuned.append(TunedLayer(layer.name, layer.count, layer.shape, entry))
            else:
                left_out[layer.name] = _NOT_TUNED
        return tuned, left_out

    def _entry(self, shape: Shape) -> Entry | None:
        keys = (Key(self.device.gfx, self.device.cu_num, padded) for padded in shape.lookup_order(self.tree))
        return next(filter(None, map(self.entries.get, keys)), None)

    def batches(self) -> list[int]:
        """A spread of batch sizes: those at which the fewest layers lack tuning, so that the steps compare."""
        steps = {batch: self.step(batch) for batch in BATCHES if batch <= self.serving.max_tokens}
        gaps = {batch: list(left_out.values()).count(_NOT_TUNED) for batch, (tuned, left_out) in steps.items() if tuned}
        return [batch for batch, count in gaps.items() if count == min(gaps.values())]

    def comparison(self, steps: list[StepGain], is_measured: bool, faults: list[str]) -> Comparison:
        named = variables_before(self.directory)
        if named:
            baseline = f"the tables of {', '.join(named)}"
        else:
            baseline = "aiter's stock and model rows" if self.device.gfx.startswith("gfx") else "the default kernels"
        serving = f"{RULES[self.serving.engines[0]].label}, TP{self.serving.tp}" + (
            f", EP{self.serving.ep}" if self.serving.ep > 1 else ""
        )
        digest = results_digest(self.directory)
        return Comparison(
            model_name(self.path), serving, self.device.name, baseline, is_measured, digest, steps, faults
        )


def estimate(model: TunedModel) -> Comparison:
    """Each step as the sum of its layers' times in their final races. Only verified layers count."""
    steps = []
    for batch in model.batches():
        layers, left_out = model.step(batch)
        gains = []
        for name, calls, shape, entry in layers:
            if entry.gain and entry.is_verified:
                gains.append(LayerGain(name, calls, str(shape), entry.gain.before_us, entry.gain.after_us))
            else:
                left_out[name] = "what ran before could not be timed" if entry.is_verified else "not verified"
        if gains:
            before_ms = sum(gain.count * gain.before_us for gain in gains) / 1e3
            steps.append(StepGain(batch, before_ms, before_ms - sum(gain.saved_ms for gain in gains), gains, left_out))
    return model.comparison(steps, is_measured=False, faults=[])


def record_estimate(path: Path, serving: Serving, directory: Path) -> Comparison | None:
    """Estimates the steps of a model that has just been tuned, and stores that, unless `compare` knows better."""
    model = TunedModel.of(path, serving, directory, Tuned.read(directory).manifest)
    if not model or not (found := estimate(model)).steps:
        return None
    stored = read_comparison(directory)
    if stored and (stored.model, stored.serving) == (found.model, found.serving):
        return stored
    write_comparison(directory, found)
    return found
