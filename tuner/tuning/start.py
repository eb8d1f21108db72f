"""From a job to a runner and the shapes to give it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec

from tuner.aiter.tree import AiterTree
from tuner.core.machine import Machine
from tuner.core.versions import too_old_triton
from tuner.deploy.server import Server
from tuner.ops.registry import op_of, operations, sole
from tuner.runners import Runner
from tuner.runners.gpus import only_gpu_variables
from tuner.runners.local import LocalRunner, RunnerConfig
from tuner.runners.replay import ReplayRunner
from tuner.support.errors import InputError, SetupError
from tuner.tables.directory import directory_of
from tuner.tuning.job import Job
from tuner.workload.asking import without_ours
from tuner.workload.model_calls import model_notes, no_shapes, on_device
from tuner.workload.requests import Refusal, Request, Workload
from tuner.workload.sources import read_sources

MAX_SHAPES = 10_000

log = logging.getLogger(__name__)


@contextmanager
def open_runner(job: Job) -> Iterator[Runner]:
    runner: Runner
    if job.replay:
        runner = ReplayRunner(job.replay, job.settings.err_ratio, sole(job.ops))
    elif job.ray:
        if not find_spec("ray"):
            raise SetupError("--ray needs Ray: run make setup EXTRAS=ray, or install the package ray")
        with only_gpu_variables({}):  # with ROCR_VISIBLE_DEVICES alone, Ray does not even import
            from tuner.runners.ray import RayRunner

        runner = RayRunner(job.ray, RunnerConfig(job.settings, job.gpus))
    else:
        runner = LocalRunner(RunnerConfig(job.settings, job.gpus))
    with closing(runner):
        log.debug("%d x %s, with %s", runner.devices, runner.machine.device, dict(runner.machine.versions))
        if runner.machine.aiter_fault:
            raise SetupError(runner.machine.aiter_fault)
        if cause := too_old_triton(runner.machine.versions):
            log.warning("the Triton families are left out: tuning them %s", cause)
        yield runner


def read_job_sources(job: Job, tell: Callable[[str], None] = lambda phase: None) -> Workload:
    """Returns the job's shapes. Call it before any worker starts, so that bad input is refused at once."""
    question = job.question and without_ours(job.question, directory_of(job.out))
    workload = read_sources(job.sources, job.serving, job.ops, question, tell, job.likely_ops)
    if job.has_sources and not workload.requests:
        named = ", ".join(job.sources) or "the launch command"
        raise no_shapes(f"{named}: no shapes that we tune", workload, job.ops)
    return workload


def wanted_rows(
    job: Job, workload: Workload, machine: Machine, runner: Runner | None = None
) -> tuple[list[Request], list[Refusal]]:
    """Returns the rows to tune.

    Without sources: those of the recording, or else the shipped ones that suit the device.
    """
    if isinstance(runner, ReplayRunner) and not job.has_sources:
        return [
            Request(shape, str(job.replay)) for shape in runner.shapes if not job.ops or op_of(shape) in job.ops
        ], []
    if not job.has_sources:
        lists = (op.sources.shipped_lists.get(machine.device.kind) for op in job.ops or operations())
        if not (workload := read_sources(filter(None, lists))).requests:
            raise InputError("no shapes are shipped for this operation; name a source")
    workload = on_device(workload, machine.device, job.ops, Server.found(directory_of(job.out), machine.aiter, None))
    if workload.asked and runner and runner.mode == "live" and machine.device.is_amd:
        _require_the_engines_aiter(workload.asked[1].tree, machine.aiter)
    for note in model_notes(workload, machine.aiter):
        log.info("note: %s", note)
    rows = workload.rows(machine.aiter)
    if len(rows) > MAX_SHAPES:
        raise InputError(f"{len(rows):,} shapes are more than the limit of {MAX_SHAPES:,} for one run")
    if not isinstance(runner, ReplayRunner):
        return rows, workload.refusals
    absent = {row.shape for row in rows} - set(runner.shapes)
    refusals = [Refusal(row.origin, f"{row.shape}: not in {job.replay}") for row in rows if row.shape in absent]
    return [row for row in rows if row.shape not in absent], [*workload.refusals, *refusals]


def _require_the_engines_aiter(theirs: AiterTree, ours: AiterTree | None) -> None:
    if not ours or ours.version() != theirs.version():
        raise InputError(
            f"the server runs aiter {theirs.version()} from {theirs.root}, and we would tune "
            f"{ours.version() if ours else 'without one'}. Install aiter-tuner in the server's Python"
        )
