"""From a model's layers to the calls that a server makes."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.core.layers import Layer, Linear, Phase
from tuner.core.machine import Device
from tuner.core.shape import Shape, next_power_of_two
from tuner.core.table import Key, Table
from tuner.deploy import vllm
from tuner.deploy.server import Server
from tuner.ops.operation import Operation
from tuner.ops.registry import op_of, operations
from tuner.support.errors import InputError
from tuner.workload.models.config import Serving
from tuner.workload.models.engines import LARGEST_DECODE, RULES, Engine
from tuner.workload.models.model import Model, read_model
from tuner.workload.observed_calls import match_device
from tuner.workload.requests import Request, Workload, contradicted

_SKIPPED = {
    Phase.PREFILL: "it runs only in prefill",
    Phase.DECODE: "in prefill it sees only the last token of each prompt",
}
_GUESS = (
    "its keys are a guess, which is wrong with DP attention, speculative decoding, MoRI or DeepEP. Give the server's "
    "launch command after -- instead, and the engine is asked"
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepLayer:
    """This is one kind of layer in a forward step."""

    name: str
    count: int  # how often it runs in the step
    shape: Shape | None  # the call, whose batch is not padded
    via_triton: bool = False  # to one of aiter's Triton GEMMs, which reads a JSON file and no table
    reason: str = ""  # why there is no shape
    triton_family: str = ""  # which of aiter's Triton GEMMs, unless the operation has only one


def model_step(model: Model, serving: Serving, batch: int, server: Server) -> list[StepLayer]:
    """Returns the layers of one step, in the order of their first use, for the first of `serving.engines`.

    Up to LARGEST_DECODE tokens it is a decode step, and above that a prefill.
    """
    engine, step, tree = serving.engines[0], [], server.tree
    absent = Phase.PREFILL if batch <= LARGEST_DECODE else Phase.DECODE
    for layer, count in model.layers[engine].items():
        called = _called(layer, count, engine, batch, serving.device, server)
        if isinstance(layer, Linear) and layer.phase is absent:
            called = StepLayer(layer.name, count, None, reason=_SKIPPED[absent])
        elif called.shape:
            shape = op_of(called.shape).sources.settle(called.shape, serving.options, True, tree)[-1]
            fault = shape.fault() or ""
            called = replace(called, shape=None if fault else shape, reason=fault)
        step.append(called)
    return step


def _called(layer: Layer, count: int, engine: Engine, batch: int, device: Device, server: Server | None) -> StepLayer:
    layer = RULES[engine].routed(
        layer, batch, device, partial(_is_tuned, server, device) if server and server.tree else None
    )
    if layer.reason:
        return StepLayer(layer.name, count, None, reason=layer.reason)
    shape = _shape_of(layer).with_batch(batch)
    if not isinstance(layer, Linear):
        return StepLayer(layer.name, count, shape)
    if fault := shape.fault():  # models have small odd layers, which servers leave unquantised
        return StepLayer(layer.name, count, None, reason=fault)
    return StepLayer(layer.name, count, shape, layer.via_triton, triton_family=layer.triton_family)


def _shape_of(layer: Layer) -> Shape:
    shape: Shape = next(filter(None, (op.sources.from_layer(layer) for op in operations())))
    return shape


def _is_tuned(server: Server, device: Device, layer: Linear) -> bool:
    """Tells whether the server has the rows or the file that make vLLM route the layer so."""
    key = Key(device.gfx, device.cu_num, _shape_of(layer))
    switch = next(switch for switch in vllm.SWITCHES if switch.op == layer.op)
    return switch.is_on(
        key, server.table(op_of(key.shape)) if switch.batches else Table(op_of(key.shape).table), server.tree
    )


def _batches(layer: Layer, engine: Engine, max_tokens: int) -> dict[int, bool]:
    """Returns the sizes that the layer is called with, and whether each is a decode size.

    Powers of two stand for prefill.
    """
    ladder = [2**power for power in range(next_power_of_two(max_tokens).bit_length())]
    decode = [size for size in RULES[engine].graph_sizes if size <= ladder[-1]]
    phase = layer.phase if isinstance(layer, Linear) else Phase.ALL
    batches = {} if phase is Phase.DECODE else dict.fromkeys(ladder, False)
    return batches if phase is Phase.PREFILL else batches | dict.fromkeys(decode, True)


def _requests(model: Model, serving: Serving, server: Server | None = None) -> list[Request]:
    """Returns each call once. Where engines differ in how often they make it, the highest count holds."""
    requests: dict[tuple[Shape, str], Request] = {}
    for engine, layers in model.layers.items():
        counts: Counter[Shape] = Counter()
        for layer, count in layers.items():
            for batch, is_decode in sorted(_batches(layer, engine, serving.largest_batch).items()):
                called = _called(layer, count, engine, batch, serving.device, server)
                if not (shape := called.shape):
                    continue
                counts[shape] += count
                fresh = Request(shape, str(model.path), is_call=True, is_model=True, via_triton=called.via_triton)
                earlier = requests.get(key := (shape, str(shape.call_cells())), fresh)
                requests[key] = replace(
                    earlier,
                    per_step=max(earlier.per_step, counts[shape]),
                    is_decode=earlier.is_decode or is_decode,
                    via_triton=earlier.via_triton and called.via_triton,
                )
    return list(requests.values())


def add_model(path: Path, workload: Workload) -> None:
    model = read_model(path, workload.serving)
    for warning in model.warnings:
        log.warning("%s: %s", model.path, warning)
    workload.models.append(model)
    workload.notes += [f"{path}: {note}" for note in model.notes]
    workload.notes.append(f"{path}: {_GUESS}")
    if not workload.serving.engine:
        workload.notes.append(f"{path}: no --engine, so the shapes of vLLM, SGLang and ATOM are all covered")
    workload.requests += _requests(model, workload.serving)


def on_device(workload: Workload, device: Device, ops: Collection[Operation], server: Server) -> Workload:
    """Returns the workload with its models' calls as they are on this device.

    One that is not AMD's takes them as they were.
    """
    match_device(workload, device, ops)
    for gpu, origin in workload.logged_gpus.items():
        if device.is_amd and not device.admits(gpu.gfx, gpu.cu_num):
            log.warning("%s: this server has a %s, so rows for a %s do not serve it", origin, gpu.label, device.label)
    serving = replace(workload.serving, device=device)
    if not (workload.models and device.is_amd):
        return replace(workload, is_for_amd=device.is_amd)
    calls = (request for model in workload.models for request in _requests(model, serving, server))
    others = (request for request in workload.requests if not request.is_model)
    requests = [*others, *(r for r in calls if not ops or op_of(r.shape) in ops)]
    workload = replace(workload, serving=serving, server=server, requests=requests)
    if not requests:
        raise no_shapes(f"on a {device.label}, no layer of the model reads a table that we tune", workload, ops)
    return workload


def no_shapes(headline: str, workload: Workload, ops: Collection[Operation]) -> InputError:
    """Returns the error for sources that leave nothing to tune, with all that we know of the causes."""
    causes = [*map(str, workload.refusals), *workload.notes, *workload.untuned, *model_notes(workload, None)]
    causes += [f"left out: {family} ({count})" for family, count in workload.others.items()]
    if workload.models and ops:
        causes.append("--op only selects among a model's shapes; --quant and --engine decide their tables")
    return InputError("\n".join([headline, *causes]))


def model_notes(workload: Workload, tree: AiterTree | None) -> list[str]:
    """Returns what depends on the device and on the aiter: layers without a shape, and where the sources disagree."""
    if not workload.models:
        return []
    notes = [f"{model.path}: {note}" for model in workload.models for note in _unread(model, workload)]
    requests = workload.as_looked_up(tree)
    modelled = [request for request in requests if request.is_model]
    logged = {request.shape.with_batch(1) for request in requests if request.is_logged}
    if dropped := contradicted(((r.shape, r.via_triton) for r in modelled), logged):
        notes.append(f"the log outranks the model, so these layers of the model are left out: {_listed(dropped)}")
    if extra := logged - {request.shape.with_batch(1) for request in modelled}:
        notes.append(f"the log has layers that the model does not give; check --tp, --ep and --quant: {_listed(extra)}")
    calls: dict[Shape, set[str]] = {}
    for request in modelled:
        calls.setdefault(request.shape.with_batch(1), set()).add(str(request.shape.call_cells()))
    if shared := {layer for layer, kinds in calls.items() if len(kinds) > 1} - dropped:
        advice = "" if workload.serving.engine else ", so name your --engine"
        notes.append(f"calls that differ share a key, whose row is tuned for the first only{advice}: {_listed(shared)}")
    return notes


def _listed(layers: Iterable[Shape]) -> str:
    return ", ".join(sorted(layer.layer for layer in layers))


def _unread(model: Model, workload: Workload) -> list[str]:
    """Says which layers read no table, under any of the engines in question."""
    names: dict[str, dict[str, None]] = {}
    serving, tabled = workload.serving, set()
    for engine, layers in model.layers.items():
        triton = f"{RULES[engine].label} runs aiter's Triton GEMM, whose JSON file is what counts"
        for layer in layers:
            for batch in _batches(layer, engine, serving.largest_batch):
                called = _called(layer, 1, engine, batch, serving.device, workload.server)
                if called.reason or called.via_triton:
                    names.setdefault(called.reason or triton, {})[layer.name] = None
                elif not serving.engine:
                    tabled.add(layer.name)
    left = {reason: [name for name in layers if name not in tabled] for reason, layers in names.items()}
    return [f"for {', '.join(layers)}, no table is read: {reason}" for reason, layers in left.items() if layers]


def engine_steps(engine: Engine | None, ops: Collection[Operation]) -> list[str]:
    """Returns the lines that end a run: what this engine, or else each, needs in order to use these operations'
    results.
    """
    lines = [] if engine else ["No --engine was named, so the shapes of vLLM, SGLang and ATOM are all covered."]
    for rules in (RULES[engine],) if engine else RULES.values():
        steps = [f"set {rules.switch}"] if rules.switch else []
        steps += [step for name, step in rules.steps.items() if any(op.name == name for op in ops)]
        lines += [f"{rules.label}: {step}" for step in steps]
    return lines
