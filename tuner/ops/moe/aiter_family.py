"""aiter's two-stage MoE: pairs of CK and FlyDSL stage kernels, and the CKTile path behind `ksplit`."""

from collections.abc import Iterator
from itertools import product
from typing import ClassVar

from tuner.candidate import Candidate, parse_value
from tuner.csv_files import Cells
from tuner.machine import Machine
from tuner.ops.aiter_family import AiterFamily, matches
from tuner.ops.family import Launcher, Space
from tuner.ops.moe.catalogue import CKTILE, StageKernel, can_follow, forces_flydsl, needs_flydsl_off, stage_kernels
from tuner.ops.moe.shape import MoeShape
from tuner.ops.moe.table import MOE_TABLE
from tuner.tables.table import Row

_ONE_STAGE = ("run_1stage", "xbf16", "flat")


class AiterMoe(AiterFamily[MoeShape]):
    name = "aiter_moe"
    table = MOE_TABLE
    parameters = ("block_m", "ksplit", "kernelName1", "kernelName2")
    allowed: ClassVar[Space] = {"block_m": (16, 32, 64, 128), "ksplit": range(65)}

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._pairs: dict[object, list[Candidate]] = {}  # tens of thousands, the same for every token count

    def candidates(self, shape: MoeShape, space: Space) -> list[Candidate]:
        key = (shape.model_dim, shape.inter_dim, str(space))
        if key not in self._pairs:
            self._pairs[key] = list(self._stage_pairs(shape, space))
        block_m = 16 if shape.token < 2048 else 32 if shape.token < 16384 else 64  # aiter's choice with ksplit
        splits = [int(s) for s in space["ksplit"] if int(s) > 1 and shape.model_dim % (256 * int(s)) == 0]
        return [*(self._candidate(block_m, s, CKTILE, CKTILE) for s in splits), *self._pairs[key]]

    def _stage_pairs(self, shape: MoeShape, space: Space) -> Iterator[Candidate]:
        if not {0, 1} & set(space["ksplit"]):
            return

        def stage(number: int) -> list[StageKernel]:
            return [
                kernel
                for kernel in stage_kernels(self.tree).values()
                if kernel.stage == number
                and kernel.block_m in space["block_m"]
                and kernel.fits(shape.model_dim, shape.inter_dim)
                and matches(kernel.name, space[f"kernelName{number}"])
                and (kernel.kind == "ck" or self.machine.has_flydsl)
            ]

        for first, second in product(stage(1), stage(2)):
            if can_follow(first, second):
                yield self._candidate(first.block_m, 0, first.name, second.name)

    def _candidate(self, block_m: int, ksplit: int, first: str, second: str) -> Candidate:
        values = (block_m, first, second, ksplit)
        return Candidate(self.name, tuple(zip(sorted(self.parameters), values, strict=True)))

    def default(self, shape: MoeShape) -> Candidate:
        return Candidate(self.name)

    def bind(self, shape: MoeShape, candidate: Candidate) -> Launcher:
        from tuner.ops.moe.calls import PinnedMoe

        return PinnedMoe.with_row(self.machine.device, shape, self.to_cells(candidate)).launcher

    def to_cells(self, candidate: Candidate) -> dict[str, str]:
        return {key: str(value) for key, value in candidate.params}

    def from_cells(self, cells: Cells) -> Candidate | None:
        if "/" in cells["kernelName1"]:
            return None
        chosen = {key: parse_value(cells.get(key, "0")) for key in self.parameters}
        if cells.get("run_1stage", "0") != "0":
            chosen |= {key: int(cells[key]) for key in _ONE_STAGE if key in cells}
        return Candidate.of(self.name, chosen)

    def deployment_note(self, row: Row) -> str | None:
        if forces_flydsl(self.tree) and needs_flydsl_off(row):
            return (
                "the winner needs AITER_FLYDSL_FORCE=0, which env.sh, activate() and cfg_2stages.py set; "
                "untuned shapes then default to CK too"
            )
        return None
