"""A description of where trials run. Plain data, so that the coordinator needs no GPU to hold it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.support.errors import InputError


@dataclass(frozen=True)
class Device:
    gfx: str  # gfx950, sm90, cpu
    cu_num: int
    name: str = ""
    kind: str = "cuda"  # torch's device type, which is "cuda" on AMD too
    memory: int = 0
    cache: int = 0  # bytes in the last-level cache
    warp_size: int = 32

    @property
    def is_amd(self) -> bool:
        return self.gfx.startswith("gfx")

    def __str__(self) -> str:
        return f"{self.name} ({self.gfx}, {self.cu_num} CU)".strip()


def cpu_device(memory: int = 0) -> Device:
    return Device("cpu", 1, "Triton's CPU interpreter", "cpu", memory)


def may_have_gpu() -> bool:
    """Looks quickly, without torch, for the driver of AMD, of NVIDIA, or of either under WSL."""
    return any(Path("/dev", name).exists() for name in ("kfd", "nvidiactl", "dxg"))


@dataclass(frozen=True)
class Machine:
    device: Device
    versions: Mapping[str, str] = field(default_factory=dict)
    aiter: AiterTree | None = None
    aiter_fault: str = ""  # why an installed aiter does not import, or cannot be tuned
    has_flydsl: bool = False  # whether aiter can use the installed one
    rocm_build: str = ""  # see jit.rocm_build

    def measures_like(self, other: "Machine") -> bool:
        """Tells whether figures from the two may be pooled. Where aiter lies, and the size of memory, do not count."""
        return (
            str(self.device) == str(other.device)
            and self.versions == other.versions
            and self.has_flydsl == other.has_flydsl
            and self.rocm_build == other.rocm_build
        )


MI355X = Device("gfx950", 256, "MI355X", memory=288 * 2**30, warp_size=64)
_MI300X = Device("gfx942", 304, "MI300X", memory=192 * 2**30, warp_size=64)
_DEVICES = {
    "gfx950": MI355X,
    "gfx942": _MI300X,
    "mi355x": MI355X,
    "mi350x": Device("gfx950", 256, "MI350X", memory=288 * 2**30, warp_size=64),
    "mi325x": Device("gfx942", 304, "MI325X", memory=256 * 2**30, warp_size=64),
    "mi300x": _MI300X,
    "mi308x": Device("gfx942", 80, "MI308X", memory=192 * 2**30, warp_size=64),
}


def named_device(name: str | None) -> Device:
    """Returns the device that --device names, or else an MI355X."""
    if name is not None and name.lower() not in _DEVICES:
        raise InputError(f"--device: no GPU is called {name[:40]}; there are {', '.join(_DEVICES)}")
    return _DEVICES[name.lower()] if name else MI355X
