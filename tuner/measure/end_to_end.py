"""Runs the user's own benchmark, or their server under a load, in alternating pairs with and without the tables."""

import math
import re
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPException
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

from tuner.support.errors import InputError, SetupError
from tuner.tables.comparison import Figure
from tuner.workload.child import Child, running
from tuner.workload.launch import Launch

READY_TIMEOUT_S = 3600.0  # a server loads its weights, and builds kernels as it first starts
_STOPPING_S = 60.0
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*(?:[eE][-+]?\d+)?")


class Metric(NamedTuple):
    name: str
    higher_is_better: bool
    pattern: re.Pattern[str] | None = None  # see `_figure`


Reading = dict[Metric, float]  # of one run
WALL_TIME = Metric("wall time, s", False)
# As the benchmarks of vLLM and SGLang print them.
_THROUGHPUT = Metric("output tokens/s", True, re.compile(r"Output token throughput \(tok/s\):"))
_LATENCIES = (
    Metric("median time to first token, ms", False, re.compile(r"Median TTFT \(ms\):")),
    Metric("median time per output token, ms", False, re.compile(r"Median TPOT \(ms\):")),
    Metric("median request latency, ms", False, re.compile(r"Median E2E(?:L| Latency) \(ms\):")),
)
_REQUESTS = re.compile(r"(Successful|Failed) requests: *(\d+)")


def run_pairs(measure: Callable[[bool], Reading], count: int, warmup: int) -> list[Figure]:
    """Returns the figures that `measure` always gives, with the tables and without. They take turns at going first."""
    readings: dict[bool, list[Reading]] = {False: [], True: []}
    for number in range(warmup + count):
        for is_tuned in (False, True) if number % 2 else (True, False):
            readings[is_tuned].append(measure(is_tuned))
    before, after = readings[False][warmup:], readings[True][warmup:]
    return [
        Figure(metric.name, metric.higher_is_better, [one[metric] for one in before], [one[metric] for one in after])
        for metric in before[0]
        if all(metric in one for one in (*before, *after))
    ]


def run_command(launch: Launch, variables: Mapping[str, str], metric: Metric) -> Reading:
    seconds, output = _run(launch, variables)
    return {metric: _figure(metric, output) if metric.pattern else seconds}


@dataclass
class LoadTest:
    """This is a server, and a load to put on it once it is ready."""

    server: Launch
    load: Launch
    load_variables: Mapping[str, str]
    ready: str  # the URL that answers 200 once the server is
    timeout_s: float
    metric: Metric | None  # the user's, which then gives the verdict
    _served: set[str] = field(default_factory=set, init=False)  # the counts of successful requests

    def __call__(self, variables: Mapping[str, str]) -> Reading:
        with suppress(OSError), socket.create_connection(_address(self.ready), timeout=5):
            raise InputError(f"something already listens at {self.ready}, and would be measured instead; stop it")
        with _started(self.server, variables) as (server, _):
            self._wait_until_ready(server)
            output = _run(self.load, self.load_variables)[1]
            if not _is_alive(server):
                raise SetupError(f"the server ended under the load. Its last lines:\n{server.said()}")
        self._require_the_same_work(output)
        first = self.metric or _THROUGHPUT
        reading = {first: _figure(first, output)}
        for metric in (_THROUGHPUT, *_LATENCIES):
            with suppress(InputError):  # which of them a load prints depends on its flags
                reading[metric] = _figure(metric, output)
        return reading

    def _wait_until_ready(self, server: Child) -> None:
        opener, deadline = build_opener(ProxyHandler({})), time.monotonic() + self.timeout_s
        while _is_alive(server):
            with suppress(OSError, HTTPException), opener.open(self.ready, timeout=min(self.timeout_s, 30)):
                return
            if time.monotonic() > deadline:
                raise SetupError(
                    f"{self.ready} was not ready after {self.timeout_s:g} s; see --ready and --ready-timeout. "
                    f"The server's last lines:\n{server.said()}"
                )
            time.sleep(0.1)
        raise SetupError(f"the server ended before it was ready. Its last lines:\n{server.said()}")

    def _require_the_same_work(self, output: str) -> None:
        """Both benchmarks exit 0 when requests fail, and only vLLM's counts those."""
        counts = dict(_REQUESTS.findall(output))
        self._served.add(counts.get("Successful", ""))
        if counts.get("Failed", "0") != "0" or "0" in self._served or len(self._served) > 1:
            raise SetupError(f"some of the load's requests failed, so there is no verdict. {_ending(output)}")


def _is_alive(server: Child) -> bool:
    """A script may exit 0 and leave the server running. Workers that outlive a crash do not count."""
    return not server.process.poll() and bool(server.members())


def health_url(server: Sequence[str], load: Sequence[str]) -> str:
    """Returns where the server says that it is ready. A script's port may show only in the flags of the load."""

    def flag(words: Sequence[str], *names: str) -> str:
        parts = [part for word in words for part in word.split("=", 1)]
        return next((value for name, value in pairwise(parts) if name in names), "")

    usual = "30000" if any("sglang" in word for word in (*server[:3], *load[:3])) else "8000"
    port = flag(server, "--server-port") or flag(server, "--port") or flag(load, "--port") or usual
    host = flag(server, "--host")
    host = "127.0.0.1" if host in ("", "0.0.0.0") else "::1" if host == "::" else host
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/health"


def _address(url: str) -> tuple[str, int]:
    with suppress(ValueError):
        if (parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname:
            return parts.hostname, parts.port or socket.getservbyname(parts.scheme)
    raise InputError(f"{url}: not a URL for --ready, such as http://127.0.0.1:8000/health")


@contextmanager
def _started(launch: Launch, variables: Mapping[str, str]) -> Iterator[tuple[Child, Path]]:
    """Gives the command and the file of its output. All that it starts is stopped, even if our terminal hangs up."""
    on_hangup = signal.getsignal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, on_hangup if on_hangup == signal.SIG_IGN else signal.getsignal(signal.SIGINT))
    command = [launch.program(), *launch.words[1:]]
    try:
        with (
            tempfile.TemporaryDirectory(prefix="aiter-tuner-") as work,
            running(command, variables, launch, Path(work), _STOPPING_S) as child,
        ):
            yield child, Path(work, "output")
    finally:
        signal.signal(signal.SIGHUP, on_hangup)


def _run(launch: Launch, variables: Mapping[str, str]) -> tuple[float, str]:
    """Returns the command's wall time in seconds, and its output."""
    with _started(launch, variables) as (child, output):
        began = time.perf_counter()
        if status := child.process.wait():
            raise SetupError(
                f"{launch.words[0]} exited with {status}, so there is no verdict. Its last lines:\n{child.said()}"
            )
        return time.perf_counter() - began, output.read_text(errors="replace")


def _figure(metric: Metric, output: str) -> float:
    """Returns the group of the pattern's last match, or else the next number on that line."""
    assert metric.pattern
    if not (matches := list(metric.pattern.finditer(output))):
        raise InputError(f"{metric.pattern.pattern} matches nothing in the output; see --figure. {_ending(output)}")
    last = matches[-1]
    text = last[1] or "" if metric.pattern.groups else output[last.end() :].partition("\n")[0]
    match = _NUMBER.search(text)
    try:
        value = float(match[0]) if match and text[: match.start()][-1:] != "-" else math.nan
    except ValueError:  # 1,234 is a thousand times larger in one country than in another
        value = math.nan
    if not 0 < value < math.inf:
        raise InputError(f"{metric.name} leads to {text.strip()[:40]!r}, and not to a positive number such as 1234.5")
    return value


def _ending(output: str) -> str:
    return "\n".join(["Its last lines:", *output.splitlines()[-10:]])
