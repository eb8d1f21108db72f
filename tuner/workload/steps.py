"""A model's steps, whether an engine was seen to make them or they are guessed from its config.json."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tuner.core.machine import Device
from tuner.deploy.server import Server
from tuner.workload.model_calls import StepLayer, model_step
from tuner.workload.models.config import Serving
from tuner.workload.models.engines import RULES, Engine
from tuner.workload.models.model import Model
from tuner.workload.observation import Observation, SeenStep
from tuner.workload.observed_calls import short_name, steps_within, why_untuned
from tuner.workload.requests import Workload


@dataclass(frozen=True)
class ServedModel:
    """This is a model as one engine serves it."""

    name: str
    serving: str  # the engine and the ranks, in words
    largest: int  # batch size
    step: Callable[[int], list[StepLayer]]  # its layers at a batch size, in the order of their first use
    sizes: tuple[int, ...] = ()  # the batch sizes that were seen; a guess has a step for any


def served_models(workload: Workload, server: Server, device: Device) -> list[ServedModel]:
    serving = replace(workload.serving, device=device) if device.is_amd else workload.serving
    return [
        *(_observed(observation, serving) for observation in workload.observations),
        *(_guessed(model, replace(serving, engine=e), server) for model in workload.models for e in serving.engines),
    ]


def _guessed(model: Model, serving: Serving, server: Server) -> ServedModel:
    words = f"{RULES[serving.engines[0]].label}, TP{serving.tp}" + (f", EP{serving.ep}" if serving.ep > 1 else "")
    return ServedModel(model.name, words, serving.largest_batch, partial(model_step, model, serving, server=server))


def _observed(observation: Observation, serving: Serving) -> ServedModel:
    """Where a decode step and a prefill have one size, the decode step counts."""
    steps = {step.tokens: step for step in sorted(steps_within(observation, serving), key=lambda step: step.is_decode)}
    return ServedModel(
        observation.name,
        ", ".join(filter(None, (RULES[Engine(observation.engine)].label, observation.ranks))),
        max(steps, default=0),
        lambda batch: _layers(steps[batch]) if batch in steps else [],
        tuple(sorted(steps)),
    )


def _layers(step: SeenStep) -> list[StepLayer]:
    layers, uses = [], Counter[str]()
    for call in step.calls:
        name, cause = short_name(call.layer), why_untuned(call)
        uses[name] += 1
        name += f" ({uses[name]})" if uses[name] > 1 else ""
        family = call.kernel if call.path == "triton" else ""
        layers.append(StepLayer(name, call.count, None if cause else call.shape, call.path == "triton", cause, family))
    return layers
