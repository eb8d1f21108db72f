"""`shapes`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tuner.aiter.tree import AiterTree
from tuner.cli import common
from tuner.core.machine import named_device
from tuner.deploy.own_files import refuse_overwriting
from tuner.deploy.server import Server
from tuner.ops.registry import bare_operations, op_of, operations
from tuner.report.summary import workload_notes
from tuner.report.text import counted
from tuner.support.csv_files import render_csv
from tuner.support.errors import InputError
from tuner.support.files import write_text
from tuner.tables.directory import WORKLOAD_FILE
from tuner.workload.model_calls import model_notes, no_shapes, on_device
from tuner.workload.models.config import Serving, call_options
from tuner.workload.observation import write_observation
from tuner.workload.requests import Refusal
from tuner.workload.sources import read_sources

Sources = Annotated[list[str] | None, Argument(metavar="SOURCE...", help=common.SOURCES_HELP)]
_MOST_TRACED = 20  # that are listed with their times; --json has all


def shapes(
    ctx: typer.Context,
    sources: Sources = None,
    out: Annotated[Path | None, Option("--out", "-o", metavar="DIR", help="Without it, the shapes are listed.")] = None,
    op: common.Ops = None,
    tp: common.Tp = 1,
    ep: common.Ep = 1,
    max_tokens: common.MaxTokens = Serving.max_tokens,
    engine: common.EngineName = None,
    quant: common.QuantName = None,
    device: common.Gpu = None,
    gate_mode: common.GateMode = None,
    call: common.Call = None,
    live: common.Live = False,
    aiter: common.Aiter = None,
    as_json: common.Json = False,
) -> None:
    """Find the shapes to tune, and write them as aiter's untuned tables."""
    ops, options = common.all_named(op), call_options(call, gate_mode=gate_mode)
    serving = Serving(tp, ep, max_tokens, options, engine, quant, named_device(device))
    sources, question = sources or [], common.question_of(ctx, device, aiter, live)
    if not (sources or question):
        raise InputError("name a source, or the server's launch command after --")
    tree = AiterTree.at(aiter)
    with common.asking() as tell:
        workload = read_sources(sources, serving, ops, question, tell)
    tree = workload.asked[1].tree if workload.asked else tree
    gpu = serving.device if device else workload.likely_gpu() or serving.device
    workload = on_device(workload, gpu, ops, Server.found(Path(), tree, None, asked=workload.engine_roots))
    rows, refusals, notes = [], workload.refusals, [*workload_notes(workload), *model_notes(workload, tree)]
    for request in workload.rows(tree):
        if cause := request.shape.unsupported():
            notes.append(f"listed for aiter's own tuner, but {cause}")
        elif cause := request.shape.fault():
            refusals.append(Refusal(request.origin, f"{request.shape}: {cause}"))
            continue
        rows.append(request.shape)
    if not rows:
        raise no_shapes(f"{', '.join(sources) or 'the launch command'}: no usable shape", workload, ops)

    traced = [request for request in workload.requests if request.traced_us is not None]
    notes += (f"{r.shape}: {counted(r.per_step, 'call')}, {r.traced_us:,.1f} µs" for r in traced[:_MOST_TRACED])
    lines: list[str] = []
    data: dict[str, object] = {}
    for each in ops or operations():
        ours = sorted((shape for shape in rows if op_of(shape) is each), key=lambda s: (s.with_batch(0), s.batch))
        if not ours and each not in (ops or bare_operations()):
            continue
        data[each.sources.json_key or each.name] = [
            dict(zip(shape.COLUMNS, shape.values(), strict=True)) for shape in ours
        ]
        if out and ours:
            refuse_overwriting(path := out / each.table.untuned_name, map(Path, sources))
            write_text(path, render_csv(each.table.shape_type.COLUMNS, (shape.cells() for shape in ours)))
            lines.append(f"{len(ours)} {each.label} shapes in {path}")
        else:
            lines += map(str, ours)
    if out and len(workload.observations) == 1:
        write_observation(out, workload.observations[0])
        lines.append(f"The engine's steps are in {out / WORKLOAD_FILE}")
    if traced:
        data["traced"] = [
            {"shape": str(r.shape), "calls": r.per_step, "us": round(r.traced_us or 0, 3)} for r in traced
        ]
    common.tell(dict.fromkeys(notes))
    common.tell(refusals, "skipped")
    common.show(
        as_json, {**data, "other_families": workload.others, "refused": list(map(asdict, refusals))}, "\n".join(lines)
    )
    raise typer.Exit(int(bool(refusals)))
