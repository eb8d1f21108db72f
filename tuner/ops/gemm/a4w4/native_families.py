"""aiter's two families of native a4w4 GEMM kernels."""

import re
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from tuner.aiter.modules import Module
from tuner.candidate import Candidate
from tuner.csv_files import Cells
from tuner.ops.aiter_family import AiterFamily, matches
from tuner.ops.family import Launcher, Space, Unsupported
from tuner.ops.gemm.a4w4.catalogue import (
    CK_MODULE,
    GemmKernel,
    asm_kernels,
    catalogue_fault,
    ck_goes_by_name,
    ck_kernels,
    is_asm,
    is_opus,
    unbuilt_effect,
)
from tuner.ops.gemm.a4w4.table import A4W4_TABLE, A4w4Shape
from tuner.outcomes import Failed, Outcome
from tuner.shape import Shape
from tuner.tables.table import Row

_PROBE_SHAPE = A4w4Shape(32, 512, 1024)
_MISSING = re.compile(r"is out of range|not find kernel|failed to open|No such file")


class _AiterGemm(AiterFamily[A4w4Shape]):
    table = A4W4_TABLE
    parameters = ("kernelName", "splitK")
    allowed: ClassVar[Space] = {"splitK": range(7)}
    missing: frozenset[str] = frozenset()

    @property
    @abstractmethod
    def kernels(self) -> dict[str, GemmKernel]: ...

    @abstractmethod
    def accepts(self, kernel: GemmKernel, shape: A4w4Shape, splits: int) -> bool: ...

    def unavailable(self) -> str | None:
        if reason := super().unavailable():
            return reason
        return None if self.kernels or self.warnings() else "this aiter has no catalogue of them"

    def warnings(self) -> list[str]:
        fault = catalogue_fault(self.tree, isinstance(self, AiterAsm))
        return [f"no {self.name} kernel is tried, since their catalogue cannot be read ({fault})"] if fault else []

    def probe(self, run: Callable[[Shape, Candidate], Outcome]) -> list[str]:
        outcomes = {name: run(_PROBE_SHAPE, self._candidate(name, 0)) for name in self.kernels}
        self.missing = frozenset(
            name
            for name, outcome in outcomes.items()
            if isinstance(outcome, Failed) and _MISSING.search(outcome.detail)
        )
        return sorted(self.missing)

    def candidates(self, shape: A4w4Shape, space: Space) -> list[Candidate]:
        return [
            self._candidate(name, log2)
            for name, kernel in self.kernels.items()
            if name not in self.missing and (matches(name, space["kernelName"]) or kernel.id in space["kernelName"])
            for log2 in map(int, space["splitK"])
            if (kernel.splits or not log2) and self.accepts(kernel, shape, 1 << log2)
        ]

    def to_cells(self, candidate: Candidate) -> dict[str, str]:
        cells = {key: str(value) for key, value in candidate.params}
        return {**cells, "kernelId": str(self._kernel(candidate).id)}

    def from_cells(self, cells: Cells) -> Candidate | None:
        name = cells["kernelName"]
        if not name or "/" in name or is_opus(name) or is_asm(name) != isinstance(self, AiterAsm):
            return None
        ignored = name in self.kernels and not self.kernels[name].splits
        return self._candidate(name, 0 if ignored else int(cells.get("splitK", 0)))

    def _candidate(self, name: str, log2_splits: int) -> Candidate:
        return Candidate.of(self.name, {"kernelName": name, "splitK": log2_splits})

    def _kernel(self, candidate: Candidate) -> GemmKernel:
        name = str(candidate.values()["kernelName"])
        if name not in self.kernels:
            raise Unsupported(f"this aiter has no kernel {name}")
        return self.kernels[name]


class AiterAsm(_AiterGemm):
    name = "aiter_asm"

    @property
    def kernels(self) -> dict[str, GemmKernel]:
        return asm_kernels(self.tree)

    def accepts(self, kernel: GemmKernel, shape: A4w4Shape, splits: int) -> bool:
        if kernel.tile_n == 512 and kernel.tile_m == 128 and shape.n % 512:
            return False  # aiter's own heuristic avoids this one there
        # aiter rounds each split up to whole K tiles, so further splits would launch the same work.
        return shape.k % splits == 0 and shape.k > splits // 2 * kernel.tile_k

    def default(self, shape: A4w4Shape) -> Candidate:
        return Candidate(self.name)

    def bind(self, shape: A4w4Shape, candidate: Candidate) -> Launcher:
        from tuner.ops.gemm.a4w4.calls import asm_gemm, launcher

        name = self._kernel(candidate).name if candidate.params else ""
        log2_splits = candidate.integers().get("splitK", 0)
        return launcher(partial(asm_gemm, name=name, log2_splits=log2_splits), log2_splits)


class AiterCk(_AiterGemm):
    name = "aiter_ck"

    @property
    def kernels(self) -> dict[str, GemmKernel]:
        return ck_kernels(self.tree)

    def accepts(self, kernel: GemmKernel, shape: A4w4Shape, splits: int) -> bool:
        return shape.k % (splits * kernel.tile_k) == 0

    def bind(self, shape: A4w4Shape, candidate: Candidate) -> Launcher:
        from tuner.ops.gemm.a4w4.calls import ck_gemm, launcher

        log2_splits = candidate.integers()["splitK"]
        return launcher(partial(ck_gemm, kernel_id=self._kernel(candidate).id, log2_splits=log2_splits), log2_splits)

    def modules_for(self, row: Row) -> list[Module]:
        if ck_goes_by_name(self.tree):
            return [Module(CK_MODULE, row.cells["kernelName"])]
        return [Module(CK_MODULE)] if unbuilt_effect(row, self.tree) else []
