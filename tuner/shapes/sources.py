"""Turns what the user names on the command line into shapes."""

import re
from collections.abc import Iterable
from pathlib import Path

import yaml

from tuner.csv_files import read_csv
from tuner.errors import InputError
from tuner.files import bundled, read_text
from tuner.shapes import SHAPE_COLUMNS, GemmShape, MoeShape, shape_from_cells, shape_from_sizes
from tuner.shapes.logs import read_log
from tuner.shapes.models import Serving, read_model
from tuner.shapes.padding import round_up
from tuner.shapes.reading import Reading, Refusal, Request

_TYPED = re.compile(r"\(?\s*[-+]?[\d.]+(\s*[x\u00d7,]\s*[-+]?[\d.]+)+\s*\)?", re.IGNORECASE)
_NAMED = re.compile(r"\s*m\s*[=:]\s*(\d+)[\s,]+n\s*[=:]\s*(\d+)[\s,]+k\s*[=:]\s*(\d+)\s*", re.IGNORECASE)


def read_sources(sources: Iterable[str], serving: Serving | None = None) -> Reading:
    """A file's kind is told by its extension, and any that is not known is a log."""
    reading = Reading()
    for source in sources:
        path = Path(source)
        if path.is_dir():
            path /= "config.json"
        suffix = path.suffix.lower()
        if not path.exists():
            _read_argument(source, reading)
        elif suffix in (".csv", ".tsv"):
            _read_csv(path, reading)
        elif suffix == ".json":
            read_model(path, serving or Serving(), reading)
        elif suffix in (".yml", ".yaml"):
            _read_task(path, reading)
        else:
            read_log(path, reading)
    return reading


def shipped_lists() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled("configs/shapes").glob("*.csv"))}


def _read_argument(source: str, reading: Reading) -> None:
    if source in shipped_lists():
        _read_csv(shipped_lists()[source], reading)
    elif _TYPED.fullmatch(source) or _NAMED.fullmatch(source):
        try:
            reading.requests.append(Request(shape_from_sizes(re.findall(r"[-+]?[\d.]+", source)), source))
        except ValueError as error:
            raise InputError(f"{source}: {error}") from None
    else:
        raise InputError(
            f"{source}: no such file{' as config.json in it' if Path(source).is_dir() else ''}, "
            f"no shape such as 16x2112x7168, and none of the shipped lists ({', '.join(shipped_lists())})"
        )


def _read_csv(path: Path, reading: Reading) -> None:
    file = read_csv(path, SHAPE_COLUMNS)
    is_moe = any(column in file.columns for column in MoeShape.SIZES)
    file.require(MoeShape.SIZES if is_moe else GemmShape.SIZES)
    for record in file.records:
        origin = f"{path}:{record.line}"
        try:
            if record.fault:
                raise ValueError(record.fault)
            reading.requests.append(Request(shape_from_cells(record.cells), origin))
        except ValueError as error:
            reading.refusals.append(Refusal(origin, str(error)))


def _read_task(path: Path, reading: Reading) -> None:
    """The benchmark cases of a GPU MODE task, which are what it is ranked on; else its tests."""
    try:
        task = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: not YAML: {' '.join(str(error).split())}") from None
    cases = (task.get("benchmarks") or task.get("tests")) if isinstance(task, dict) else None
    if not isinstance(cases, list):
        raise InputError(f"{path}: no list of benchmarks or tests, as a GPU MODE task.yml has")
    for number, case in enumerate(cases, start=1):
        origin = f"{path}: case {number}"
        try:
            reading.requests.append(Request(_task_shape(case), origin))
        except ValueError as error:
            reading.refusals.append(Refusal(origin, str(error)))


def _task_shape(case: object) -> GemmShape | MoeShape:
    given = case.items() if isinstance(case, dict) else ()
    sizes = {str(name).lower().replace("_", ""): value for name, value in given if isinstance(value, int)}
    if sizes.keys() >= {"m", "n", "k"}:
        return shape_from_sizes([str(sizes[name]) for name in "mnk"])
    if sizes.keys() >= {"bs", "dhidden", "dexpert", "nroutedexperts", "nexpertspertoken"}:
        shared = sizes.get("nsharedexperts", 0)
        dims = [round_up(sizes[name], 256) for name in ("dhidden", "dexpert")]  # as the task pads its weights
        counts = [sizes["nroutedexperts"] + shared, sizes["nexpertspertoken"] + shared]
        return shape_from_sizes([str(size) for size in (sizes["bs"] * sizes.get("seqlen", 1), *dims, *counts)])
    raise ValueError("it needs whole numbers m, n and k, or bs, dhidden, dexpert, nroutedexperts and nexpertspertoken")
