"""hipBLASLt's solutions. Only the library can list them, on the device, and their numbers hold for one build of it."""

from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

from tuner.core.candidate import Candidate
from tuner.core.table import Row
from tuner.ops.catalogue import Catalogue
from tuner.ops.family import Screen, Space
from tuner.ops.finding import Finding
from tuner.ops.gemm.bf16.table import BF16_TABLE, Bf16Shape, bf16_operands
from tuner.ops.gemm.family import GemmKernel
from tuner.ops.gemm.native.family import LibraryFamily
from tuner.ops.gemm.shape import BF16_LOADER
from tuner.support.csv_files import Cells
from tuner.support.errors import InputError

_OWN_CHOICE = -1  # leaves it to hipBLASLt's heuristic
NO_SOLUTIONS_NAME = "hipblaslt"  # which the first release wrote
_NO_NAMES = ("", "None", "nan", NO_SOLUTIONS_NAME)


class Bf16Hipblaslt(LibraryFamily[Bf16Shape]):
    """A candidate has its solution's name too, by which later releases of aiter tell that the number still holds."""

    name = "aiter_bf16_hipblaslt"
    table = BF16_TABLE
    libtype = "hipblaslt"
    catalogue = Catalogue[GemmKernel]("hipBLASLt", (), lambda source: (), lambda source, name: GemmKernel(-1, name))
    parameters = ("solidx",)
    entries = (f"{BF16_LOADER}:hipb_mm",)

    def candidates(self, shape: Bf16Shape, space: Space) -> list[Candidate]:
        if wrong := [value for value in space["solidx"] if value != "all" and not isinstance(value, int)]:
            raise InputError(f'{self.name}: solidx cannot be {wrong[0]!r}; it takes whole numbers, or "all"')
        return [self._solution(_OWN_CHOICE)] if _OWN_CHOICE in space["solidx"] else []

    def lists_on_device(self, shape: Bf16Shape, space: Space) -> bool:
        return any(value != _OWN_CHOICE for value in space["solidx"])

    def listed_on_device(self, shape: Bf16Shape, space: Space, fastest: Screen) -> list[Candidate]:
        import_module("aiter").hipb_create_extension()
        numbers = [value for value in space["solidx"] if isinstance(value, int) and value != _OWN_CHOICE]
        if "all" in space["solidx"]:
            found = fastest([self._solution(number) for number in _solutions(shape, self.machine.device.kind)])
            numbers += [candidate.integers()["solidx"] for candidate in found]
        return [self._solution(number, _name_of(number)) for number in dict.fromkeys(numbers)]

    def offers(self, shape: Bf16Shape, space: Space, candidate: Candidate) -> bool:
        return "all" in space["solidx"] or candidate.values()["solidx"] in space["solidx"]

    def knows(self, row: Row) -> bool:
        return True  # another shape's solution is among those that the device lists, if it fits

    def is_tied_to_rocm(self, row: Row) -> bool:
        return int(row.cells["solidx"]) != _OWN_CHOICE

    def default(self, shape: Bf16Shape) -> Candidate | None:
        return self._solution(_OWN_CHOICE) if shape.shuffled and self.machine.device.gfx == "gfx942" else None

    def to_cells(self, candidate: Candidate) -> dict[str, str]:
        values = {column: str(value) for column, value in candidate.params}
        return {"libtype": self.libtype, "splitK": "0", "kernelName": "", **values}

    def from_cells(self, cells: Cells) -> Candidate | None:
        if cells["libtype"] != self.libtype:
            return None
        return self._solution(int(cells["solidx"]), cells.get("kernelName", ""))

    def row_findings(self, cells: Cells, shape: Bf16Shape) -> Iterator[Finding]:
        if cells.get("kernelName") == NO_SOLUTIONS_NAME:
            cause = "later releases of aiter pass over a row whose kernelName is not its solution's"
            yield Finding("", cause, "clear kernelName", is_error=False, is_fixable=True)

    def _solution(self, number: int, name: str = "") -> Candidate:
        return Candidate.of(self.name, {"solidx": number, **({} if name in _NO_NAMES else {"kernelName": name})})


def _solutions(shape: Bf16Shape, device: str) -> list[int]:
    import torch

    from tuner.ops.gemm.bf16.case import Bf16Arguments, launcher

    def find(call: Bf16Arguments) -> object:
        options = {"scaleA": call.x_scale, "scaleB": call.w_scale, "bpreshuffle": shape.shuffled}
        return import_module("aiter").hipb_findallsols(call.x, call.w.t(), call.bias, call.otype, **options)

    operands = (torch.ones(o.size, dtype=getattr(torch, o.dtype), device=device) for o in bf16_operands(shape))
    return list(launcher(shape, find)(*operands))


def _name_of(number: int) -> str:
    """Asks the compiled module, since aiter's Python declares the function without its argument."""
    with suppress(AttributeError, RuntimeError):
        return str(import_module("aiter.jit.core").get_module("module_hipbsolgemm").getHipblasltKernelName(number))
    return ""
