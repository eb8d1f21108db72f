"""The commands that take a job file, `regen` and `serve`, and `rollback`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tuner.aiter.tree import AiterTree
from tuner.cli import common
from tuner.cli.common import progress_bar
from tuner.core.machine import may_have_gpu
from tuner.report.summary import workload_notes
from tuner.service.jobs import read_job_file
from tuner.service.regen import Survey, survey, survey_offline
from tuner.service.releases import lift_hold, roll_back
from tuner.service.status import write_status
from tuner.support.run_log import run_log
from tuner.tables.check.directory import directory_findings
from tuner.tuning.output import Output, held, require_harmless_outputs
from tuner.tuning.start import open_runner, read_job_sources

JobPath = Annotated[Path, Argument(metavar="JOB.toml")]


def regen(
    job: JobPath,
    check: Annotated[bool, Option("--check", help="Write nothing, and exit 1 if anything is stale.")] = False,
    aiter: common.Aiter = None,
    as_json: common.Json = False,
) -> None:
    """Tune what a job's tables lack or what has gone stale, and leave the rest as it is."""
    common.use_aiter(aiter)
    file = read_job_file(job, aiter)
    with common.asking() as tell:
        workload = read_job_sources(file.job, tell)
    common.tell(workload_notes(workload))
    if check or not (may_have_gpu() or file.job.ray):
        found = survey_offline(file, workload)
        if check or not found.stale:
            _conclude(found, as_json)
    with open_runner(file.job) as runner:
        found = survey(file, workload, runner)
        if not found.stale:
            _conclude(found, as_json)
        require_harmless_outputs(found.job)
        common.tell((f"{request.shape}: {reason}" for request, reason in found.stale.items()), "stale")
        directory = Output.directory_of(found.job.out)
        with held(directory), run_log(directory), progress_bar() as progress:
            from tuner.tuning.context import Run
            from tuner.tuning.run import tune

            summary = tune(Run(found.job, runner, progress, workload=workload), list(found.stale))
    summary.refusals[:0] = found.refusals
    common.finish(summary, as_json, fresh=found.fresh)


def _conclude(found: Survey, as_json: bool) -> None:
    stale = {str(request.shape): reason for request, reason in found.stale.items()}
    lines = [
        *(f"{shape}: {reason}" for shape, reason in stale.items()),
        f"{found.fresh} up to date, {len(stale)} stale",
    ]
    common.tell(found.refusals, "skipped")
    findings = directory_findings(Output.directory_of(found.job.out), AiterTree.installed())
    errors = [finding for finding in findings if finding.is_error]
    data = {"fresh": found.fresh, "stale": stale, "refused": list(map(asdict, found.refusals))}
    common.show(
        as_json, {**data, "errors": [error.described() for error in errors]}, "\n".join([*map(str, errors), *lines])
    )
    raise typer.Exit(int(bool(stale or found.refusals or errors)))


def serve(
    job: JobPath,
    once: Annotated[
        bool, Option("--once", help="Stop when nothing is left to tune. A shape that failed exits 1.")
    ] = False,
    aiter: common.Aiter = None,
) -> None:
    """Follow server logs, and tune, verify and publish the shapes that they look up. SIGTERM stops it."""
    from tuner.service.serve import serve

    common.use_aiter(aiter)
    raise typer.Exit(0 if serve(read_job_file(job, aiter), once) else 1)


def rollback(
    directory: Annotated[Path, Argument(metavar="DIR", help="The out of a served job.")],
    lift: Annotated[bool, Option("--lift", help="End the rollback in force, so that serve publishes again.")] = False,
) -> None:
    """Make the release before the current one current again, and keep it so until --lift."""
    if lift:
        lift_hold(directory)
        print(f"serve may publish to {directory} again")
    else:
        print(f"{directory / 'current'} is now {roll_back(directory)}, and stays so until rollback --lift")
    write_status(directory)
