"""The base of the families that a `libtype` names in one of the bf16 and 8-bit tables."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from tuner.aiter.capabilities import GemmCapabilities
from tuner.core.candidate import Candidate, parse_value
from tuner.ops.family import Launcher, ShapeType
from tuner.ops.finding import RETUNE, Finding
from tuner.ops.gemm.family import CatalogueFamily, GemmKernel, choice_of
from tuner.support.csv_files import Cells

DEVICES = ("gfx950", "gfx942")
MOST_SLICES = 16  # that a row of aiter's or of our shipped spaces asks for


class LibraryFamily(CatalogueFamily[ShapeType]):
    """These are the kernels of one library.

    Besides its catalogue and splits, a subclass says what `check` and the proof need.
    """

    devices: tuple[str, ...] = DEVICES
    entries: tuple[str, ...]  # "module:function": the public op calls one of these to launch a kernel
    public = ""  # the loader's function that reads such rows, where the loader holds several
    module = ""  # the compiled module that holds only some of the kernels
    unknown_kernel_effect = "aiter raises"
    default_row: Mapping[str, object] | None = None  # what aiter's lookup returns on a miss

    @property
    def capabilities(self) -> GemmCapabilities:
        return self.tree.capabilities.gemm(self.table.loader)

    def absence(self) -> str | None:
        """Says why this aiter launches no rows of this library on this device."""
        if not self.capabilities.launches(self.public, self.libtype, self.table.stem):
            return f"this aiter launches no {self.libtype} kernels from its {self.table.op} table"
        return None

    def unavailable(self) -> str | None:
        return super().unavailable() or self.absence()

    def refusal(self, shape: Any) -> str | None:
        cause: str | None = shape.refusal_on(self.machine.device)
        return cause

    def conditions(self) -> dict[str, str]:
        files = self.catalogue.files
        return {f"{self.name} catalogue": self.tree.digest(files)} if files else {}

    def splits(self, kernel: GemmKernel, shape: ShapeType) -> Collection[int]:
        return (0,)

    def chosen(self, cells: Cells) -> tuple[str, int]:
        return cells.get("kernelName", ""), 0

    def always_tried(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Returns each kernel once, where a trial costs no compiling. The sampler then explores the splits."""
        return [] if self.compiles else [candidate for candidate in candidates if choice_of(candidate)[1] == 0]

    def slices(self, candidate: Candidate) -> int:
        """Says how many rounded parts add up to one of the candidate's outputs."""
        return 1

    def bind(self, shape: Any, candidate: Candidate) -> Launcher:
        from tuner.ops.gemm.native.calls import as_if_tuned

        row = as_looked_up(self.to_cells(candidate)) if candidate.params else self.default_row
        return as_if_tuned(shape, row, self.slices(candidate))

    def row_findings(self, cells: Cells, shape: ShapeType) -> Iterator[Finding]:
        """Yields what is wrong with a row whose kernel aiter has, whatever its M."""
        yield from ()

    def batch_limit(self, cells: Cells, shape: ShapeType) -> tuple[int, str] | None:
        """Returns the largest M that the row's kernel takes in this layer, and why."""
        return None

    def unknown_kernel_remedy(self, name: str) -> str:
        return RETUNE


def as_looked_up(cells: Cells) -> dict[str, object]:
    """Returns a row as aiter's lookup returns it."""
    return {column: parse_value(cell) for column, cell in cells.items()}


def row_error(cause: str) -> Finding:
    """Returns an error in a row that only tuning mends. `check` fills in its place."""
    return Finding("", cause, RETUNE)
