"""Measures a model's steps in a fresh process, without env.sh and with it."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tuner.compare.command import environments
from tuner.errors import InputError, SetupError
from tuner.ops.registry import family_types
from tuner.outcomes import Failed
from tuner.store.comparison import Comparison, StepGain
from tuner.store.directory import Tuned
from tuner.tuning.progress import Step, Watcher
from tuner.tuning.steps import TunedModel, step_gain
from tuner.verify.proof import Place, StepQuery
from tuner.verify.verifier import Verifier


def compare_steps(
    directory: Path, tuned: Tuned, model: TunedModel, batches: Sequence[int], rounds: int, watcher: Watcher
) -> Comparison:
    assert tuned.manifest.run
    steps: list[StepGain] = []
    environment, faults = environments(directory)[True], []
    with closing(Verifier(replace(tuned.manifest.run.settings, seed=0), family_types())) as verifier:
        place = Place({name: value for name, value in environment.items() if verifier.clean.get(name) != value}, 0)
        device, before = verifier.device(place), verifier.staged(model.server.files(tuned.tables))
        if (device.gfx, device.cu_num) != (model.device.gfx, model.device.cu_num):
            raise InputError(
                f"{directory} was tuned on {model.device.gfx} with {model.device.cu_num} CU, and this is {device}"
            )
        for done, batch in enumerate(batches):
            watcher(Step("measuring", done, len(batches), f"batch {batch}"))
            layers, left_out = model.step(batch)
            if isinstance(times := verifier.time_step(place, before, StepQuery(layers, rounds)), Failed):
                raise SetupError(f"the step at batch size {batch} could not be measured: {times}")
            faults += [
                f"{name} at batch size {batch}: {cause}" for name, (ours, cause) in times.unsound.items() if ours
            ]
            steps += filter(None, [step_gain(batch, times, left_out)])
    return model.comparison(directory, steps, faults)
