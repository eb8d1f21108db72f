"""Decides which results ship: each row is proven in a fresh process, and then no step of the model may be slower."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tuner.core.outcomes import Failed, Fault
from tuner.core.statistics import LEAST_SAVING
from tuner.core.table import Key
from tuner.deploy.overlay import Overlay, make_overlay
from tuner.deploy.triton_files import layer_files
from tuner.measure.proof import Calls, Proof, StepQuery, StepTimes, claims_of
from tuner.tables.comparison import StepGain
from tuner.tables.directory import Tuned
from tuner.tables.manifest import CUT_OFF, Status
from tuner.tuning.building import build_modules, lacking_modules
from tuner.tuning.context import Progress, Run
from tuner.tuning.results import Result, Results, applied, held_back, stored_result
from tuner.tuning.steps import TunedModel, step_gain
from tuner.workload.steps import ServedModel, served_models

_ROUNDS = 30
# A longer step is the sum of its layers, since a kernel that runs for so long hardly feels the one before it.
_LONGEST_WHOLE_US = 50_000


class ModelSteps(NamedTuple):
    """These are a model's steps, as they are with the rows that stay."""

    model: TunedModel
    gains: list[StepGain]


def prove(run: Run, results: Results) -> tuple[Results, ModelSteps | None]:
    """Holds back each result that is not proven or that slows a step. A replay has nothing to prove."""
    if run.job.replay or not any(result.ships for result in results.values()):
        return results, None
    while True:
        proven, steps = _prove_once(run, build_modules(run, results))
        # A module that goes by shapes would still launch the kernel of a row that was held back.
        if _shipping(proven) == _shipping(results) or not lacking_modules(run, proven):
            return proven, steps
        results = proven


def _shipping(results: Results) -> set[Key]:
    return {key for key, result in results.items() if result.ships}


def _prove_once(run: Run, results: Results) -> tuple[Results, ModelSteps | None]:
    run.watcher(Progress("verifying"))
    try:
        results = _prove_rows(run, results)
        served = served_models(run.workload, run.server, run.runner.machine.device)
        if not served:
            return results, None
        check = StepCheck(run, results)
        measured = check.run(served)
        return check.results, next((steps for steps in measured if steps.gains), None)
    finally:
        run.runner.end_proofs()


def _prove_rows(run: Run, results: Results) -> Results:
    """Holds back the results that the overlay would refuse, or that fail under it."""
    proposed, server, runner = applied(run, results.values()), run.server, run.runner
    overlay, results = make_overlay(proposed, server), dict(results)
    for key, (cause, status) in overlay.left_out.items():
        if key in results and results[key].ships:
            results[key] = held_back(results[key], status, cause)
    device = runner.machine.device
    if ours := overlay.builds.contents((device.gfx, device.cu_num)):
        runner.load_modules(ours)
    claims, proofs = claims_of(proposed, _shipping(results)), dict[Key, list[Proof]]()
    for proof in runner.prove(overlay.files(), claims) if claims else ():
        proofs.setdefault(proof.key, []).append(proof)
    for key in {claim.key for claim in claims}:
        entry, own = results[key].entry, proofs.get(key, [])
        assert entry
        entry = replace(entry, before={name: steps for proof in own for name, steps in proof.before.items()})
        result = results[key] = replace(results[key], entry=entry, proofs=own)
        if cause := max(proof.objection for proof in result.proofs) if result.proofs else CUT_OFF:
            results[key] = held_back(result, Status.UNPROVEN, cause)
    return results


class _Deployed(NamedTuple):
    """This is what a server gets."""

    tables: dict[str, str]  # see Overlay.files
    triton: dict[str, str]  # see layer_files


class StepCheck:
    """Times each step of some models before and after, and withdraws rows until none is slower."""

    def __init__(self, run: Run, results: Results) -> None:
        self.results, self._applied = dict(results), partial(applied, run)
        self._runner, self._watcher, self._server, self._device = run.runner, run.watcher, run.server, run.record.device
        self._proven, self._tuned = results, applied(run, results.values())
        self._before = run.server.files(self._tuned.tables)
        overlay = make_overlay(self._tuned, run.server)
        self._left_out = overlay.left_out
        self._after = {frozenset[Key](): self._deployed(self._tuned, overlay)}
        self._measured: dict[object, StepGain | Failed | None] = {}

    def run(self, served: Sequence[ServedModel]) -> list[ModelSteps]:
        """Returns each model's steps, as they are with the rows that stay."""
        withdrawn: frozenset[Key] = frozenset()
        triton = self._files(withdrawn).triton
        models = [TunedModel(one, self._server, self._tuned.manifest.entries, self._device, triton) for one in served]
        # A server can get the tables without the Triton files or the engine's, whose gain must not hide a loss.
        has_files = triton or any(table.rows for op, table in self._tuned.tables.items() if not op.table.is_aiters)
        tables_alone = [replace(model, triton=None) for model in models if has_files]
        steps = [(model, batch) for model in (*tables_alone, *models) for batch in model.every_batch()]
        done = 0
        while done < len(steps):
            model, batch = steps[done]
            self._watcher(Progress("timing steps", done, len(steps), f"batch {batch}"))
            step = self._time(model, batch, withdrawn)
            is_fine = step is None or (isinstance(step, StepGain) and _is_no_slower(step))
            if is_fine or not (keys := self._changed(model, batch, withdrawn)):
                done += 1
                continue
            if isinstance(step, StepGain):
                culprits = [max(keys, key=lambda key: _saving(self._time(model, batch, withdrawn | {key})))]
                status, cause = Status.WITHDRAWN, f"with it, the step at batch size {batch} {_verdict(step)}"
            else:
                culprits, status = keys, Status.UNPROVEN
                cause = f"the step at batch size {batch} could not be timed: {step}"
            self.results |= {key: held_back(self._result(key), status, cause) for key in culprits}
            withdrawn, done = withdrawn.union(culprits), 0  # a row serves several batch sizes
        found = ([self._time(model, batch, withdrawn) for other, batch in steps if other is model] for model in models)
        gains = ([step for step in measured if isinstance(step, StepGain)] for measured in found)
        return list(map(ModelSteps, models, gains))

    def _result(self, key: Key) -> Result:
        result = self._proven.get(key)
        return result if result and result.ships else stored_result(self._tuned, key)

    def _serving(self, model: TunedModel, layer: Calls, withdrawn: frozenset[Key]) -> list[Key]:
        """Returns the results that decide what the layer runs: those up to the first that has a row."""
        keys = []
        for key in model.keys(layer.shape):
            if key in self._tuned.routes and key not in withdrawn and key not in self._left_out:
                keys.append(key)
                if self._result(key).row:
                    break
        return keys

    def _changed(self, model: TunedModel, batch: int, withdrawn: frozenset[Key]) -> list[Key]:
        """Returns the results in this step that can be withdrawn, which excludes those that only confirm a
        user's row.
        """
        layers = self._layers(model, batch, withdrawn)[0]
        keys = dict.fromkeys(key for one in layers if not one.triton for key in self._serving(model, one, withdrawn))
        without = self._applied(held_back(self._result(key), Status.WITHDRAWN, "") for key in keys)
        configuring = (key for layer in layers for key in self._configuring(layer) if key not in withdrawn)
        return list(dict.fromkeys([*(key for key in keys if self._differs(key, without)), *configuring]))

    def _configuring(self, layer: Calls) -> list[Key]:
        """Returns the results from which a Triton layer may have its new configuration."""
        if not layer.triton or layer.triton[0] == layer.triton[1]:
            return []
        after, gpu, sizes = layer.triton[1], (self._device.gfx, self._device.cu_num), layer.shape.sizes[1:]
        alike = {
            key: entry.triton[after.family]
            for key, entry in self._tuned.manifest.entries.items()
            if key[:2] == gpu and key.shape.sizes[1:] == sizes and entry.status.ships and after.family in entry.triton
        }
        return [key for key, chosen in alike.items() if chosen == str(after)] or list(alike)

    def _differs(self, key: Key, without: Tuned) -> bool:
        result = self._result(key)
        row = next((table.by_key[key] for table in without.tables.values() if key in table.by_key), None)
        return bool(result.row != row or (result.entry and result.entry.masks))

    def _layers(self, model: TunedModel, batch: int, withdrawn: frozenset[Key]) -> tuple[list[Calls], dict[str, str]]:
        layers, left_out = replace(model, triton=model.triton and self._files(withdrawn).triton).step(batch)
        for layer in (layer for layer in layers if not layer.triton):
            entry = model.entries[model.keys(layer.shape)[0]]
            if entry.status.ships and entry.raced is not None and not entry.gain:
                left_out[layer.name] = "what ran before is wrong"
        return [layer for layer in layers if layer.name not in left_out], left_out

    def _time(self, model: TunedModel, batch: int, withdrawn: frozenset[Key]) -> StepGain | Failed | None:
        layers, left_out = self._layers(model, batch, withdrawn)
        known_as = (*layers, *(key for layer in layers for key in model.keys(layer.shape) if key in withdrawn))
        if known_as not in self._measured:
            step_us = sum(layer.times * model.entries[model.keys(layer.shape)[0]].us for layer in layers)
            query = StepQuery(layers, _ROUNDS, is_check=True, is_whole=step_us <= _LONGEST_WHOLE_US)
            times = self._runner.time_step(self._before, self._files(withdrawn).tables, query) if layers else None
            faults = [cause for ours, cause in times.unsound.values() if ours] if isinstance(times, StepTimes) else []
            if faults:
                times = Failed(Fault.UNSUPPORTED, faults[0])
            self._measured[known_as] = step_gain(batch, times, left_out) if isinstance(times, StepTimes) else times
        return self._measured[known_as]

    def _files(self, withdrawn: frozenset[Key]) -> _Deployed:
        if withdrawn not in self._after:
            gone = {key: held_back(self._result(key), Status.WITHDRAWN, "") for key in withdrawn}
            tuned = self._applied((self.results | gone).values())
            self._after = {withdrawn: self._deployed(tuned, make_overlay(tuned, self._server))}
        return self._after[withdrawn]

    def _deployed(self, tuned: Tuned, overlay: Overlay) -> _Deployed:
        gpu = (self._device.gfx, self._device.cu_num)
        return _Deployed(
            overlay.files(), layer_files(tuned, self._server, overlay, gpu).texts if self._server.tree else {}
        )


def _is_no_slower(step: StepGain) -> bool:
    return step.interval_ms == (0, 0) or step.saved_ms > LEAST_SAVING * step.before_ms


def _saving(step: StepGain | Failed | None) -> float:
    return step.saved_ms if isinstance(step, StepGain) else float("-inf")


def _verdict(step: StepGain) -> str:
    return f"took {step.after_ms:.3f} ms, against {step.before_ms:.3f} ms without our tables"
