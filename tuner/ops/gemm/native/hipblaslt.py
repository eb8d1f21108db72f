"""hipBLASLt's solutions. Only the library can list them, on the device, and their numbers hold for one build of it."""

import json
import subprocess
import sys
from functools import cache
from importlib import import_module

from tuner.core.candidate import Candidate
from tuner.ops.catalogue import Catalogue
from tuner.ops.family import Space
from tuner.ops.gemm.bf16.table import BF16_TABLE, Bf16Shape, bf16_operands
from tuner.ops.gemm.family import GemmKernel
from tuner.ops.gemm.native.family import LibraryFamily
from tuner.ops.gemm.shape import BF16_LOADER, GemmShape
from tuner.support.csv_files import Cells
from tuner.support.errors import InputError, SetupError

_OWN_CHOICE = -1  # leaves it to hipBLASLt's heuristic


class Bf16Hipblaslt(LibraryFamily[Bf16Shape]):
    name = "aiter_bf16_hipblaslt"
    table = BF16_TABLE
    libtype = "hipblaslt"
    catalogue = Catalogue[GemmKernel]("hipBLASLt", (), lambda source: (), lambda source, name: GemmKernel(-1, name))
    parameters = ("solidx",)
    entries = (f"{BF16_LOADER}:hipb_mm",)

    def candidates(self, shape: GemmShape, space: Space) -> list[Candidate]:
        listed = space["solidx"]
        if wrong := [value for value in listed if value != "all" and not isinstance(value, int)]:
            raise InputError(f'{self.name}: solidx cannot be {wrong[0]!r}; it takes whole numbers, or "all"')
        numbers = [value for value in listed if isinstance(value, int)]
        found = _solutions(shape) if "all" in listed else []
        return [self._solution(number) for number in dict.fromkeys([*numbers, *found])]

    def offers(self, shape: GemmShape, space: Space, candidate: Candidate) -> bool:
        return "all" in space["solidx"] or candidate.values()["solidx"] in space["solidx"]

    def default(self, shape: Bf16Shape) -> Candidate | None:
        return self._solution(_OWN_CHOICE) if shape.shuffled and self.machine.device.gfx == "gfx942" else None

    def to_cells(self, candidate: Candidate) -> dict[str, str]:
        solidx = str(candidate.values()["solidx"])
        return {"libtype": self.libtype, "solidx": solidx, "splitK": "0", "kernelName": "hipblaslt"}

    def from_cells(self, cells: Cells) -> Candidate | None:
        return self._solution(int(cells["solidx"])) if cells["libtype"] == self.libtype else None

    def _solution(self, number: int) -> Candidate:
        return Candidate.of(self.name, {"solidx": number})


@cache
def _solutions(shape: Bf16Shape) -> list[int]:
    """Asks in a process of its own, so that the coordinator opens no GPU."""
    command = [sys.executable, "-c", f"import {__name__} as module; module.print_solutions()"]
    done = subprocess.run(command, input=json.dumps(shape.cells()), capture_output=True, text=True, check=False)
    if done.returncode:
        cause = "".join(done.stderr.strip().splitlines()[-1:])
        raise SetupError(f"hipBLASLt did not list its solutions for {shape} on this machine: {cause}")
    return [int(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("solidx ")]


def print_solutions() -> None:
    """Returns those for the shape whose cells are on standard input."""
    import torch

    from tuner.ops.gemm.bf16.case import Bf16Arguments, launcher

    aiter, shape = import_module("aiter"), Bf16Shape.from_cells(json.load(sys.stdin))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    operands = [torch.ones(o.size, dtype=getattr(torch, o.dtype), device=device) for o in bf16_operands(shape)]

    def find(call: Bf16Arguments) -> object:
        scales = {"scaleA": call.x_scale, "scaleB": call.w_scale}
        return aiter.hipb_findallsols(call.x, call.w.t(), call.bias, call.otype, **scales, bpreshuffle=shape.shuffled)

    aiter.hipb_create_extension()
    for number in launcher(shape, find)(*operands):
        print("solidx", number)
