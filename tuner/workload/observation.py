"""workload.json: the calls that an engine was seen to make in each of its steps."""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from tuner.core.shape import Shape
from tuner.ops.registry import stored_shape
from tuner.support.files import first_bytes, write_text
from tuner.support.schema import read_json
from tuner.tables.directory import WORKLOAD_FILE

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SeenCall:
    """This is one kind of call in a step. It reads a table, reads a Triton file, does neither, or was not followed."""

    layer: str
    count: PositiveInt
    path: Literal["table", "triton", "other", "unknown"]
    kernel: str = ""  # our family for a Triton file; what runs otherwise; or why that is unknown
    key: dict[str, str] = field(default_factory=dict)  # see Shape.stored_cells. The batch is not padded.
    call: dict[str, str] = field(default_factory=dict)  # see Shape.call_cells

    def __post_init__(self) -> None:
        if (self.shape is None) == (self.path in ("table", "triton")):
            raise ValueError("a call has a key if it reads a table or a Triton file, and otherwise none")

    @cached_property
    def shape(self) -> Shape | None:
        return stored_shape(self.key).with_call(self.call) if self.key else None

    def described(self) -> str:
        """Names its path, in words that are the same for every batch size."""
        if self.shape:
            return (
                f"the table of {self.shape.layer}" if self.path == "table" else f"{self.kernel} for {self.shape.layer}"
            )
        return self.kernel if self.path == "other" else f"a call that could not be followed ({self.kernel})"


@dataclass(frozen=True)
class SeenStep:
    tokens: PositiveInt
    is_decode: bool
    calls: list[SeenCall]  # in the order of their first use


@dataclass(frozen=True)
class Observation:
    """This is what rank 0 of one server calls. It holds no word of the launch command, which may have secrets."""

    name: str  # of the model
    architecture: str
    engine: Literal["vllm", "sglang", "atom"]
    ranks: str  # such as "TP8, EP8"
    versions: dict[str, str]  # of the engine and aiter
    gfx: str
    cu_num: NonNegativeInt
    notes: list[str]
    steps: list[SeenStep]


def is_observation(path: Path) -> bool:
    start = first_bytes(path, 2**16).replace(b"\0", b"")
    return b'"engine"' in start and b'"cu_num"' in start and b'"ranks"' in start


def read_observation(path: Path) -> Observation:
    return read_json(path, Observation, FORMAT_VERSION, "make it again from the launch command")


def write_observation(directory: Path, observation: Observation) -> None:
    """Writes one line for each call."""
    head = {"format": FORMAT_VERSION, **vars(observation)}
    del head["steps"]
    steps = (
        f'  {{"tokens": {step.tokens}, "is_decode": {json.dumps(step.is_decode)}, "calls": [\n'
        + ",\n".join(
            f"   {json.dumps({k: v for k, v in asdict(call).items() if v or k == 'layer'})}" for call in step.calls
        )
        + "]}"
        for step in observation.steps
    )
    text = json.dumps(head, indent=1).removesuffix("\n}") + ',\n "steps": [\n' + ",\n".join(steps) + "\n ]\n}\n"
    write_text(directory / WORKLOAD_FILE, text)
