"""`compare`."""

import re
import shutil
from dataclasses import replace
from enum import Enum
from itertools import count
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tuner.aiter.tree import AiterTree
from tuner.cli import common
from tuner.cli.common import progress_bar
from tuner.core.machine import Device
from tuner.core.statistics import SLOWER, verdict
from tuner.deploy.server import Server
from tuner.measure.benchmark import Pairs, environments, run_once, run_pairs
from tuner.report.comparison import comparison_json, comparison_text, pairs_json, pairs_text, step_verdict
from tuner.report.text import caveat
from tuner.support.errors import InputError
from tuner.tables.comparison import write_comparison
from tuner.tables.directory import WORKLOAD_FILE, Tuned
from tuner.tuning.context import Progress
from tuner.tuning.steps import TunedModel, compare_steps
from tuner.workload.models.config import Serving, call_options
from tuner.workload.models.engines import RULES
from tuner.workload.observed_calls import match_device
from tuner.workload.sources import read_sources
from tuner.workload.steps import served_models


class Better(str, Enum):
    HIGHER = "higher"
    LOWER = "lower"


def compare(
    directory: common.Results,
    subject: Annotated[
        list[str] | None,
        Argument(
            metavar="[MODEL | -- COMMAND...]",
            help="A workload.json, which by default is DIR's; a config.json or its directory; or your own benchmark.",
        ),
    ] = None,
    tp: common.Tp = 1,
    ep: common.Ep = 1,
    max_tokens: common.MaxTokens = Serving.max_tokens,
    engine: common.EngineName = None,
    quant: common.QuantName = None,
    gate_mode: common.GateMode = None,
    call: common.Call = None,
    batch: Annotated[
        list[int] | None,
        Option(
            min=1,
            max=2**20,
            metavar="N",
            help="Tokens in a step. Repeatable. Default: 1, 4, 16 and so on, as far as tuned.",
        ),
    ] = None,
    pairs: Annotated[
        int | None, Option(min=2, max=10_000, metavar="N", help="Default: up to 30 for a model, 6 for a command.")
    ] = None,
    warmup: Annotated[int, Option(min=0, max=100, metavar="N", help="Pairs of the command to discard.")] = 1,
    figure: Annotated[
        str | None,
        Option(metavar="REGEX", help="The figure is this pattern's group, or the number after it. Default: wall time."),
    ] = None,
    better: Annotated[Better | None, Option(case_sensitive=False, help="Which way the figure is better.")] = None,
    aiter: common.Aiter = None,
    as_json: common.Json = False,
) -> None:
    """Measure what env.sh saves: in a step of a model, or in your own benchmark. Slower or wrong exits 1."""
    common.use_aiter(aiter)
    if not subject and not (directory / WORKLOAD_FILE).is_file():
        raise InputError(f"{directory}: it was not tuned from a launch command, so name the model or your benchmark")
    subject = subject or [str(directory / WORKLOAD_FILE)]
    first = Path(subject[0])
    if len(subject) > 1 or not (first.is_dir() or first.suffix.lower() == ".json"):
        found = _compare_command(directory, subject, pairs or 6, warmup, figure, better)
        common.show(as_json, pairs_json(found), pairs_text(found, "figure" if figure else "s"))
        raise typer.Exit(int(verdict(found.speedup) == SLOWER))

    path = first / "config.json" if first.is_dir() else first
    serving = Serving(tp, ep, max_tokens, call_options(call, gate_mode=gate_mode), engine, quant)
    tuned = Tuned.require(directory)
    if not (run := tuned.manifest.run) or run.mode != "live":
        raise InputError(f"{directory}: it holds no results of a live run, so there is nothing to launch")
    server = Server.found(directory, AiterTree.installed(), run)
    workload = read_sources([str(path)], replace(serving, engine=serving.engines[0]))
    match_device(workload, device := Device(run.device.gfx, run.device.cu_num), ())
    if not (served := served_models(workload, server, device)):
        raise InputError(f"{path}: neither a workload.json nor a config.json, so it has no steps")
    model = TunedModel(served[0], server, tuned.manifest.entries, run.device)
    if served[0].sizes and (absent := set(batch or ()) - set(served[0].sizes)):
        raise InputError(
            f"the engine has no step of {min(absent)} tokens; it has {', '.join(map(str, served[0].sizes))}"
        )
    batches = batch or model.batches()
    if not batches or not all(model.step(size)[0] for size in batches):
        raise InputError(
            f"{directory}: none of the layers of {path} is tuned here at some batch size; give the flags that tune had"
        )
    if workload.models and not engine:
        common.tell([f"no --engine, so this is the step of {RULES[serving.engines[0]].label}"])
    with progress_bar() as watcher:
        comparison = compare_steps(directory, tuned, model, batches, pairs or 30, watcher)
    write_comparison(directory, comparison)
    common.tell(filter(None, [caveat(run.mode, model.device.gfx)]))
    common.show(as_json, comparison_json(comparison), comparison_text(comparison))
    raise typer.Exit(
        int(bool(comparison.faults) or not comparison.steps or SLOWER in map(step_verdict, comparison.steps))
    )


def _compare_command(
    directory: Path, command: list[str], pairs: int, warmup: int, figure: str | None, better: Better | None
) -> Pairs:
    if not shutil.which(command[0]):
        raise InputError(f"{command[0]}: neither a model's config.json nor a program that can be run")
    if (figure is None) != (better is None):
        raise InputError("--figure and --better higher|lower go together; without them, the wall time is compared")
    try:
        pattern = re.compile(figure) if figure else None
    except re.error as error:
        raise InputError(f"--figure is not a regular expression: {error}") from None
    sides, runs = environments(directory), count()
    with progress_bar() as watcher:

        def once(is_tuned: bool) -> float:
            watcher(
                Progress("running", next(runs), 2 * (warmup + pairs), "with env.sh" if is_tuned else "without env.sh")
            )
            return run_once(command, sides[is_tuned], pattern)

        return run_pairs(once, pairs, warmup, better is Better.HIGHER)
