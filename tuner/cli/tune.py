"""`tune`."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Annotated

import psutil
import typer
from typer import Argument, Option

from tuner.cli import common
from tuner.cli.common import progress_bar
from tuner.core.machine import named_device
from tuner.core.settings import Routing, Settings
from tuner.ops.identity import held_by
from tuner.ops.registry import op_of
from tuner.report.summary import workload_notes
from tuner.report.text import columns, duration
from tuner.runners.planning import PlanningRunner
from tuner.support.errors import InputError
from tuner.support.run_log import run_log
from tuner.tuning import costs
from tuner.tuning.job import Job, Sampler, parse_duration
from tuner.tuning.output import Output, held, require_harmless_outputs
from tuner.tuning.start import open_runner, read_job_sources, wanted_rows
from tuner.workload.model_calls import engine_steps
from tuner.workload.models.config import Serving, call_options

if TYPE_CHECKING:
    from tuner.runners import Runner
    from tuner.tuning.context import Run
    from tuner.tuning.plan import Plan


def tune(
    ctx: typer.Context,
    sources: Annotated[
        list[str] | None, Argument(help=f"{common.SOURCES_HELP} Without any, shipped shapes that suit the device.")
    ] = None,
    out: Annotated[
        Path,
        Option(
            "--out",
            "-o",
            "--tune_file",
            metavar="DIR",
            help="Where the tables go, or a table FILE.csv to update in place.",
        ),
    ] = Path("out"),
    trials: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Candidates for each shape. Default: until more are unlikely to pay."),
    ] = None,
    time_budget: Annotated[
        str | None, Option(metavar="TIME", help="For the whole run, such as 10m. The shapes that matter most go first.")
    ] = None,
    exhaustive: Annotated[
        bool, Option("--exhaustive", help="Measure every candidate in full, as a recording.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only list the shapes and the expected time. With --device, it needs no GPU.")
    ] = False,
    device: common.Gpu = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, metavar="S", help="For the search and the data.")] = 0,
    sampler: Annotated[
        Sampler, Option(case_sensitive=False, help="What picks the next candidate.")
    ] = Sampler.SURROGATE,
    replay: Annotated[
        Path | None,
        Option(metavar="FILE", help="Take the times from a trials.csv or aiter's profile file, and use no GPU."),
    ] = None,
    warm_start: Annotated[list[Path] | None, Option(metavar="DIR", help="An earlier run to learn from.")] = None,
    op: common.Ops = None,
    family: Annotated[
        list[str] | None, Option(metavar="NAME", help="Search only these families of kernels, which doctor lists.")
    ] = None,
    space: Annotated[list[Path] | None, Option(metavar="FILE", help="A search space of your own, in TOML.")] = None,
    aiter_triton: Annotated[bool, Option("--aiter-triton", help="Run aiter's Triton GEMMs on NVIDIA too.")] = False,
    tp: common.Tp = 1,
    ep: common.Ep = 1,
    max_tokens: common.MaxTokens = Serving.max_tokens,
    engine: common.EngineName = None,
    quant: common.QuantName = None,
    gate_mode: common.GateMode = None,
    bias: Annotated[bool | None, Option("--bias/--no-bias", help="Whether the MoE call has biases.")] = None,
    swiglu_limit: Annotated[float | None, Option(min=0, metavar="X", help="The MoE's clamp on gate and up.")] = None,
    hidden_pad: Annotated[int | None, Option(min=0, metavar="N", help="How much of model_dim is padding.")] = None,
    intermediate_pad: Annotated[int | None, Option(min=0, metavar="N", help="How much of inter_dim is.")] = None,
    call: common.Call = None,
    routing: Annotated[Routing, Option(case_sensitive=False, help="How tokens choose experts.")] = Routing.SOFTMAX,
    shared_experts: Annotated[
        int | None,
        Option(min=0, metavar="N", help="Experts that every token uses. Default: one if the expert count is odd."),
    ] = None,
    gpus: Annotated[
        int | None, Option("--mp", min=1, metavar="N", help="Use at most this many GPUs. Default: all.")
    ] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="A Ray cluster to join, or local.")] = None,
    timeout: Annotated[
        float, Option(min=0.1, metavar="SECONDS", help="When a trial counts as hung.")
    ] = Settings.timeout_s,
    err_ratio: Annotated[
        float | None,
        Option(
            "--errRatio",
            min=0,
            max=1,
            metavar="X",
            help=f"The share of a GEMM's elements that may be 1% off. Default: {Settings.err_ratio}.",
        ),
    ] = None,
    warmup: Annotated[int, Option(min=0, max=10_000, metavar="N", help="Samples to discard.")] = Settings.warmup,
    iters: Annotated[int, Option(min=1, max=10_000, metavar="N", help="The most samples in a trial.")] = Settings.iters,
    untuned: Annotated[list[str] | None, Option("-i", "--untune_file", metavar="FILE", help="A source.")] = None,
    profile_file: Annotated[
        Path | None, Option("-o2", "--profile_file", metavar="FILE", help="A copy of this run's trials.")
    ] = None,
    retune_all: Annotated[bool, Option("--all", help="With -o FILE.csv, also tune shapes that have a row.")] = False,
    split_k: Annotated[bool, Option("-k", "--splitK", help="Accepted; split-K is always searched.")] = False,
    live: common.Live = False,
    aiter: common.Aiter = None,
    as_json: common.Json = False,
) -> None:
    """Find, validate and verify the best kernel for each shape. The same command again resumes."""
    started = time.monotonic() - (time.time() - psutil.Process().create_time())
    if exhaustive and (trials or time_budget):
        raise InputError("--exhaustive tries everything, so it takes no --trials or --time-budget")
    if device is not None and (ray or replay or not dry_run):
        raise InputError("--device plans for a GPU that is elsewhere, so it needs --dry-run, and no --ray or --replay")
    try:
        time_budget_s = parse_duration(time_budget) if time_budget is not None else None
    except ValueError as error:
        raise InputError(f"--time-budget: {error}") from None
    common.use_aiter(aiter)
    options = call_options(
        call,
        gate_mode=gate_mode,
        bias=bias,
        swiglu_limit=swiglu_limit,
        hidden_pad=hidden_pad,
        intermediate_pad=intermediate_pad,
        shared_experts=shared_experts,
    )
    job = Job(
        out=out,
        sources=(*(sources or ()), *(untuned or ())),
        serving=Serving(tp, ep, max_tokens, options, engine, quant, named_device(device)),
        ops=common.all_named(op),
        likely_ops=() if op or Output.directory_of(out) == out else held_by(out),
        families=tuple(family or ()),
        aiter_triton=aiter_triton,
        spaces=tuple(space or ()),
        trials=trials,
        time_budget_s=time_budget_s,
        exhaustive=exhaustive,
        sampler=sampler,
        warm_starts=tuple(warm_start or ()),
        settings=Settings(
            seed=seed,
            routing=routing,
            shared_experts=shared_experts,
            err_ratio=Settings.err_ratio if err_ratio is None else err_ratio,
            err_ratio_binds=err_ratio is not None,
            warmup=warmup,
            iters=iters,
            timeout_s=timeout,
        ),
        gpus=gpus,
        ray=ray,
        replay=replay,
        profile_file=profile_file,
        question=common.question_of(ctx, device, aiter, live),
    )
    require_harmless_outputs(job)
    with common.asking() as tell:
        workload = read_job_sources(job, tell)
    common.tell(workload_notes(workload))
    if not (ray or replay):
        Thread(target=_import_ahead).start()
    with (
        nullcontext() if dry_run else held(Output.directory_of(out)),
        nullcontext() if dry_run else run_log(Output.directory_of(out)),
        progress_bar() as progress,
        nullcontext(PlanningRunner(job.serving.device, gpus)) if device else open_runner(job) as runner,
    ):
        from tuner.tuning.context import Run
        from tuner.tuning.plan import make_plans
        from tuner.tuning.run import tune

        run = Run(job, runner, progress, started, workload)
        rows, refusals = wanted_rows(job, workload, runner.machine, runner)
        kept = [] if retune_all else [row for row in rows if run.output.is_settled(run.scope.key(row.shape))]
        if kept:
            common.tell([f"{len(kept)} of the shapes have a row in {out} already; --all tunes them too"])
        rows = [row for row in rows if row not in kept]
        if dry_run:
            plans, unusable = make_plans(run, rows, probe=False)
            common.tell([*refusals, *unusable], "skipped")
            _show_plans(plans, run, as_json)
            raise typer.Exit(int(bool(refusals or unusable)))
        summary = tune(run, rows)
    summary.refusals[:0] = refusals
    if summary.refusals and not (summary.results or kept or summary.interrupted):
        raise InputError("\n".join(["no shape can be tuned", *map(str, summary.refusals)]))
    ops = {op_of(result.key.shape) for result in summary.results if result.entry}
    common.finish(summary, as_json, engine_steps(engine, ops) if workload.models or engine else [])


def _import_ahead() -> None:
    """Loads Optuna, SciPy and pandas while the workers start."""
    import_module("tuner.tuning.run")
    import_module("pandas")


def _seconds(plan: "Plan", runner: "Runner") -> float:
    device = runner.machine.device
    call_s = costs.call_seconds(plan.shape, device)
    race_s = costs.race_seconds(plan.shape, device, costs.USUAL_FINALISTS, call_s) / runner.devices
    race_s += plan.audit_compile_s
    return plan.expected_trials * plan.trial_seconds + race_s + costs.proof_seconds(plan.shape, device, call_s)


def _show_plans(plans: Sequence["Plan"], run: "Run", as_json: bool) -> None:
    job, runner = run.job, run.runner
    seconds = [0.0 if job.replay else _seconds(plan, runner) for plan in plans]
    starting = 0.0 if job.replay else costs.START_S + costs.PROOF_START_S
    total = min(sum(seconds) + starting, job.time_budget_s or float("inf"))
    listed = [
        {"shape": str(plan.shape), "candidates": len(plan.candidates), "trials": plan.trials, "seconds": round(cost, 1)}
        for plan, cost in zip(plans, seconds, strict=True)
    ]
    rows = [
        (plan.shape, len(plan.candidates), plan.trials, duration(cost))
        for plan, cost in zip(plans, seconds, strict=True)
    ]
    trials = sum(plan.trials for plan in plans)
    closing = f"{len(plans)} shapes and at most {trials:,} trials on {runner.machine.device}: roughly {duration(total)}"
    text = f"{columns(('shape', 'candidates', 'trials', 'time'), rows)}\n{closing}"
    data = {"shapes": listed, "trials": trials, "seconds": round(total), "warnings": run.warnings}
    common.show(as_json, {**data, "untuned": run.workload.untuned}, text)
