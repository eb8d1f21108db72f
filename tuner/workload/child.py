"""An engine's processes: what they write, whether they work, and their end."""

import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tuner.workload.answers import Record
from tuner.workload.launch import Launch

_SAID_LINES = 15


class Child:
    """This is a command in a session of its own, with the records that it has written so far."""

    def __init__(self, command: list[str], env: Mapping[str, str], directory: Path, work: Path) -> None:
        self.records: list[Record] = []
        self.heard = time.monotonic()
        self._work, self._read = work, 0
        with (work / "output").open("wb") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.process = subprocess.Popen(command, env=env, cwd=directory, start_new_session=True, **streams)  # type: ignore[call-overload]

    def listen(self) -> list[Record]:
        """Waits a moment, and returns the new records."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(0.1)
        with (self._work / "answer").open("rb") as file:
            file.seek(self._read)
            lines = file.read().split(b"\n")[:-1]
        self._read += sum(len(line) + 1 for line in lines)
        self.records += (new := list(map(json.loads, lines)))
        self.heard = time.monotonic() if new else self.heard
        return new

    def members(self) -> list[psutil.Process]:
        """Returns its living processes, even those that a script has left behind or put in another session."""
        named, found = {record.get("pid") for record in self.records}, set()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                is_named = process.pid in named and process.create_time() > psutil.Process().create_time()
                if is_named or os.getsid(process.pid) == self.process.pid:
                    found |= {p for p in (process, *process.children(True)) if p.status() != psutil.STATUS_ZOMBIE}
        return list(found)

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self.members():
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])
        return total

    def stop(self, patience_s: float) -> None:
        members, deadline = self.members(), time.monotonic() + patience_s
        try:
            _signal(members, signal.SIGTERM)
            while time.monotonic() < deadline and self.members():
                time.sleep(0.1)
        finally:
            _signal([*members, *self.members()], signal.SIGKILL)
            self.process.wait()

    def said(self) -> str:
        text = re.sub(r"\x1b\[[\d;]*m", "", (self._work / "output").read_text(errors="replace"))
        return "\n".join([line[:400] for line in text.splitlines() if line.strip(" ^~")][-_SAID_LINES:])


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


@contextmanager
def running(
    command: list[str], env: Mapping[str, str], launch: Launch, work: Path, patience_s: float
) -> Iterator[Child]:
    child = Child(command, env, launch.directory, work)
    try:
        yield child
    finally:
        child.stop(patience_s)
