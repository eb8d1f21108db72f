"""Runs the user's own benchmark in alternating pairs, with and without env.sh."""

import math
import os
import re
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.aiter import jit
from tuner.core.statistics import Estimate, speedup_of
from tuner.deploy.env_script import sourced
from tuner.deploy.files import ENV_FILE
from tuner.deploy.guard import is_deployed_from
from tuner.deploy.server import Server
from tuner.support.errors import InputError, SetupError
from tuner.tables import dispatch

_NUMBER = re.compile(r"\d+(?:[.,]\d+)*(?:[eE][-+]?\d+)?")


@dataclass(frozen=True)
class Pairs:
    before: list[float]
    after: list[float]
    higher_is_better: bool

    @property
    def speedup(self) -> Estimate:
        ratios = [old / new for old, new in zip(self.before, self.after, strict=True)]
        return speedup_of([1 / ratio for ratio in ratios] if self.higher_is_better else ratios)


def run_pairs(measure: Callable[[bool], float], count: int, warmup: int, higher_is_better: bool) -> Pairs:
    """Returns the figures that `measure` gives with the tables and without. They take turns at going first."""
    figures: dict[bool, list[float]] = {False: [], True: []}
    for number in range(warmup + count):
        for is_tuned in (False, True) if number % 2 else (True, False):
            figures[is_tuned].append(measure(is_tuned))
    return Pairs(figures[False][warmup:], figures[True][warmup:], higher_is_better)


def environments(directory: Path) -> dict[bool, dict[str, str]]:
    """Returns this process's variables without env.sh, even if it has been sourced here, and with it."""
    script = directory / ENV_FILE
    if not script.is_file():
        raise InputError(f"{directory}: no {ENV_FILE} here; name the --out of a tuning run, or run deploy")
    server = Server.found(directory, None, None)
    before = {
        name: value for name, value in jit.without_ours(os.environ).items() if not _leads_to(directory, name, value)
    }
    before |= {name: tables.value for name, tables in server.users.items() if tables.is_set}
    return {False: before, True: before | sourced(script, before)}


def _leads_to(directory: Path, name: str, value: str) -> bool:
    is_dispatch = name == dispatch.VARIABLE and Path(value).resolve().is_relative_to(directory.resolve())
    return is_dispatch or (name.startswith("AITER_CONFIG_") and is_deployed_from(value, directory))


def run_once(command: Sequence[str], environment: Mapping[str, str], figure: re.Pattern[str] | None) -> float:
    """Returns the figure in the command's output, or else its wall time in seconds."""
    began = time.perf_counter()
    done = subprocess.run(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    seconds, output = time.perf_counter() - began, done.stdout.decode(errors="replace")
    ending = "\n".join(output.splitlines()[-10:])
    if done.returncode:
        raise SetupError(
            f"{command[0]} exited with {done.returncode}, so there is no verdict. Its last lines:\n{ending}"
        )
    if figure is None:
        return seconds
    if not (matches := list(figure.finditer(output))):
        raise InputError(f"--figure {figure.pattern} matches nothing in the output. Its last lines:\n{ending}")
    last = matches[-1]
    return _number(last[1] or "" if figure.groups else output[last.end() :].partition("\n")[0])


def _number(text: str) -> float:
    match = _NUMBER.search(text)
    try:
        value = float(match[0]) if match and text[: match.start()][-1:] != "-" else math.nan
    except ValueError:  # 1,234 is a thousand times larger in one country than in another
        value = math.nan
    if not 0 < value < math.inf:
        raise InputError(f"--figure leads to {text.strip()[:40]!r}, and not to a positive number such as 1234.5")
    return value
