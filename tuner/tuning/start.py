"""From a job to a runner and the shapes to give it."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec

from tuner.deploy.server import Server
from tuner.errors import InputError, SetupError
from tuner.machine import Machine
from tuner.ops.registry import op_of, operations, sole
from tuner.runners import Runner
from tuner.runners.gpus import only_gpu_variables
from tuner.runners.local import LocalRunner, RunnerConfig
from tuner.runners.replay import ReplayRunner
from tuner.sources.files import read_sources
from tuner.sources.models import model_notes, on_device
from tuner.sources.reading import Reading, Refusal, Request
from tuner.store.directory import directory_of
from tuner.tuning.job import Job
from tuner.versions import too_old_triton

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


def read_job_sources(job: Job) -> Reading:
    """The job's shapes. Call it before any worker starts, so that bad input is refused at once."""
    reading = read_sources(job.sources, job.serving, job.ops)
    if job.sources and not reading.requests:
        causes = "".join(f"\n{refusal}" for refusal in reading.refusals)
        causes += "".join(f"\n{note}" for note in model_notes(reading, None))
        if reading.models and job.ops:
            causes += "\n--op only selects among a model's shapes; --quant and --engine decide their tables"
        raise InputError(f"{', '.join(job.sources)}: no shapes that we tune{causes}")
    return reading


def wanted_rows(
    job: Job, reading: Reading, machine: Machine, runner: Runner | None = None
) -> tuple[list[Request], list[Refusal]]:
    """The rows to tune. Without sources: those of the recording, or else the shipped ones that suit the device."""
    if isinstance(runner, ReplayRunner) and not job.sources:
        return [
            Request(shape, str(job.replay)) for shape in runner.shapes if not job.ops or op_of(shape) in job.ops
        ], []
    if not job.sources:
        lists = (op.sources.shipped_lists.get(machine.device.kind) for op in job.ops or operations())
        if not (reading := read_sources(filter(None, lists))).requests:
            raise InputError("no shapes are shipped for this operation; name a source")
    reading = on_device(reading, machine.device, job.ops, Server.found(directory_of(job.out), machine.aiter, None))
    for note in model_notes(reading, machine.aiter):
        log.info("note: %s", note)
    rows = reading.rows(machine.aiter)
    if len(rows) > MAX_SHAPES:
        raise InputError(f"{len(rows):,} shapes are more than the limit of {MAX_SHAPES:,} for one run")
    if not isinstance(runner, ReplayRunner):
        return rows, reading.refusals
    absent = {row.shape for row in rows} - set(runner.shapes)
    refusals = [Refusal(row.origin, f"{row.shape}: not in {job.replay}") for row in rows if row.shape in absent]
    return [row for row in rows if row.shape not in absent], [*reading.refusals, *refusals]
