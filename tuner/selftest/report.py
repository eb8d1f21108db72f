"""A whole self-test, and what it found."""

import json
import logging
import tempfile
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tuner.core.machine import Machine
from tuner.core.settings import Settings
from tuner.ops.family import Family
from tuner.ops.operation import Operation
from tuner.report.text import columns
from tuner.runners.local import LocalRunner, RunnerConfig
from tuner.selftest.archive import surroundings, write_archive
from tuner.selftest.checks import Check, Verdict, check_families, check_machine, check_timers
from tuner.support.errors import InputError, SetupError
from tuner.support.run_log import run_log
from tuner.tuning.context import Progress, Watcher

log = logging.getLogger(__name__)


@dataclass
class Report:
    machine: Machine | None = None
    checks: list[Check] = field(default_factory=list)
    is_interrupted: bool = False

    @property
    def passed(self) -> bool:
        return all(check.verdict in (Verdict.PASS, Verdict.SKIPPED) for check in self.checks)

    def text(self) -> str:
        """Returns those that were skipped for one reason share a line."""
        rows = []
        skipped: dict[str, list[str]] = {}
        for check in self.checks:
            if check.verdict is Verdict.SKIPPED:
                skipped.setdefault(check.detail, []).append(check.name)
            else:
                rows.append((check.name, check.verdict.value, ": ".join(filter(None, (check.shape, check.detail)))))
        counts = Counter(check.verdict.value.lower() for check in self.checks)
        return "\n".join(
            [
                columns(("check", "result", "detail"), rows),
                *(f"skipped {', '.join(names)}: {cause}" for cause, names in skipped.items()),
                ", ".join(f"{count} {verdict}" for verdict, count in counts.items()),
            ]
        )

    def data(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "checks": [{**asdict(check), "verdict": check.verdict.value.lower()} for check in self.checks],
            "device": asdict(self.machine.device) if self.machine else None,
            "versions": dict(self.machine.versions) if self.machine else {},
            **surroundings(),
        }


def run_selftest(
    archive: Path, ops: Collection[Operation], patterns: Sequence[str], timeout_s: float, progress: Watcher
) -> Report:
    """Whatever goes wrong, bad input aside, is a failed check, and the archive is still written."""
    report, config = Report(), RunnerConfig(Settings(iters=3, timeout_s=timeout_s), gpus=1)
    names = _chosen(config.family_types, ops, patterns)
    with tempfile.TemporaryDirectory() as scratch:
        with run_log(directory := Path(scratch)):
            try:
                _fill(report, config, names, bool(patterns), directory, progress)
            except KeyboardInterrupt:
                report.is_interrupted = True
                report.checks.append(Check("the rest", Verdict.UNKNOWN, "interrupted"))
            except Exception as error:
                log.debug("the self-test ended in an error", exc_info=True)
                cause = str(error) if isinstance(error, SetupError | InputError) else f"{type(error).__name__}: {error}"
                report.checks.append(Check("the run", Verdict.FAIL, cause))
        texts = {"report.txt": report.text() + "\n", "report.json": json.dumps(report.data(), indent=1) + "\n"}
        write_archive(archive, texts, directory)
    return report


def _fill(
    report: Report, config: RunnerConfig, names: Sequence[str], are_named: bool, directory: Path, progress: Watcher
) -> None:
    with closing(LocalRunner(config)) as runner:
        report.machine = runner.machine
        report.checks += check_machine(runner.machine)
        progress(Progress("checking the timers"))
        report.checks += check_timers(runner)
        families = []
        for family in (runner.families[name] for name in names):
            is_unasked = family.is_opt_in and not are_named
            if cause := family.unavailable() or (is_unasked and "here it runs only when --family names it"):
                report.checks.append(Check(family.name, Verdict.SKIPPED, cause))
            else:
                families.append(family)
        if not families:
            report.checks.append(Check("families", Verdict.UNKNOWN, "none of them can run here"))
        report.checks += check_families(runner, families, directory, config.settings, progress)


def _chosen(types: Sequence[type[Family]], ops: Collection[Operation], patterns: Sequence[str]) -> list[str]:
    names = [family.name for family in types if not ops or family.table in [op.table for op in ops]]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern.lower()) for name in names):
            raise InputError(f"no family is called {pattern}; there are {', '.join(names)}")
    return [name for name in names if not patterns or any(fnmatchcase(name, p.lower()) for p in patterns)]
