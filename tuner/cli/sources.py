"""`shapes` and `coverage`."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tuner.aiter.tree import AiterTree
from tuner.cli import common
from tuner.csv_files import render_csv
from tuner.errors import InputError
from tuner.files import write_text
from tuner.models.config import Serving, call_options
from tuner.ops.registry import bare_operations, op_of, operations, sole
from tuner.report.summary import reading_notes
from tuner.report.text import columns
from tuner.sources.files import read_sources
from tuner.sources.reading import Refusal
from tuner.tables.coverage import Cover, cover, missing_buckets

Sources = Annotated[list[str], Argument(metavar="SOURCE...", help=common.SOURCES_HELP)]


def shapes(
    sources: Sources,
    out: Annotated[Path | None, Option("--out", "-o", metavar="DIR", help="Without it, the shapes are listed.")] = None,
    op: common.Ops = None,
    tp: common.Tp = 1,
    ep: common.Ep = 1,
    max_tokens: common.MaxTokens = Serving.max_tokens,
    gate_mode: common.GateMode = None,
    call: common.Call = None,
    aiter: common.Aiter = None,
    as_json: common.Json = False,
) -> None:
    """Find the shapes to tune, and write them as aiter's untuned tables."""
    ops, serving = common.all_named(op), Serving(tp, ep, max_tokens, call_options(call, gate_mode=gate_mode))
    tree, reading = AiterTree.at(aiter), read_sources(sources, serving, ops)
    rows, refusals, notes = [], reading.refusals, reading_notes(reading)
    for request in reading.rows(tree):
        if cause := request.shape.unsupported():
            notes.append(f"listed for aiter's own tuner, but {cause}")
        elif cause := request.shape.fault():
            refusals.append(Refusal(request.origin, f"{request.shape}: {cause}"))
            continue
        rows.append(request.shape)
    if refusals and not rows:
        raise InputError("\n".join(["no usable shape", *map(str, refusals)]))

    lines: list[str] = []
    data = {}
    for each in ops or operations():
        ours = sorted((shape for shape in rows if op_of(shape) is each), key=lambda s: (s.with_batch(0), s.batch))
        if not ours and each not in (ops or bare_operations()):
            continue
        data[each.json_key] = [dict(zip(shape.COLUMNS, shape.values(), strict=True)) for shape in ours]
        if out:
            common.refuse_overwriting(path := out / each.table.untuned_name, map(Path, sources))
            write_text(path, render_csv(each.table.shape_type.COLUMNS, (shape.cells() for shape in ours)))
            lines.append(f"{len(ours)} {each.label} shapes in {path}")
        else:
            lines += map(str, ours)
    common.tell(dict.fromkeys(notes))
    common.tell(refusals, "skipped")
    common.show(
        as_json, {**data, "other_families": reading.others, "refused": list(map(asdict, refusals))}, "\n".join(lines)
    )
    raise typer.Exit(int(bool(refusals)))


def coverage(
    table: Annotated[Path, Argument(help="A tuned table, or a directory that holds them.")],
    sources: Sources,
    gfx: Annotated[
        str | None, Option(help="Whose rows count. Default: gfx950 if it has any, else the commonest.")
    ] = None,
    op: common.Ops = None,
    tp: common.Tp = 1,
    ep: common.Ep = 1,
    max_tokens: common.MaxTokens = Serving.max_tokens,
    gate_mode: common.GateMode = None,
    call: common.Call = None,
    aiter: common.Aiter = None,
    as_json: common.Json = False,
) -> None:
    """Say for each shape whether aiter finds a row. A miss exits 1."""
    ops, serving = common.all_named(op), Serving(tp, ep, max_tokens, call_options(call, gate_mode=gate_mode))
    tree, tables = AiterTree.at(aiter), common.read_tables(table, sole(ops))
    reading = read_sources(sources, serving, ops)
    calls = list(dict.fromkeys(request.shape for request in reading.settled(tree)))
    judged = [shape for shape in calls if op_of(shape) in tables]
    if not judged:
        raise InputError(
            "\n".join([f"{table}: the sources have no shapes for a table here", *map(str, reading.refusals)])
        )
    devices = Counter(row.key[:2] for found in tables.values() for row in found.rows)
    wanted = (gfx or "gfx950").lower()
    chosen = [device for device, _ in devices.most_common() if device[0] == wanted]
    device = next(iter(chosen or ([] if gfx else [device for device, _ in devices.most_common()])), (wanted, 256))

    covers = [
        c
        for each, found in tables.items()
        for c in cover(found, *device, (s for s in judged if op_of(s) is each), tree)
    ]
    layers = dict.fromkeys(c.shape.with_batch(1) for c in covers if c.shape.buckets(tree))
    gaps = {layer: missing_buckets(tables[op_of(layer)], *device, layer, tree) for layer in layers}
    counts = Counter(c.result for c in covers)
    lines = [
        columns(("shape", "result", "row"), ((c.shape, c.result, _about(c)) for c in covers)),
        *(
            f"{op_of(layer).label} {layer.layer} has no row for tokens {', '.join(map(str, tokens))}"
            for layer, tokens in gaps.items()
            if tokens
        ),
        f"On {device[0]}: {counts['exact']} exact, {counts['padded']} padded, {counts['miss']} missed",
    ]
    common.tell(reading_notes(reading))
    if len(calls) > len(judged):
        common.tell([f"{len(calls) - len(judged)} shapes belong in other tables"])
    common.tell(reading.refusals, "skipped")
    common.show(
        as_json,
        {
            "gfx": device[0],
            "shapes": list(map(_described, covers)),
            "missing_tokens": {layer.layer: tokens for layer, tokens in gaps.items()},
        },
        "\n".join(lines),
    )
    raise typer.Exit(int(bool(counts["miss"] or reading.refusals)))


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
