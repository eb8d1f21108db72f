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
from tuner.report.summary import reading_notes
from tuner.report.text import columns
from tuner.shapes import MoeShape
from tuner.shapes.models import Serving
from tuner.shapes.padding import pad_tokens
from tuner.shapes.reading import Refusal
from tuner.shapes.sources import read_sources
from tuner.tables.coverage import Cover, cover, missing_buckets
from tuner.tables.formats import FORMATS, MOE, format_for

Sources = Annotated[list[str], Argument(metavar="SOURCE...", help=common.SOURCES_HELP)]


def shapes(
    sources: Sources,
    out: Annotated[Path | None, Option("--out", "-o", metavar="DIR", help="Without it, the shapes are listed.")] = None,
    tp: common.Tp = 1,
    ep: common.Ep = 1,
    max_tokens: common.MaxTokens = Serving.max_tokens,
    aiter: common.Aiter = None,
    as_json: common.Json = False,
) -> None:
    """Find the shapes to tune, and write them as aiter's untuned tables."""
    tree, reading = AiterTree.at(aiter), read_sources(sources, Serving(tp, ep, max_tokens))
    rows, refusals, notes = [], reading.refusals, reading_notes(reading)
    for request in reading.rows(tree.pad_tokens if tree else pad_tokens):
        is_foreign = isinstance(request.shape, MoeShape) and request.shape.foreign_types()
        if (fault := request.shape.fault()) and not is_foreign:
            refusals.append(Refusal(request.origin, f"{request.shape}: {fault}"))
            continue
        rows.append(request.shape)
        notes += [f"listed for aiter's own tuner, but {fault}"] * bool(fault)
    if refusals and not rows:
        raise InputError("\n".join(["no usable shape", *map(str, refusals)]))

    lines: list[str] = []
    data = {}
    for fmt in FORMATS:
        ours = sorted((shape for shape in rows if format_for(shape) is fmt), key=lambda s: (s.with_batch(0), s.batch))
        data[fmt.op] = [dict(zip(shape.COLUMNS, asdict(shape).values(), strict=True)) for shape in ours]
        if out:
            common.refuse_overwriting(path := out / fmt.untuned_name, map(Path, sources))
            write_text(path, render_csv(fmt.shape_type.COLUMNS, (shape.cells() for shape in ours)))
        lines += [f"{len(ours)} {fmt.op.upper()} shapes in {path}"] if out else map(str, ours)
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
    tp: common.Tp = 1,
    ep: common.Ep = 1,
    max_tokens: common.MaxTokens = Serving.max_tokens,
    aiter: common.Aiter = None,
    as_json: common.Json = False,
) -> None:
    """Say for each shape whether aiter finds a row. A miss exits 1."""
    tree, tables = AiterTree.at(aiter), common.read_tables(table)
    pad, reading = tree.pad_tokens if tree else pad_tokens, read_sources(sources, Serving(tp, ep, max_tokens))
    calls = list(dict.fromkeys(request.shape for request in reading.requests))
    judged = [shape for shape in calls if format_for(shape) in tables]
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
        for fmt, found in tables.items()
        for c in cover(found, *device, (s for s in judged if format_for(s) is fmt), pad)
    ]
    layers = dict.fromkeys(c.shape.with_batch(1) for c in covers if isinstance(c.shape, MoeShape))
    gaps = {
        str(s).partition("x")[2]: missing_buckets(tables[MOE], *device, s, pad)
        for s in layers
        if isinstance(s, MoeShape)
    }
    counts = Counter(c.result for c in covers)
    lines = [
        columns(("shape", "result", "row"), ((c.shape, c.result, _about(c)) for c in covers)),
        *(
            f"MoE {layer} has no row for tokens {', '.join(map(str, tokens))}"
            for layer, tokens in gaps.items()
            if tokens
        ),
        f"On {device[0]}: {counts['exact']} exact, {counts['padded']} padded, {counts['miss']} missed",
    ]
    others = [f"{len(calls) - len(judged)} shapes belong in the other table"] * (len(calls) > len(judged))
    common.tell([*reading_notes(reading), *others])
    common.tell(reading.refusals, "skipped")
    common.show(
        as_json, {"gfx": device[0], "shapes": list(map(_described, covers)), "missing_tokens": gaps}, "\n".join(lines)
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
