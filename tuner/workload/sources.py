"""Turns what the user names on the command line into shapes."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import yaml

from tuner.core.shape import OP_COLUMN, Shape
from tuner.ops.identity import identify, known_columns
from tuner.ops.operation import Operation
from tuner.ops.registry import bare_operations, op_named, op_of, sole, stored_shape
from tuner.support.csv_files import Cells, column_finder, read_csv
from tuner.support.errors import InputError
from tuner.support.files import bundled, is_gzipped, kind_of, read_text
from tuner.workload.asking import Question
from tuner.workload.logs import read_log
from tuner.workload.model_calls import add_model
from tuner.workload.models.config import Serving
from tuner.workload.observation import is_observation, read_observation
from tuner.workload.observed_calls import add_launch, add_observation
from tuner.workload.requests import Refusal, Request, Workload
from tuner.workload.traces import is_trace, read_traces

_NUMBER = r"[-+]?[\d.]+"
_SIZES = rf"\(?\s*{_NUMBER}(?:\s*[x\u00d7,]\s*{_NUMBER})+\s*\)?"
_NAMED_SIZES = r"\s*m\s*[=:]\s*\d+[\s,]+n\s*[=:]\s*\d+[\s,]+k\s*[=:]\s*\d+\s*"
_TYPED = re.compile(
    rf"(?:(?P<op>[a-z]\w+):)?(?P<sizes>{_SIZES}|{_NAMED_SIZES})(?P<cells>(?::\w+=[^:]+)*)", re.IGNORECASE
)


def read_sources(
    sources: Iterable[str],
    serving: Serving | None = None,
    ops: Collection[Operation] = (),
    question: Question | None = None,
    tell: Callable[[str], None] = lambda phase: None,
    likely: Collection[Operation] = (),
) -> Workload:
    """Returns the shapes of these operations, or of all.

    A file's kind is told by its extension, and an unknown one is a log.

    A single operation also settles what a source leaves open, such as which GEMM a list of M, N and K is for. Among
    several, or else among those that are `likely`, a list is for the only one that it fits.
    """
    workload, named, traces = Workload(serving=serving or Serving()), sole(ops), []
    for source in sources:
        path = Path(source)
        if path.is_dir():
            path /= "config.json"
        suffix = kind_of(path)
        if shipped := _shipped(source):
            _read_csv(shipped, ops, bare_operations(), workload)
        elif not path.exists():
            _read_argument(source, named, workload)
        elif suffix in (".csv", ".tsv"):
            _read_csv(path, ops, ops or likely, workload)
        elif (suffix == ".json" or is_gzipped(path)) and path.is_file() and is_trace(path):
            traces.append(path)
        elif suffix == ".json" and path.is_file() and is_observation(path):
            add_observation(read_observation(path), workload)
        elif suffix == ".json":
            add_model(path, workload)
        elif suffix in (".yml", ".yaml"):
            _read_task(path, named, workload)
        else:
            read_log(path, workload, named)
    if traces:
        read_traces(traces, workload)
    if question:
        add_launch(question, workload, tell)
    if ops:
        unwanted = {request.shape for request in workload.requests if op_of(request.shape) not in ops}
        workload.others.update(op_of(shape).label for shape in unwanted)
        workload.requests = [request for request in workload.requests if request.shape not in unwanted]
    layers = dict.fromkeys(
        (request.shape.with_batch(1), request.is_model, workload.options_for(request))
        for request in workload.requests
        if not request.is_observed
    )
    modelled = {shape for shape, is_model, _ in layers if is_model}
    workload.notes += dict.fromkeys(
        remark
        for shape, is_model, options in layers
        if is_model or shape not in modelled
        for remark in op_of(shape).sources.remarks(shape, options, is_model)
    )
    return workload


def shipped_lists() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled("configs/shapes").glob("*.csv"))}


def _shipped(source: str) -> Path | None:
    """Returns the file of a shipped list, or of a copy under its name. We know what these are for."""
    path = Path(source)
    if path.is_file():
        return path if path.name in (shipped.name for shipped in shipped_lists().values()) else None
    return shipped_lists().get(source)


def _read_argument(source: str, named: Operation | None, workload: Workload) -> None:
    try:
        shape = typed_shape(source, named)
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None
    if shape is None:
        absent = "no such file as config.json in it" if Path(source).is_dir() else "no such file"
        lists = ", ".join(shipped_lists())
        raise InputError(
            f"{source}: {absent}. Name a file, a model's directory, a shape such as 16x2112x7168, or a shipped list "
            f"({lists}). A model on the hub goes into its launch command, after --"
        )
    workload.requests.append(Request(shape, source))


def _read_csv(path: Path, ops: Collection[Operation], likely: Collection[Operation], workload: Workload) -> None:
    file = read_csv(path, {OP_COLUMN, *known_columns()})
    side_by_side = [op for op in bare_operations() if set(op.table.shape_type.SIZES) <= set(file.columns)]
    if OP_COLUMN in file.columns or len(side_by_side) > 1:  # as in our dispatch.csv and trials.csv
        shape_of: Callable[[Cells], Shape] = stored_shape
    else:
        op = identify(file, sole(ops), likely)
        shape_type = op.table.shape_type
        file.require(shape_type.SIZES)
        missing = [column for column in shape_type.FORMAT_COLUMNS if column not in file.columns]
        if missing and op not in ops:
            usual = ", ".join(op.examples[0].cells()[column] for column in missing)
            raise InputError(
                f"{path}:{file.header_line}: it does not say which number format these shapes have. Add the columns "
                f"{', '.join(missing)}, or give --op {op.name} to take {usual}"
            )
        shape_of = shape_type.from_cells
    for record in file.records:
        origin = f"{path}:{record.line}"
        try:
            if record.fault:
                raise ValueError(record.fault)
            workload.requests.append(Request(shape_of(record.cells), origin))
        except ValueError as error:
            workload.refusals.append(Refusal(origin, str(error)))


def _read_task(path: Path, named: Operation | None, workload: Workload) -> None:
    """Returns the benchmark cases of a GPU MODE task, which are what it is ranked on; else its tests."""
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
            workload.requests.append(Request(_task_shape(case, named), origin))
        except ValueError as error:
            workload.refusals.append(Refusal(origin, str(error)))


def _task_shape(case: object, named: Operation | None) -> Shape:
    given = case.items() if isinstance(case, dict) else ()
    sizes = {str(name).lower().replace("_", ""): value for name, value in given if isinstance(value, int)}
    for op in (*filter(None, [named]), *bare_operations()):
        shape: Shape | None = op.sources.from_task(sizes)
        if shape:
            return shape
    raise ValueError("it needs whole numbers m, n and k, or bs, dhidden, dexpert, nroutedexperts and nexpertspertoken")


def typed_shape(text: str, named: Operation | None = None) -> Shape | None:
    """Returns the shape, or None if the text is not meant as one. Raises ValueError.

    Without a prefix it is of the `named` operation if the sizes fit that, and else of the one that they stand for.
    """
    if not (match := _TYPED.fullmatch(text)):
        return None
    sizes = re.findall(_NUMBER, match["sizes"])
    possible = [op_named(match["op"])] if match["op"] else [*filter(None, [named]), *bare_operations()]
    fitting = [op.table.shape_type for op in possible if len(op.table.shape_type.SIZES) == len(sizes)]
    if not fitting:
        forms = (f"{'x'.join(map(str.upper, op.table.shape_type.SIZES))} for {op.name}" for op in possible)
        raise ValueError(f"a shape is {', or '.join(forms)}")
    shape_type = fitting[0]
    cells, others = dict(zip(shape_type.SIZES, sizes, strict=True)), shape_type.COLUMNS[len(sizes) :]
    for title, cell in re.findall(r":(\w+)=([^:]+)", match["cells"]):
        if not (column := column_finder(others)(title)):
            raise ValueError(
                f"{shape_type.OP} has no {title}; beside its sizes it has {', '.join(others) or 'nothing'}"
            )
        cells[column] = cell
    return shape_type.from_cells(cells)
