"""Options and ways of printing that several commands share."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import progress as bars
from rich.console import Console

from tuner.aiter.tree import AiterTree
from tuner.cli.help import LAUNCH
from tuner.core.layers import Quant
from tuner.core.machine import named_device
from tuner.core.table import Table
from tuner.ops.identity import open_table
from tuner.ops.operation import Operation
from tuner.ops.registry import OPERATIONS, op_named
from tuner.report.summary import summary_json, summary_text
from tuner.report.text import duration, folded
from tuner.support.errors import InputError
from tuner.tables.directory import Tuned
from tuner.tuning.context import Progress, Watcher
from tuner.workload.asking import Question
from tuner.workload.launch import Launch
from tuner.workload.models.engines import Engine

if TYPE_CHECKING:
    from tuner.tuning.run import Summary

SOURCES_HELP = (
    "CSV files, server logs, profiler traces, a workload.json or config.json, a task.yml, shipped lists, "
    "or shapes such as 16x2112x7168."
)
INTERRUPTED = 130
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Aiter = Annotated[Path | None, typer.Option(metavar="DIR", help="An aiter source tree, instead of the installed one.")]
Op = Annotated[
    str | None, typer.Option("--op", metavar="NAME", help="The tables' operation, where they leave it open.")
]
Ops = Annotated[
    list[str] | None,
    typer.Option(
        "--op",
        metavar="NAME",
        help="Only this table's shapes, such as bf16 or fmoe. It also says what a bare list is for. Repeatable.",
    ),
]
Results = Annotated[Path, typer.Argument(metavar="DIR", help="The --out of a tuning run.")]
Tp = Annotated[int, typer.Option(min=1, metavar="N", help="Tensor-parallel ranks, for a config.json.")]
Ep = Annotated[int, typer.Option(min=1, metavar="N", help="Expert-parallel ranks. MoE calls then have an expert mask.")]
MaxTokens = Annotated[
    int | None, typer.Option(min=1, max=2**20, metavar="N", help="The largest batch. Default: the engine's, or 32768.")
]
Gpu = Annotated[
    str | None,
    typer.Option(
        "--device",
        "--gfx",
        metavar="GPU",
        help="The server's GPU: a name such as mi300x, or an architecture and a CU count such as gfx950:128.",
    ),
]
Live = Annotated[bool, typer.Option("--live", help="Start the launch command for real, and record it.")]
EngineName = Annotated[
    Engine | None, typer.Option(case_sensitive=False, help="The server, for a config.json. Default: all three.")
]
QuantName = Annotated[
    Quant | None,
    typer.Option(
        case_sensitive=False,
        metavar="FORMAT",
        help=f"In place of a config.json's quantisation: {', '.join(Quant)}. Plain fp8 has blocks of 128 x 128.",
    ),
]
GateMode = Annotated[
    str | None, typer.Option(metavar="MODE", help="The layout of a MoE's gate and up rows: separated or interleave.")
]
Call = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="Another option of the MoE call, such as beta=4 or spare_slot=1."),
]
_QUIET_S = 15.0  # at most this long between two lines


def use_aiter(directory: Path | None) -> None:
    """Make that tree the installed one, for this process and its workers."""
    if directory and (tree := AiterTree.at(directory)):
        sys.path.insert(0, str(tree.root))


def question_of(ctx: typer.Context, device: str | None, aiter: Path | None, is_live: bool) -> Question | None:
    """Returns what to ask the engine, if the command line ends in a launch command."""
    if LAUNCH not in ctx.meta:
        if is_live:
            raise InputError("--live has nothing to start; put the server's launch command after --")
        return None
    gpu, tree = named_device(device) if device else None, AiterTree.at(aiter) if aiter else None
    return Question(Launch.of(ctx.meta[LAUNCH]), gpu, tree, is_live)


@contextmanager
def asking() -> Iterator[Callable[[str], None]]:
    """Shows how far an engine has got."""
    with progress_bar() as watcher:
        yield lambda at: watcher(Progress("asking the engine", subject=at))


def named(op: str | None) -> Operation | None:
    return op_named(op) if op else None


def all_named(ops: list[str] | None) -> tuple[Operation, ...]:
    return tuple(map(op_named, ops or ()))


def read_tables(path: Path, op: Operation | None = None) -> dict[Operation, Table]:
    """Returns a table, or those of a directory."""
    if path.is_dir():
        return {found: table for found, table in Tuned.read(path).tables.items() if op in (None, found)}
    table = open_table(path, op)
    return {OPERATIONS[table.format.op]: table}


def show(as_json: bool, data: object, text: str) -> None:
    print(json.dumps(data, indent=1) if as_json else text)


def tell(lines: Iterable[object], label: str = "note") -> None:
    """Prints lines of the form "subject: words" on stderr, those with the same words folded into one."""
    for line in folded(map(str, lines)):
        print(f"{label}: {line}", file=sys.stderr)


def finish(summary: "Summary", as_json: bool, closing: Iterable[str] = (), **more: object) -> None:
    """Print a run's summary, and exit as it deserves."""
    tell(summary.refusals, "skipped")
    show(as_json, {**summary_json(summary), **more}, "\n".join([summary_text(summary), *closing]))
    raise typer.Exit(INTERRUPTED if summary.interrupted else int(not summary.is_clean))


class _Pace:
    """Words for a step, with the time that the phase has left at its pace so far."""

    def __init__(self, first: Progress) -> None:
        self.phase, self._began, self._done_before = first.phase, time.monotonic(), first.done

    def words(self, step: Progress) -> str:
        words = [f"{step.phase} {step.done}/{step.total}" if step.total else f"{step.phase} {step.done or ''}".rstrip()]
        left = step.seconds_left
        if left is None and step.total and self._done_before < step.done < step.total:
            left = (time.monotonic() - self._began) * (step.total - step.done) / (step.done - self._done_before)
        if step.subject:
            words.append(step.subject)
        if left is not None:
            words.append(f"about {duration(max(left, 0))} left")
        return ", ".join(words)


@contextmanager
def progress_bar() -> Iterator[Watcher]:
    """Without a terminal, a line comes for each phase, for each tenth of it, and after a long silence."""
    console, pace = Console(stderr=True), _Pace(Progress("starting"))
    printed: tuple[object, float] = (None, 0.0)
    parts = (bars.BarColumn(20), bars.TextColumn("{task.description}", markup=False))
    with bars.Progress(*parts, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=None)

        def update(step: Progress) -> None:
            nonlocal pace, printed, task
            if step.phase != pace.phase:
                bar.remove_task(task)
                pace, task = _Pace(step), bar.add_task(step.phase, total=step.total)
            bar.update(task, completed=step.done, total=step.total, description=pace.words(step))
            tenth = (step.phase, 10 * step.done // step.total if step.total else 0)
            if not console.is_terminal and (tenth != printed[0] or time.monotonic() > printed[1] + _QUIET_S):
                printed = (tenth, time.monotonic())
                print(pace.words(step), file=sys.stderr)

        yield update
