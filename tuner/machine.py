"""A description of where trials run. Plain data, so that the coordinator needs no GPU to hold it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tuner.aiter.tree import AiterTree
from tuner.shapes.padding import PadTokens, pad_tokens


@dataclass(frozen=True)
class Device:
    gfx: str  # gfx950, sm90, cpu
    cu_num: int
    name: str = ""
    kind: str = "cuda"  # torch's device type, which is "cuda" on AMD too
    memory: int = 0
    cache: int = 0  # bytes in the last-level cache
    warp_size: int = 32

    def __str__(self) -> str:
        return f"{self.name} ({self.gfx}, {self.cu_num} CU)".strip()


@dataclass(frozen=True)
class Machine:
    device: Device
    versions: Mapping[str, str] = field(default_factory=dict)
    aiter: AiterTree | None = None
    aiter_fault: str = ""  # why an installed aiter does not import

    @property
    def pad_tokens(self) -> PadTokens:
        return self.aiter.pad_tokens if self.aiter else pad_tokens
