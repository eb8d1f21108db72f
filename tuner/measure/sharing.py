"""Notices another process that computes on this GPU, since its work would be in our times."""

import math
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from tuner.core.machine import Device
from tuner.core.outcomes import Fault
from tuner.measure.interface import Disturbed
from tuner.measure.timing import GraphClock, flush, interleave

_READS = 48  # of the flush buffer. Together they outlast the time slice that a GPU gives to one process.
_DISTURBED = 1.3  # times what they take alone
_OWN_CONTEXT_BYTES = 2**30
_IDLE_PERCENT = 5
_DRIVER_PERIOD_S = 1.5  # for so long, the driver's figure can still hold our own work
_ATTEMPTS = 3
_RECENT_S = 0.1

Result = TypeVar("Result")


class Watch:
    """Follows each measurement with a fixed load. If that is slow, it asks the driver whether the GPU is busy."""

    def __init__(self, device: Device) -> None:
        self._device = device
        free, total = torch.cuda.mem_get_info()
        self._is_crowded = total - free > _OWN_CONTEXT_BYTES  # a load that is steady from the start would look normal
        self._clocks: list[GraphClock] = []
        self._least_us, self._quiet_at = math.inf, -math.inf

    def alone(self, task: Callable[[], Result], decides: bool) -> Result | Disturbed:
        """Returns the result of a measurement that no other process has disturbed.

        The load takes half as long as a short trial. So a measurement that `decides` nothing relies on a recent one.
        """
        for attempt in range(1, _ATTEMPTS + 1):
            result = task()
            if not decides and time.monotonic() < self._quiet_at + _RECENT_S:
                return result
            self._quiet_at = -math.inf
            if not (self._is_crowded or self._is_slowed()):
                self._quiet_at = time.monotonic()
                return result
            if attempt == _ATTEMPTS:
                time.sleep(_DRIVER_PERIOD_S)  # a process that has just begun is not in the driver's figure yet
            is_busy = self._is_busy_without_us()
            if is_busy:
                break
            if self._is_crowded:
                self._is_crowded = False
                if not self._is_slowed():
                    return result
        if is_busy is not False:
            return Disturbed(Fault.TIMED_OUT, "another process computes on it")
        self._least_us = math.inf  # the GPU itself has become slower
        return result

    def _is_slowed(self) -> bool:
        if not self._clocks:
            self._clocks = [GraphClock([lambda: flush(self._device)] * count, self._device) for count in (1, _READS)]
            self._least_us = min(interleave(self._clocks[:1], 8)[0])
        us = self._clocks[1].start()()
        self._least_us = min(self._least_us, us)
        return us > _DISTURBED * self._least_us

    def _is_busy_without_us(self) -> bool | None:
        """Returns none where the driver does not say."""
        torch.cuda.synchronize()
        deadline = time.monotonic() + _DRIVER_PERIOD_S
        while (percent := _busy_percent()) is not None and percent > _IDLE_PERCENT:
            if time.monotonic() > deadline:
                return True
            time.sleep(0.1)
        return None if percent is None else False


def _busy_percent() -> int | None:
    gpu: Any = torch.cuda.get_device_properties()
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        if torch.version.hip:
            address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
            return int(Path("/sys/bus/pci/devices", address, "gpu_busy_percent").read_text())
        query = ["nvidia-smi", f"--id=GPU-{gpu.uuid}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
        return int(subprocess.run(query, capture_output=True, check=True, timeout=10).stdout)
    return None
