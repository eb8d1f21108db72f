"""What becomes of a shape that no table covers."""

import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from filelock import FileLock

from tuner.core.machine import Machine
from tuner.core.shape import Shape, fewest_rows
from tuner.kernels.tensor_cache import is_capturing
from tuner.ops.registry import op_of


@dataclass
class Policy:
    directory: Path = Path()
    online_s: float | None = None
    misses: Path | None = None
    reload: Callable[[], None] = lambda: None
    _logged: set[Shape] = field(default_factory=set)
    _searched: set[Shape] = field(default_factory=set)

    def note(self, shape: Shape) -> None:
        if self.misses and shape not in self._logged:
            self._logged.add(shape)
            try:
                with self.misses.open("a") as file:  # one short write, so the lines of ranks do not mix
                    file.write(op_of(shape).log.miss_line(shape) + "\n")
            except OSError as error:
                warnings.warn(f"aiter-tuner: {self.misses}: {error.strerror}", RuntimeWarning, stacklevel=1)

    def would_search(self, shape: Shape, machine: Machine) -> bool:
        return bool(self.online_s) and fewest_rows([shape], machine.aiter)[0] not in self._searched

    def search(self, shape: Shape, machine: Machine, is_covered: Callable[[], bool]) -> None:
        """Tunes the shape in another process, since the kernels under trial can crash or hang."""
        if is_capturing():
            return
        (row,) = fewest_rows([shape], machine.aiter)
        self._searched.add(row)
        self.directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self.directory / ".online.lock"):
            self.reload()  # another rank may have tuned it while we waited
            if is_covered():
                return
            command = ["tune", str(row), f"--out={self.directory}", f"--time-budget={self.online_s}s", "--mp=1"]
            command += [f"--call={name}={value}" for name, value in row.call_cells().items()]
            done = subprocess.run(
                [sys.executable, "-m", "tuner", *command],
                env={**os.environ, **_only_this_gpu(), "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                check=False,
            )
            self.reload()
        if done.returncode:
            said = (done.stderr or done.stdout).strip().rpartition("\n")[2]
            warnings.warn(f"aiter-tuner: tuning {row} online failed: {said}", RuntimeWarning, stacklevel=1)


def _only_this_gpu() -> dict[str, str]:
    if not torch.cuda.is_available():
        return {}
    names = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES") if torch.version.hip else ("CUDA_VISIBLE_DEVICES",)
    visible, index = next(filter(None, map(os.environ.get, names)), ""), torch.cuda.current_device()
    return dict.fromkeys(names, visible.split(",")[index] if visible else str(index))


policy = Policy()
