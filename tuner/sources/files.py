"""Turns what the user names on the command line into shapes."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import yaml

from tuner.csv_files import Cells, read_csv
from tuner.errors import InputError
from tuner.files import bundled, read_text
from tuner.models.config import Serving
from tuner.ops.identity import identify, known_columns
from tuner.ops.operation import Operation
from tuner.ops.registry import bare_operations, op_of, sole, stored_shape
from tuner.shape import OP_COLUMN, Shape
from tuner.sources.logs import read_log
from tuner.sources.models import add_model
from tuner.sources.reading import Reading, Refusal, Request
from tuner.sources.typed import typed_shape


def read_sources(sources: Iterable[str], serving: Serving | None = None, ops: Collection[Operation] = ()) -> Reading:
    """The shapes of these operations, or of all. A file's kind is told by its extension, and an unknown one is a log.

    A single operation also settles what a source leaves open, such as which GEMM a list of M, N and K is for.
    """
    reading, named = Reading(serving=serving or Serving()), sole(ops)
    for source in sources:
        path = Path(source)
        if path.is_dir():
            path /= "config.json"
        suffix = path.suffix.lower()
        if not path.exists():
            _read_argument(source, named, reading)
        elif suffix in (".csv", ".tsv"):
            _read_csv(path, named, reading)
        elif suffix == ".json":
            add_model(path, reading)
        elif suffix in (".yml", ".yaml"):
            _read_task(path, named, reading)
        else:
            read_log(path, reading, named)
    if ops:
        unwanted = {request.shape for request in reading.requests if op_of(request.shape) not in ops}
        reading.others.update(op_of(shape).label for shape in unwanted)
        reading.requests = [request for request in reading.requests if request.shape not in unwanted]
    layers = dict.fromkeys((request.shape.with_batch(1), request.is_model) for request in reading.requests)
    modelled = {shape for shape, is_model in layers if is_model}
    reading.notes += dict.fromkeys(
        remark
        for shape, is_model in layers
        if is_model or shape not in modelled
        for remark in op_of(shape).sources.remarks(shape, reading.serving, is_model)
    )
    return reading


def shipped_lists() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled("configs/shapes").glob("*.csv"))}


def _read_argument(source: str, named: Operation | None, reading: Reading) -> None:
    if source in shipped_lists():
        _read_csv(shipped_lists()[source], named, reading)
        return
    try:
        shape = typed_shape(source, named)
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None
    if shape is None:
        absent = "no such file as config.json in it" if Path(source).is_dir() else "no such file"
        lists = ", ".join(shipped_lists())
        raise InputError(f"{source}: {absent}, no shape such as 16x2112x7168, and none of the shipped lists ({lists})")
    reading.requests.append(Request(shape, source))


def _read_csv(path: Path, named: Operation | None, reading: Reading) -> None:
    file = read_csv(path, {OP_COLUMN, *known_columns()})
    side_by_side = [op for op in bare_operations() if set(op.table.shape_type.SIZES) <= set(file.columns)]
    if OP_COLUMN in file.columns or len(side_by_side) > 1:  # as in our dispatch.csv and trials.csv
        shape_of: Callable[[Cells], Shape] = stored_shape
    else:
        shape_type = identify(file, named).table.shape_type
        file.require(shape_type.SIZES)
        shape_of = shape_type.from_cells
    for record in file.records:
        origin = f"{path}:{record.line}"
        try:
            if record.fault:
                raise ValueError(record.fault)
            reading.requests.append(Request(shape_of(record.cells), origin))
        except ValueError as error:
            reading.refusals.append(Refusal(origin, str(error)))


def _read_task(path: Path, named: Operation | None, reading: Reading) -> None:
    """The benchmark cases of a GPU MODE task, which are what it is ranked on; else its tests."""
    try:
        task = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError, ValueError) as error:  # a date such as 2026-02-30 gives the last
        raise InputError(f"{path}: not YAML: {' '.join(str(error).split())}") from None
    cases = (task.get("benchmarks") or task.get("tests")) if isinstance(task, dict) else None
    if not isinstance(cases, list):
        raise InputError(f"{path}: no list of benchmarks or tests, as a GPU MODE task.yml has")
    for number, case in enumerate(cases, start=1):
        origin = f"{path}: case {number}"
        try:
            reading.requests.append(Request(_task_shape(case, named), origin))
        except ValueError as error:
            reading.refusals.append(Refusal(origin, str(error)))


def _task_shape(case: object, named: Operation | None) -> Shape:
    given = case.items() if isinstance(case, dict) else ()
    sizes = {str(name).lower().replace("_", ""): value for name, value in given if isinstance(value, int)}
    for op in (*filter(None, [named]), *bare_operations()):
        shape: Shape | None = op.sources.from_task(sizes)
        if shape:
            return shape
    raise ValueError("it needs whole numbers m, n and k, or bs, dhidden, dexpert, nroutedexperts and nexpertspertoken")
