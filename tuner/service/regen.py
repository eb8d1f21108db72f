"""Which rows of a job have to be tuned again. Finding out needs no GPU and no torch."""

from collections.abc import Iterable
from dataclasses import dataclass

from tuner.aiter.tree import AiterTree
from tuner.core.candidate import Candidate
from tuner.core.machine import Device, Machine, cpu_device, may_have_gpu
from tuner.core.versions import installed_versions
from tuner.deploy.overlay import NO_AITER, make_overlay
from tuner.deploy.server import Server
from tuner.ops.family import chosen_by
from tuner.ops.registry import families_on, op_of, sole
from tuner.runners import Runner
from tuner.service.jobs import JobFile
from tuner.support.errors import InputError
from tuner.tables.directory import Tuned
from tuner.tables.manifest import Status
from tuner.tuning.job import Job
from tuner.tuning.output import Output
from tuner.tuning.scope import Scope
from tuner.tuning.start import open_runner, wanted_rows
from tuner.workload.requests import Refusal, Request, Workload


@dataclass(frozen=True)
class Survey:
    job: Job
    fresh: int
    stale: dict[Request, str]  # with the reason
    refusals: list[Refusal]


def survey_offline(file: JobFile, workload: Workload) -> Survey:
    """Returns a survey that opens a GPU only where the job names no device and the machine may have one."""
    if file.job.replay or (not file.device and (file.job.ray or may_have_gpu())):
        with open_runner(file.job) as runner:
            return survey(file, workload, runner)
    device = cpu_device()
    if (meant := file.device) and meant.gfx != device.gfx:
        entries = Output(file.on(meant.gfx).out, sole(file.job.ops)).tuned.manifest.entries.items()
        recorded = (Device(*key[:2], entry.conditions["device"]) for key, entry in entries if meant.admits(*key[:2]))
        device = next(recorded, meant)
    tree = AiterTree.installed()
    machine, job = Machine(device, installed_versions(tree), tree), file.on(device.gfx)
    return _survey(job, Scope(job, machine, families_on(machine)), *wanted_rows(job, workload, machine))


def survey(file: JobFile, workload: Workload, runner: Runner) -> Survey:
    device = runner.machine.device
    if file.device and not file.device.admits(device.gfx, device.cu_num):
        raise InputError(
            f"the job is for {file.device.label}, and this is {device}. Run it there, or change its device"
        )
    job = file.on(device.gfx)
    return _survey(
        job, Scope(job, runner.machine, runner.families), *wanted_rows(job, workload, runner.machine, runner)
    )


def _survey(job: Job, scope: Scope, rows: list[Request], refusals: list[Refusal]) -> Survey:
    usable, unusable = scope.screen(rows)
    output = Output(job.out, sole(job.ops))
    server = Server.found(output.directory, scope.machine.aiter, output.tuned.manifest.run)
    stale = stale_rows(usable, scope, output.tuned, server)
    cut_off = {key for key, _ in output.tuned.half_written}
    stale |= {r: "its run ended while it was written" for r in usable if scope.key(r.shape) in cut_off}
    return Survey(job, len(usable) - len(stale), stale, refusals + unusable)


def stale_rows(rows: Iterable[Request], scope: Scope, tuned: Tuned, server: Server) -> dict[Request, str]:
    refused = make_overlay(tuned, server).left_out if server.tree or server.users else {}
    reasons = {}
    for request in rows:
        cause, status = refused.get(scope.key(request.shape), ("", None))
        reasons[request] = _reason(request, scope, tuned) or (
            cause if status is Status.UNPROVEN and cause != NO_AITER else ""
        )
    return {request: reason for request, reason in reasons.items() if reason}


def _reason(request: Request, scope: Scope, tuned: Tuned) -> str:
    key = scope.key(request.shape)
    entry, route = tuned.manifest.entries.get(key), tuned.routes.get(key)
    if not entry or (entry.status.ships and not route):
        return "not tuned yet"
    if entry.status in (Status.UNPROVEN, Status.UNFINISHED):
        return entry.cause or "its search is unfinished"
    then, now = entry.conditions, scope.conditions(request.shape)
    if changed := [name for name in {**then, **now} if then.get(name) != now.get(name)]:
        return ", ".join(f"{name} was {then.get(name, 'absent')} and is {now.get(name, 'absent')}" for name in changed)
    if not route:
        return ""
    served, row = Candidate.parse(route.table_kernel), tuned.table(op_of(request.shape)).by_key.get(key)
    has_row = served.family in scope.families and scope.fits_table(served)
    if has_row and not (row and chosen_by(scope.usable, row) == served):
        return "its row was edited or removed"
    return ""
