"""The family of one library type in one table."""

from collections.abc import Sequence
from contextlib import suppress
from typing import ClassVar

from tuner.aiter.modules import Module
from tuner.candidate import Candidate, parse_value
from tuner.csv_files import Cells
from tuner.ops.aiter_family import AiterFamily, matches
from tuner.ops.family import Launcher, Space, Unsupported
from tuner.ops.gemm.a8w8.tables import EightBitShape
from tuner.ops.gemm.native.ck import Ck
from tuner.ops.gemm.native.flydsl import Flydsl
from tuner.ops.gemm.native.library import Kernel, Library, Target, Unreadable
from tuner.ops.gemm.native.opus import Opus
from tuner.ops.gemm.shape import GemmShape
from tuner.shape import Shape
from tuner.tables.table import Row

_SAMPLE_SIZES = {"M": "32", "N": "1024", "K": "1024"}


class NativeFamily(AiterFamily[GemmShape]):
    """A candidate is a kernel's name, with splitK in the library's own meaning."""

    library: ClassVar[Library]
    parameters: ClassVar[tuple[str, ...]] = ("kernelName", "splitK")

    def __init_subclass__(cls) -> None:
        library = cls.library
        cls.name, cls.table, cls.devices = library.family_name, library.table, library.devices
        cls.fixed_cells = {"libtype": library.libtype} if "libtype" in library.table.columns else {}
        cls.allowed = {"splitK": library.SPLITS} if library.sources else {}
        cls.compiles = isinstance(library, Flydsl)  # so they are sampled, however few

    @property
    def target(self) -> Target:
        return Target(self.tree, self.machine.device.gfx, self.machine.device.cu_num)

    def does(self, shape: Shape) -> bool:
        return super().does(shape) and self.library.takes(shape)

    def unavailable(self) -> str | None:
        if reason := super().unavailable():
            return reason
        if not self.library.is_in(self.tree):
            return f"this aiter launches no {self.library.libtype} kernels from its {self.table.op} table"
        if not self.library.serves(self.tree, self.machine.device.gfx):
            return f"this aiter has no such kernels for {self.machine.device.gfx}"
        if isinstance(self.library, Flydsl) and not self.machine.has_flydsl:
            return "needs FlyDSL, which this aiter cannot use here"
        return None

    def refusal(self, shape: GemmShape) -> str | None:
        return shape.refusal_on(self.machine.device)

    def needs_compiling(self, candidate: Candidate) -> bool:
        return False  # aiter's FlyDSL GEMMs insist on a GPU's tensors, so each compiles in its trial

    def warnings(self) -> list[str]:
        try:
            self._fitting(self.table.shape_type.from_cells(_SAMPLE_SIZES))
        except Unreadable as error:
            return [f"no {self.name} kernel is tried, since their catalogue cannot be read ({error})"]
        return []

    def conditions(self) -> dict[str, str]:
        sources = self.library.sources
        return {f"{self.name} catalogue": self.tree.digest(sources)} if sources else {}

    def candidates(self, shape: GemmShape, space: Space) -> list[Candidate]:
        with suppress(Unreadable):  # `warnings` says so
            return [
                self._candidate(kernel.name, split)
                for kernel, split in self._fitting(shape)
                if _is_listed(kernel, split, space)
            ]
        return []

    def offers(self, shape: GemmShape, space: Space, candidate: Candidate) -> bool:
        """Also under a newer name: aiter ships rows that it has not brought up to date."""
        name, split = _choice(candidate)
        with suppress(Unreadable):
            kernels = self.library.kernels(self.target)
            kernel = kernels.get(name) or kernels.get(self.library.renamed(name))
            if kernel and _is_listed(kernel, split, space):
                return (kernel, split) in self._fitting(shape, [kernel])
        return False

    def always_tried(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Each kernel once, where a trial costs no compiling. The sampler then explores the splits."""
        return [] if self.compiles else [candidate for candidate in candidates if _choice(candidate)[1] == 0]

    def default(self, shape: GemmShape) -> Candidate | None:
        if not self.library.is_default(shape, self.target):
            return None
        name = self.library.DEFAULT_KERNEL
        return self._candidate(name, 0) if name else Candidate(self.name)

    def bind(self, shape: GemmShape, candidate: Candidate) -> Launcher:
        from tuner.ops.gemm.native import calls

        library, slices = self.library, self.slices(candidate)
        if not candidate.params:
            return calls.as_if_tuned(shape, library.DEFAULT_ROW, slices)
        if isinstance(library, Ck):
            assert isinstance(shape, EightBitShape)
            name, split = _choice(candidate)
            return calls.through_tuning_module(shape, library.tuning_entry, self._id(name), split, slices)
        row = self.looked_up(self.to_cells(candidate))
        if isinstance(library, Opus):
            calls.build_opus_kernels(self.tree, self.machine.device.gfx)
        return calls.as_if_tuned(shape, row, slices)

    def slices(self, candidate: Candidate) -> int:
        """How many rounded parts add up to one of the candidate's outputs."""
        return self.library.slices(*_choice(candidate), self.target)

    def looked_up(self, cells: Cells) -> dict[str, object]:
        """A row as aiter's lookup returns it."""
        return {column: parse_value(cell) for column, cell in cells.items()}

    def to_cells(self, candidate: Candidate) -> dict[str, str]:
        name, split = _choice(candidate)
        return {**self.fixed_cells, self.table.id_column: str(self._id(name)), "splitK": str(split), "kernelName": name}

    def from_cells(self, cells: Cells) -> Candidate | None:
        if any(cells.get(column) != cell for column, cell in self.fixed_cells.items()):
            return None
        with suppress(Unreadable):
            return self._candidate(self.library.named(cells, self.target), self.library.split(cells, self.tree))
        return None

    def modules_for(self, row: Row) -> list[Module]:
        with suppress(Unreadable):
            return self.library.modules_for(row, self.target)
        return [Module(self.library.module)]

    def _fitting(self, shape: Shape, among: Sequence[Kernel] = ()) -> list[tuple[Kernel, int]]:
        """Each kernel with each splitK that is worth a trial. Raises Unreadable."""
        target = self.target
        kernels = among or self.library.kernels(target).values()
        try:
            return [(kernel, split) for kernel in kernels for split in self.library.splits(kernel, shape, target)]
        except Exception as error:  # the rules are aiter's code too
            raise Unreadable(f"{type(error).__name__}: {error}") from error

    def _candidate(self, name: str, split: int) -> Candidate:
        return Candidate.of(self.name, {"kernelName": name, "splitK": split})

    def _id(self, name: str) -> int:
        """FlyDSL launches some names that it does not list. They get the id -1, which nothing reads."""
        try:
            if kernel := self.library.kernels(self.target).get(name):
                return kernel.id
            if isinstance(self.library, Flydsl) and self.library.has({"kernelName": name}, self.target):
                return -1
        except Unreadable as error:
            raise Unsupported(f"the catalogue of {self.name} cannot be read ({error})") from None
        raise Unsupported(f"this aiter has no kernel {name}")


def _is_listed(kernel: Kernel, split: int, space: Space) -> bool:
    """A library without a catalogue has no space of its own, so anything is listed."""
    names = space.get("kernelName", ["*"])
    return split in space.get("splitK", [split]) and (matches(kernel.name, names) or kernel.id in names)


def _choice(candidate: Candidate) -> tuple[str, int]:
    values = candidate.values()
    return str(values.get("kernelName", "")), int(values.get("splitK", 0))
