"""The long-running form: follow logs, tune their lookups, verify it, publish it."""

import logging
import os
import time
from dataclasses import replace
from datetime import datetime, timezone

from tuner.core.shape import Shape
from tuner.deploy.server import Server
from tuner.ops.registry import op_of, stored_shape
from tuner.runners import Runner
from tuner.service.follow import Positions, new_lookups
from tuner.service.jobs import JobFile
from tuner.service.regen import stale_rows, survey
from tuner.service.releases import CURRENT, current_release, is_held, locked, publish, published
from tuner.service.status import Failure, ServiceStatus, read_status, write_status
from tuner.support.errors import InputError
from tuner.support.run_log import run_log
from tuner.tables.directory import portable_files
from tuner.tables.manifest import Status
from tuner.tables.writing import write_tuned
from tuner.tuning.context import Run
from tuner.tuning.output import held, require_harmless_outputs
from tuner.tuning.run import tune
from tuner.tuning.scope import Scope
from tuner.tuning.start import open_runner, read_job_sources
from tuner.workload.model_calls import on_device
from tuner.workload.requests import Request, Workload

_BATCH = 16  # shapes between two releases
_WORK = "work"

log = logging.getLogger(__name__)


def serve(file: JobFile, once: bool = False) -> bool:
    """Runs until KeyboardInterrupt; with `once`, until nothing more can be tuned. False if shapes were then left."""
    if not file.follow and not file.job.sources:
        raise InputError('the job has nothing to serve: it needs follow = ["server.log"], or sources')
    workload = read_job_sources(file.job)
    for refusal in workload.refusals:
        log.warning("skipped: %s", refusal)
    with open_runner(file.job) as runner:  # closed again, so that an idle service holds no GPU
        job = survey(file, workload, runner).job
        scope = Scope(job, runner.machine, runner.families)
    require_harmless_outputs(replace(job, out=job.out / _WORK))
    with held(job.out), run_log(job.out):
        service = _Service(replace(file, job=job), scope, workload, once)
        try:
            while True:
                service.look()
                if service.has_work:
                    with open_runner(job) as runner:
                        service.tune(runner)
                elif once:
                    return not (service.pending or service.failed or service.unread or workload.refusals)
                else:
                    time.sleep(file.poll_s)
        except KeyboardInterrupt:
            log.info("stopping; the same command goes on from here")
            if once:
                raise
        finally:
            service.save("stopped")
    return True


class _Service:
    def __init__(self, file: JobFile, scope: Scope, workload: Workload, once: bool) -> None:
        self._file, self._root, self._scope, self._once, self._workload = file, file.job.out, scope, once, workload
        self.unread: list[str] = []  # why a log could not be followed
        self._positions: Positions = {}
        self.failed: dict[Shape, str] = {}
        self.pending: list[Shape] = []
        self._warned: set[str] = set()
        with locked(self._root):
            self._load()
        tuned = published(self._root)
        server = Server.found(self._root / CURRENT, scope.machine.aiter, tuned.manifest.run)
        rows = on_device(workload, scope.machine.device, file.job.ops, server).rows(scope.machine.aiter)
        keys = map(tuned.manifest.as_called, tuned.manifest.entries)
        own = [Request(key.shape, CURRENT) for key in keys if key == scope.key(key.shape)]
        stale = stale_rows([*rows, *own], scope, tuned, server)
        self.pending = list(dict.fromkeys([*self.pending, *(request.shape for request in stale)]))

    @property
    def has_work(self) -> bool:
        return bool(self.pending) and not is_held(self._root)

    def look(self) -> None:
        lookups, self._positions, self.unread = new_lookups(self._file.follow, self._positions, self._once)
        if ops := self._file.job.ops:
            lookups = [lookup for lookup in lookups if op_of(lookup.shape) in ops]
        if lookups:
            tree, entries = self._scope.machine.aiter, published(self._root).manifest.entries
            known = {*self.pending, *(key.shape for key in entries if key == self._scope.key(key.shape))}
            options = self._file.job.serving.options
            unknown = [
                replace(lookup, shape=shape)
                for lookup in lookups
                for shape in op_of(lookup.shape).sources.settle(lookup.shape, options, False, tree)
                if known.isdisjoint([shape] if lookup.is_served else shape.lookup_order(tree))
            ]
            self.pending += [
                request.shape for request in Workload(unknown).rows(tree) if request.shape not in self.failed
            ]
        self._warn()
        self.save("tuning" if self.has_work else "idle")

    def _warn(self) -> None:
        """Says what keeps the service from its work, once for as long as it lasts."""
        troubles = set(self.unread)
        if self.pending and is_held(self._root):
            troubles.add(f"shapes are waiting, since a rollback holds until: aiter-tuner rollback {self._root} --lift")
        for trouble in sorted(troubles - self._warned):
            log.warning("%s", trouble)
        self._warned = troubles

    def tune(self, runner: Runner) -> None:
        """Tunes a batch on top of what is published, so that rows which failed or were rolled back do not return."""
        base = current_release(self._root)
        batch, work, before = self.pending[:_BATCH], self._root / _WORK, published(self._root)
        log.info("tuning %s", ", ".join(map(str, batch)))
        for name in portable_files():
            (work / name).unlink(missing_ok=True)
        write_tuned(work, before)
        run = Run(replace(self._file.job, out=work), runner, workload=self._workload)
        summary = tune(run, [Request(shape, str(shape)) for shape in batch], salvage=False)
        causes = {refusal.origin: refusal.cause for refusal in summary.refusals}
        decided = {result.key.shape for result in summary.results}
        waiting = [shape for shape in summary.unfinished if shape not in decided]  # the job's time budget ran out
        failed = {
            shape: causes.get(str(shape), "its types are refused")
            for shape in batch
            if shape not in {*decided, *waiting}
        }
        failed |= {result.key.shape: result.notes[-1] for result in summary.results if not result.entry}
        entries = {result.key: result.entry for result in summary.results if result.entry}
        failed |= {key.shape: entry.cause for key, entry in entries.items() if entry.status is Status.UNPROVEN}
        for shape, cause in failed.items():
            log.warning("%s is not published: %s", shape, cause)
        tuned = run.output.tuned
        entries = {key: entry for key, entry in tuned.manifest.entries.items() if entry.status is not Status.UNPROVEN}
        tuned = replace(tuned, manifest=replace(tuned.manifest, entries=entries))
        if entries != before.manifest.entries:
            if not publish(self._root, tuned, run.server, base):
                return  # rolled back meanwhile: the batch waits
            log.info("published %s", current_release(self._root))
        self.failed |= failed
        self.pending = [*waiting, *self.pending[len(batch) :]]

    def save(self, state: str) -> None:
        status = ServiceStatus(
            state=state,
            pid=os.getpid(),
            updated=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            device=str(self._scope.machine.device),
            pending=[shape.stored_cells() | shape.call_cells() for shape in self.pending],
            failed=[Failure(shape.stored_cells() | shape.call_cells(), cause) for shape, cause in self.failed.items()],
            positions=self._positions,
        )
        write_status(self._root, status)

    def _load(self) -> None:
        """Reads the status. Shapes that failed get another chance, since a restart often follows a repair."""
        if status := read_status(self._root):
            stored = (*status.pending, *(failure.shape for failure in status.failed))
            self.pending = [stored_shape(cells).with_call(cells) for cells in stored]
            is_lost = status.release and not current_release(self._root)
            self._positions = {} if is_lost else status.positions
            if is_lost:
                log.warning("%s is gone, so the logs are read again from their start", self._root / CURRENT)
