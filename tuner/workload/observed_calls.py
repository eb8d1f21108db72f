"""From what an engine was seen to call to the requests of a workload."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from tuner.core.machine import Device
from tuner.core.shape import Shape
from tuner.ops.operation import Operation
from tuner.ops.registry import op_of
from tuner.support.errors import InputError
from tuner.workload.asking import Question, ask
from tuner.workload.models.config import Serving
from tuner.workload.observation import Observation, SeenCall, SeenStep
from tuner.workload.requests import Request, Workload

_SETTINGS = ("AITER_", "GPTOSS_", "SGLANG_", "VLLM_")


def add_launch(question: Question, workload: Workload, tell: Callable[[str], None] = lambda phase: None) -> None:
    """Asks the engine. This process takes the command's settings, so that it tunes what the server runs."""
    serving = workload.serving
    if not workload.models and (serving.tp, serving.ep, serving.engine, serving.quant, serving.call) != (
        1,
        1,
        None,
        None,
        (),
    ):
        raise InputError("the launch command says how the model is served, so leave out --tp, --engine and the like")
    answer = ask(question, tell=tell)
    variables = question.launch.variables.items()
    os.environ.update({name: value for name, value in variables if name.startswith(_SETTINGS)})
    workload.asked = question, answer
    add_observation(answer.observation, workload)


def add_observation(observation: Observation, workload: Workload) -> None:
    workload.observations.append(observation)
    workload.requests += _requests(observation, workload.serving)
    workload.notes += [*observation.notes, *_by_cause(observation, workload.serving, _why_no_table)]
    workload.untuned += _by_cause(observation, workload.serving, why_untuned)


def match_device(workload: Workload, device: Device, ops: Collection[Operation]) -> None:
    """Asks the engine again if it answered for another AMD GPU."""

    def differs(seen: Observation) -> bool:
        return device.is_amd and not device.admits(seen.gfx, seen.cu_num)

    if workload.asked and differs(workload.asked[1].observation) and not workload.asked[0].is_live:
        question = replace(workload.asked[0], device=device)
        workload.asked = question, ask(question)
        workload.observations[-1] = workload.asked[1].observation
        observed = (request for seen in workload.observations for request in _requests(seen, workload.serving))
        workload.requests = [request for request in workload.requests if not request.is_observed]
        workload.requests += (request for request in observed if not ops or op_of(request.shape) in ops)
    for seen in filter(differs, workload.observations):
        raise InputError(
            f"the workload of {seen.name} is for a {seen.gfx} with {seen.cu_num} CU, and an engine calls other kernels "
            f"on {device}. Give the launch command instead"
        )


def steps_within(observation: Observation, serving: Serving) -> list[SeenStep]:
    return [step for step in observation.steps if step.tokens <= (serving.max_tokens or step.tokens)]


def why_untuned(call: SeenCall) -> str:
    """Says why we cannot tune the call, if that is so."""
    if call.shape:
        return call.shape.fault() or ""
    return f"it runs {call.kernel}" if call.path == "other" else f"unknown, since we could not follow {call.kernel}"


def short_name(layer: str) -> str:
    """Returns a layer's name within its block."""
    within = layer.rpartition("*.")[2]
    return f"draft.{within}" if layer.startswith("draft.") and within != layer else within or "the model"


def _requests(observation: Observation, serving: Serving) -> Iterator[Request]:
    for step in steps_within(observation, serving):
        counts = Counter[tuple[Shape, bool]]()
        for call in step.calls:
            if call.shape and not why_untuned(call):
                counts[call.shape, call.path == "triton"] += call.count
        for (shape, via_triton), count in counts.items():
            request = Request(shape, observation.name, is_call=True, is_observed=True, per_step=count)
            yield replace(request, is_decode=step.is_decode, via_triton=via_triton)


def _why_no_table(call: SeenCall) -> str:
    is_tuned_by_file = call.path == "triton" and not why_untuned(call)
    return "it runs aiter's Triton GEMM, whose JSON file is what counts" if is_tuned_by_file else ""


def _by_cause(observation: Observation, serving: Serving, cause_of: Callable[[SeenCall], str]) -> Iterator[str]:
    """Names every call that has a cause, with the sizes of the steps in which it has."""
    causes: dict[str, dict[str, set[int]]] = {}
    for step in steps_within(observation, serving):
        for call in step.calls:
            if cause := cause_of(call):
                causes.setdefault(cause, {}).setdefault(short_name(call.layer), set()).add(step.tokens)
    for cause, layers in causes.items():
        sizes = sorted(set.union(*layers.values()))
        steps = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0]
        yield f"for {', '.join(layers)}, in steps of {steps} tokens, {cause}"
