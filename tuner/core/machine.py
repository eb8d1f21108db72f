"""A description of where trials run. Plain data, so that the coordinator needs no GPU to hold it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.support.errors import InputError


@dataclass(frozen=True)
class Device:
    gfx: str  # gfx950, sm90, cpu
    cu_num: int  # 0 where only the architecture is known
    name: str = ""
    kind: str = "cuda"  # torch's device type, which is "cuda" on AMD too
    memory: int = 0
    cache: int = 0  # bytes in the last-level cache
    warp_size: int = 32

    @property
    def is_amd(self) -> bool:
        return self.gfx.startswith("gfx")

    @property
    def label(self) -> str:
        """Returns what aiter's rows tell GPUs apart by, in words."""
        return f"{self.gfx} with {self.cu_num} CU" if self.cu_num and self.gfx != "cpu" else self.gfx

    def admits(self, gfx: str, cu_num: int) -> bool:
        return gfx == self.gfx and self.cu_num in (0, cu_num)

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
    engines: Mapping[str, str] = field(default_factory=dict)  # that are installed; see EngineFiles.identity

    def measures_like(self, other: "Machine") -> bool:
        """Tells whether figures from the two may be pooled. Where aiter lies, and the size of memory, do not count."""
        return (
            str(self.device) == str(other.device)
            and self.versions == other.versions
            and self.has_flydsl == other.has_flydsl
            and self.rocm_build == other.rocm_build
            and self.engines == other.engines
        )


def _instinct(name: str, gfx: str, cu_num: int, gib: int) -> Device:
    return Device(gfx, cu_num, name, memory=gib * 2**30, warp_size=64)


MI355X = _instinct("MI355X", "gfx950", 256, 288)
_GPUS = (  # the first of an architecture stands for it
    MI355X,
    _instinct("MI350X", "gfx950", 256, 288),
    _instinct("MI350P", "gfx950", 128, 144),
    _instinct("MI300X", "gfx942", 304, 192),
    _instinct("MI325X", "gfx942", 304, 256),
    _instinct("MI308X", "gfx942", 80, 192),
    _instinct("MI300A", "gfx942", 228, 128),
)
# rocminfo writes "AMD Instinct MI300X VF" and "gfx942:sramecc+:xnack-".
_GPU = re.compile(
    r"(?:amd[ _-]*)?(?:instinct[ _-]*)?"
    r"(?:(?P<name>mi ?\d+[a-z])(?:[ _-](?:vf|oam))?|(?P<gfx>gfx[\da-f]{3,4}|sm\d+|cpu))"
    r"(?::\w+[+-])*(?: *[:,/ ] *(?P<count>[1-9]\d{0,3}) *(?:cus?)?)?"
)


def gpu_with(gfx: str, cu_num: int) -> Device:
    """Returns the GPU of that architecture and CU count, with its name and memory where we know them."""
    known = (gpu for gpu in _GPUS if (gpu.gfx, gpu.cu_num) == (gfx, cu_num))
    return next(known, Device(gfx, cu_num, warp_size=64 if gfx.startswith("gfx9") else 32))


def architecture_with(cu_num: int) -> str:
    """Returns that of the GPU that has so many CUs, or nothing."""
    return next((gpu.gfx for gpu in _GPUS if gpu.cu_num == cu_num), "")


def parse_device(text: str) -> Device:
    """Reads mi300x, gfx942:80 or gfx942. An architecture alone leaves the CU count open, as 0."""
    match, by_name = _GPU.fullmatch(text.strip().lower()), {gpu.name.lower(): gpu for gpu in _GPUS}
    if match and match["gfx"]:
        return gpu_with(match["gfx"], int(match["count"] or 0))
    if match and (gpu := by_name.get(match["name"].replace(" ", ""))):
        return gpu_with(gpu.gfx, int(match["count"])) if match["count"] else gpu
    raise InputError(
        f"no GPU is called {text[:40]}. Name one of {', '.join(by_name)}, or give the architecture and the CU count "
        "that rocminfo shows, such as gfx950:128"
    )


def named_device(text: str | None, present: Iterable[Device] = ()) -> Device:
    """Returns the GPU that --device names, or else an MI355X.

    An architecture alone stands for its usual GPU, or where we know of none, for the first such that is `present`.
    """
    device = MI355X if text is None else parse_device(text)
    if device.cu_num:
        return device
    if usual := next((gpu for gpu in (*_GPUS, *present) if gpu.gfx == device.gfx), None):
        return usual
    raise InputError(f"--device {device.gfx}: we do not know its CU count. Add it, as in {device.gfx}:64")
