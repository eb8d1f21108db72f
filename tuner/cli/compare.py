"""`compare`."""

import os
import re
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tuner.aiter.tree import AiterTree
from tuner.cli import common
from tuner.cli.common import progress_bar
from tuner.cli.run import Cache, adopt
from tuner.core.machine import Device
from tuner.core.statistics import SLOWER, verdict
from tuner.deploy.delivery import delivered
from tuner.deploy.fitting import fit
from tuner.deploy.server import Server, own_variables
from tuner.measure.end_to_end import (
    READY_TIMEOUT_S,
    WALL_TIME,
    LoadTest,
    Metric,
    Reading,
    health_url,
    run_command,
    run_pairs,
)
from tuner.report.comparison import benchmark_json, benchmark_text, comparison_json, comparison_text, step_verdict
from tuner.report.delivery import delivery_line
from tuner.report.text import caveat
from tuner.support.errors import InputError, SetupError
from tuner.tables.comparison import Benchmark, Comparison, results_digest, write_comparison
from tuner.tables.directory import Tuned
from tuner.tuning.context import Progress
from tuner.tuning.remembering import remembered
from tuner.tuning.steps import TunedModel, compare_steps
from tuner.workload.launch import Launch
from tuner.workload.models.config import Serving, call_options
from tuner.workload.models.engines import RULES
from tuner.workload.observed_calls import match_device
from tuner.workload.sources import read_sources
from tuner.workload.steps import served_models

_Measure = Callable[[Mapping[str, str]], Reading]  # one run, under these variables


class Better(str, Enum):
    HIGHER = "higher"
    LOWER = "lower"


def compare(
    directory: common.Results,
    subject: Annotated[
        list[str] | None,
        Argument(
            metavar="[MODEL | -- COMMAND...]",
            help="A workload.json or a config.json, by default what DIR was tuned for; or your benchmark or server.",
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
    load: Annotated[
        str | None, Option(metavar="'COMMAND'", help="Run this against COMMAND, a server, once that is ready.")
    ] = None,
    ready: Annotated[
        str | None, Option(metavar="URL", help="It answers once the server is ready. Default: /health on its --port.")
    ] = None,
    ready_timeout: Annotated[
        float, Option(min=0.1, metavar="SECONDS", help="For each start of the server.")
    ] = READY_TIMEOUT_S,
    cache: Cache = None,
    aiter: common.Aiter = None,
    as_json: common.Json = False,
) -> None:
    """Measure what the tables save: in a model's step, or end to end. Slower or wrong exits 1."""
    common.use_aiter(aiter)
    if ready and not load:
        raise InputError("--ready is for a server that is given a --load")
    first = Path(subject[0] if subject else directory)
    if subject and (load or len(subject) > 1 or not (first.is_dir() or first.suffix.lower() == ".json")):
        metric, shell = _metric(figure, better), dict(os.environ)
        launch = _launch(subject)
        if load:
            client = Launch.of([load])
            client.program()
            url = ready or health_url(launch.words, client.words)
            measure: _Measure = LoadTest(launch, client, shell | dict(client.variables), url, ready_timeout, metric)
            programs = f"{_named(launch)} under {_named(client)}"
        else:
            measure, programs = partial(run_command, launch, metric=metric or WALL_TIME), _named(launch)
        found = _compare_runs(directory, AiterTree.at(aiter), cache, launch, measure, programs, pairs or 6, warmup)
        common.show(as_json, benchmark_json(found), benchmark_text(found))
        _save(directory, found)
        raise typer.Exit(int(verdict(found.figures[0].speedup) == SLOWER))
    if load or figure:
        raise InputError("--load and --figure need a command after --")

    serving = Serving(tp, ep, max_tokens, call_options(call, gate_mode=gate_mode), engine, quant)
    comparison = _compare_model(directory, first if subject else None, serving, batch, pairs or 30)
    common.show(as_json, comparison_json(comparison), comparison_text(comparison))
    _save(directory, comparison)
    raise typer.Exit(
        int(bool(comparison.faults) or not comparison.steps or SLOWER in map(step_verdict, comparison.steps))
    )


def _save(directory: Path, found: Comparison | Benchmark) -> None:
    try:
        write_comparison(directory, found)
    except OSError as error:
        common.tell([f"{error.filename}: {error.strerror}, so report will not show this result"], "warning")


def _compare_model(
    directory: Path, path: Path | None, serving: Serving, batch: list[int] | None, rounds: int
) -> Comparison:
    tuned = Tuned.require(directory)
    if not (run := tuned.manifest.run) or run.mode != "live":
        raise InputError(f"{directory}: it holds no results of a live run, so there is nothing to launch")
    workload = read_sources([str(path)], serving) if path else remembered(directory, serving)
    server = Server.starting(directory, AiterTree.installed(), run)
    match_device(workload, device := Device(run.device.gfx, run.device.cu_num), ())
    if not (served := served_models(workload, server, device)):
        raise InputError(f"{path}: neither a workload.json nor a config.json, so it has no steps")
    fitted = fit(directory, tuned, server, (device.gfx, device.cu_num))
    common.tell((f"{key}: {cause}" for key, cause in fitted.left_out.items()), "left out")
    model = TunedModel(served[0], server, tuned.manifest.entries, run.device, fitted.triton)
    if served[0].sizes and (absent := set(batch or ()) - set(served[0].sizes)):
        raise InputError(
            f"the engine has no step of {min(absent)} tokens; it has {', '.join(map(str, served[0].sizes))}"
        )
    batches = batch or model.batches()
    if not batches or not all(model.step(size)[0] for size in batches):
        remedy = "; give the flags that tune had" if path else ""
        raise InputError(
            f"{directory}: none of the layers of {served[0].name} is tuned here at some batch size{remedy}"
        )
    if workload.models and not workload.serving.engine:
        common.tell([f"no --engine, so this is the step of {RULES[workload.serving.engines[0]].label}"])
    with progress_bar() as watcher:
        comparison = compare_steps(directory, fitted, model, batches, rounds, watcher)
    common.tell(filter(None, [caveat(run.mode, model.device.gfx)]))
    return comparison


def _metric(figure: str | None, better: Better | None) -> Metric | None:
    if (figure is None) != (better is None):
        raise InputError("--figure and --better higher|lower go together; without them, the wall time is compared")
    try:
        return Metric(f"--figure {figure}", better is Better.HIGHER, re.compile(figure)) if figure else None
    except re.error as error:
        raise InputError(f"--figure is not a regular expression: {error}") from None


def _launch(words: list[str]) -> Launch:
    try:
        launch = adopt(words)[0]
    except InputError as error:
        raise InputError(f"{words[0]}: neither a model's config.json nor a program that can be run ({error})") from None
    if (Path(launch.words[0]).name, *launch.words[1:2]) == ("aiter-tuner", "run"):
        raise InputError("give the server's own command, since compare starts it with the tables and without them")
    return launch


def _named(launch: Launch) -> str:
    """Returns the program with its subcommand or module. Its other words may hold secrets."""
    program, *rest = launch.words
    more = rest[1:2] if rest[:1] == ["-m"] else takewhile(("bench", "serve").__contains__, rest)
    return " ".join([Path(program).name, *more])


def _compare_runs(
    directory: Path,
    tree: AiterTree | None,
    cache: Path | None,
    launch: Launch,
    measure: _Measure,
    programs: str,
    pairs: int,
    warmup: int,
) -> Benchmark:
    own, runs, tables = own_variables(directory, os.environ), count(), results_digest(directory)
    with delivered(directory, tree, own, cache) as (delivery, _):
        if not (delivery.variables or delivery.site):
            raise SetupError(f"{delivery_line(delivery)}. So there is nothing to compare")
        common.tell([delivery_line(delivery)])
        with progress_bar() as watcher:

            def once(is_tuned: bool) -> Reading:
                side = "with the tables" if is_tuned else "without the tables"
                watcher(Progress("running", next(runs), 2 * (warmup + pairs), side))
                return measure(delivery.over(own) if is_tuned else own)

            return Benchmark(programs, delivery_line(delivery), tables, run_pairs(once, pairs, warmup))
