"""`coverage`."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument

from tuner.aiter.tree import AiterTree
from tuner.cli import common
from tuner.core.machine import MI355X, Device, gpu_with, named_device
from tuner.core.merge import CONFIGS
from tuner.core.shape import next_power_of_two
from tuner.core.table import Table
from tuner.deploy.overlay import Overlay, make_overlay
from tuner.deploy.server import Server
from tuner.ops.identity import open_table
from tuner.ops.operation import Operation
from tuner.ops.registry import op_of, operations, sole
from tuner.report.summary import reach_json, reach_lines, workload_notes
from tuner.report.text import columns
from tuner.support.errors import InputError
from tuner.support.files import first_bytes
from tuner.tables import manifest
from tuner.tables.coverage import Cover, cover, missing_buckets
from tuner.tables.directory import Tuned
from tuner.workload.asking import without_ours
from tuner.workload.model_calls import model_notes, on_device
from tuner.workload.models.config import Serving, call_options
from tuner.workload.reach import reach_with
from tuner.workload.requests import Request
from tuner.workload.sources import read_sources

_TUNED_HEADER = re.compile(rb"""(^|[,;|\t])[ "]*(cu[_ ]?num|kernel[_ ]?name1?)[ "]*([,;|\t]|\r?$)""", re.I | re.M)
_MODELS = "model_configs"


def coverage(
    ctx: typer.Context,
    sources: Annotated[
        list[str] | None,
        Argument(
            metavar="[TABLE] SOURCE...",
            help=f"A tuned table or a directory of them; without one, aiter's own rows. Then {common.SOURCES_HELP}",
        ),
    ] = None,
    device: common.Gpu = None,
    op: common.Ops = None,
    tp: common.Tp = 1,
    ep: common.Ep = 1,
    max_tokens: common.MaxTokens = Serving.max_tokens,
    engine: common.EngineName = None,
    quant: common.QuantName = None,
    gate_mode: common.GateMode = None,
    call: common.Call = None,
    live: common.Live = False,
    aiter: common.Aiter = None,
    as_json: common.Json = False,
) -> None:
    """Say for each shape whether aiter finds a row. A miss exits 1."""
    ops, tree, sources = common.all_named(op), AiterTree.at(aiter), sources or []
    question = common.question_of(ctx, None, aiter, live)
    if not (sources or question):
        raise InputError("name a source, or the server's launch command after --")
    table = Path(sources.pop(0)) if len(sources) > (0 if question else 1) and _holds_tables(Path(sources[0])) else None
    if not (table or tree or question):
        raise InputError("no tuned table is named, and no aiter is installed whose rows could count; use --aiter DIR")
    own = _own_tables(table, ops) if table else {}
    serving = Serving(tp, ep, max_tokens, call_options(call, gate_mode=gate_mode), engine, quant)
    in_table = _gpus_of(own)
    gpu = named_device(device, in_table) if device else next(iter(in_table), MI355X)
    if question and not gpu.is_amd:
        raise InputError(
            f"{table or '--device'}: this is for {gpu.gfx}, and an engine reads aiter's tables only on AMD GPUs. "
            "Give a log or a config.json instead of the command"
        )
    if question:
        question = without_ours(replace(question, device=gpu if own or device else None), table or Path())
    with common.asking() as tell:
        workload = read_sources(sources, serving, ops, question, tell, likely=own)
    tree = workload.asked[1].tree if workload.asked else tree
    if gpu.is_amd and not device:
        gpu = workload.likely_gpu() or gpu
    tuned = Tuned.read(table) if table and (table / manifest.FILE_NAME).is_file() else None
    server = Server.found(table or Path(), tree, tuned.manifest.run if tuned else None, asked=workload.engine_roots)
    workload = on_device(workload, gpu, ops, server)
    tuned = replace(tuned or Tuned({}, {}, manifest.Manifest()), tables=own)
    overlay = _overlay(table, tuned, server)
    reach = None
    if workload.asked and own:
        with common.asking() as tell:
            reach = reach_with(workload.asked, tuned, overlay or Overlay(own), server, tell)
    calls = list(dict.fromkeys(request.shape for request in workload.settled(tree) if _is_listed(request)))
    used = dict.fromkeys(map(op_of, calls))
    tables = {op: overlay.tables.get(op) or server.table(op) for op in used} if overlay else own
    judged = [shape for shape in calls if op_of(shape) in tables]
    common.tell([*workload_notes(workload), *model_notes(workload, tree)])
    if not (judged or reach):
        cause = f"{table}: the sources have no shapes for a table here" if table else "the sources look up no table"
        raise InputError("\n".join([f"{cause}; `shapes` lists what they have", *map(str, workload.refusals)]))

    covers = [
        c
        for each in operations()
        if each in tables
        for c in cover(tables[each], gpu.gfx, gpu.cu_num, (s for s in judged if op_of(s) is each), tree)
    ]
    layers = dict.fromkeys(c.shape.with_batch(1) for c in covers if c.shape.buckets(tree))
    gaps = {layer: missing_buckets(tables[op_of(layer)], gpu.gfx, gpu.cu_num, layer, tree) for layer in layers}
    counts = Counter(c.result for c in covers)
    lines = [
        columns(("shape", "result", "row"), ((c.shape, c.result, _about(c)) for c in covers)),
        *(
            f"{op_of(layer).label} {layer.layer} has no row for tokens {', '.join(map(str, tokens))}"
            for layer, tokens in gaps.items()
            if tokens
        ),
        f"On {gpu.label}: {counts['exact']} exact, {counts['padded']} padded, {counts['miss']} missed",
        *(reach_lines(reach) if reach else ()),
    ]
    if len(calls) > len(judged):
        common.tell([f"{len(calls) - len(judged)} shapes belong in other tables"])
    if in_table and gpu_with(gpu.gfx, gpu.cu_num) not in in_table:
        first = in_table[0]
        advice = f"if the server has that GPU, give --device {first.gfx}:{first.cu_num}"
        common.tell([f"{table}: it has no row for {gpu.label}, only for {first.label}; {advice}"])
    common.tell(workload.refusals, "skipped")
    common.show(
        as_json,
        {
            "gfx": gpu.gfx,
            "cu_num": gpu.cu_num,
            "shapes": list(map(_described, covers)),
            "missing_tokens": {layer.layer: tokens for layer, tokens in gaps.items()},
            **({"asked_again": reach_json(reach)} if reach else {}),
        },
        "\n".join(lines),
    )
    raise typer.Exit(int(bool(counts["miss"] or workload.refusals or (reach and reach.problems()))))


def _holds_tables(path: Path) -> bool:
    """Tells whether the first argument is the table, and not a source.

    A pipe cannot be looked into, so it is the table.
    """
    if path.is_dir():
        return not (path / "config.json").exists()
    if not path.is_file():
        return path.exists()
    return bool(_TUNED_HEADER.search(first_bytes(path, 2**14).removeprefix(b"\xef\xbb\xbf").replace(b"\0", b"")))


def _is_listed(request: Request) -> bool:
    """A model's other sizes fall back on the next power of two, so they miss only where that does."""
    batch = request.shape.batch
    return not request.via_triton and (not request.is_model or batch == next_power_of_two(batch))


def _configs(directory: Path) -> Path:
    return directory / CONFIGS if (directory / CONFIGS).is_dir() else directory


def _own_tables(path: Path, ops: Collection[Operation]) -> dict[Operation, Table]:
    """Returns of a directory, each table with its per-model files, merged as aiter merges them."""
    if not path.is_dir():
        return common.read_tables(path, sole(ops))
    tables, directory = {}, _configs(path)
    for op in ops or operations():
        found = (file for folder in (directory, directory / _MODELS) for file in folder.glob(f"*{op.table.stem}*.csv"))
        files = sorted((f for f in found if "untuned" not in f.name), key=lambda f: (f.name != op.table.file_name, f))
        if files:
            tables[op] = Table(op.table, tuple(row for file in files for row in open_table(file, op).rows)).fastest()
    if not tables:
        raise InputError(
            f"{path}: no tuned table here{' for this --op' if ops else ''}, and no config.json; "
            "name the --out of a run, or a model"
        )
    return tables


def _overlay(path: Path | None, tuned: Tuned, server: Server) -> Overlay | None:
    """A run's env.sh adds the server's own rows to ours. A single file, or another aiter's directory, stands alone."""
    if not server.tree or (path and (not path.is_dir() or (_configs(path) / _MODELS).is_dir())):
        return None
    return make_overlay(tuned, server)


def _gpus_of(own: Mapping[Operation, Table]) -> list[Device]:
    """Returns those that the tables have rows for: a gfx950 first, and else by their number of rows."""
    counts = Counter(row.key[:2] for table in own.values() for row in table.rows)
    return sorted((gpu_with(*key) for key, _ in counts.most_common()), key=lambda gpu: gpu.gfx != MI355X.gfx)


def _about(c: Cover) -> str:
    if not c.row:
        return "the table is empty"
    differences = ", ".join(f"{column} is {has}, not {asked}" for column, (asked, has) in c.differences.items())
    return (
        f"nearest is {c.row.key.shape} at {c.row.origin}: {differences}"
        if differences
        else f"{c.row.key.shape} at {c.row.origin}"
    )


def _described(c: Cover) -> dict[str, Any]:
    return {
        "shape": str(c.shape),
        "result": c.result,
        "row": c.row and {"origin": c.row.origin, **c.row.key.cells()},
        "differs": {column: {"asked": asked, "row": has} for column, (asked, has) in c.differences.items()},
    }
