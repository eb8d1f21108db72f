"""What a row tells aiter to launch, and whether aiter does as it is told. Its log is no guide to that."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from tuner.aiter.tree import AiterTree
from tuner.core.candidate import Candidate, Value
from tuner.core.merge import shipped_table
from tuner.ops.moe.catalogue import PREFIXES
from tuner.ops.moe.catalogue.kernel import MoeTypes
from tuner.ops.moe.shape import MoeShape
from tuner.ops.moe.table import MOE_TABLE
from tuner.support.csv_files import Cells

FAMILY = "aiter_moe"
# Stands for both kernels of the CKTile path, where aiter ignores the names but fails on blank ones.
CKTILE = "cktile"
NO_KERNEL = "Null"  # as aiter's tuner names the second stage of a one-stage kernel
WHOLE_IMPLEMENTATION = "impl__"
_HEURISTIC = "the heuristic kernel"
# These ignore the name of another backend's kernel, which aiter hands them where it has no FlyDSL, say.
_LAUNCHERS = {"ck_moe_stage": "moe_ck2stages_", "asm_stage1": "_ZN"}


class Choice(NamedTuple):
    block_m: int
    ksplit: int
    first: str
    second: str
    is_one_stage: bool = False
    xbf16: int = 0
    flat: int = 0
    nt: int = 0  # whether CK loads the weights past the cache

    @classmethod
    def of(cls, cells: Cells) -> "Choice":
        """Returns the choice of a row, spelt as we spell it wherever aiter ignores the difference."""
        block_m, ksplit = int(cells["block_m"]), int(cells.get("ksplit", 0))
        first, second = cells["kernelName1"], cells["kernelName2"]
        if cells.get("run_1stage", "0") != "0":
            xbf16 = int(cells.get("xbf16", "blockscaleBf16" in first))
            return cls(block_m, 0, first, NO_KERNEL, True, xbf16, int(cells.get("flat", 0)))
        if first == second and first.endswith(f"_{CKTILE}"):
            first = second = CKTILE
        return cls(block_m, ksplit if ksplit > 1 else 0, first, second, nt=int(cells.get("nt", "0") != "0"))

    def candidate(self) -> Candidate:
        params: tuple[tuple[str, Value], ...] = (
            ("block_m", self.block_m),
            ("kernelName1", self.first),
            ("kernelName2", self.second),
            ("ksplit", self.ksplit),
        )
        if not self.is_one_stage:  # in order already, which counts for tens of thousands
            return Candidate(FAMILY, (*params, ("nt", 1)) if self.nt else params)
        flat = {"flat": self.flat} if self.flat else {}
        return Candidate.of(FAMILY, {**dict(params), "run_1stage": 1, "xbf16": self.xbf16, **flat})

    @property
    def names(self) -> tuple[str, ...]:
        return (self.first,) if self.is_one_stage else (self.first, self.second)

    @property
    def names_flydsl(self) -> bool:
        return any(name.startswith("flydsl_") for name in self.names)

    @property
    def is_final(self) -> bool:
        """Tells whether aiter launches it before it comes to its own rules for MX types."""
        return self.is_one_stage or self.names_flydsl or self.first.startswith(("opus_", WHOLE_IMPLEMENTATION))

    @property
    def mask_fault(self) -> str | None:
        """Returns what goes wrong in a call with an expert mask."""
        if self.first.startswith("flydsl_mxmoe_"):
            return "aiter raises on mxmoe kernels, or in later releases drops the row"
        if self.second.startswith("opus_") or self.first.startswith(WHOLE_IMPLEMENTATION):
            return "aiter drops the row"
        if self.flat:
            return "this kernel skips the sorting, which is what applies the mask"
        return None


def is_catalogued(name: str) -> bool:
    """Tells whether a kernel is of a backend that we have a catalogue of."""
    return name.startswith((*PREFIXES, CKTILE))


def takes_cktile_path(choice: Choice, types: MoeTypes) -> bool:
    """Tells whether the row asks for CKTile in both stages. Its names and block_m then count for nothing."""
    if choice.is_final or not types.is_mx or types.w != "fp4":
        return False
    return choice.ksplit > 1 or (types.activation == "swiglu" and types.a != "fp4")


def is_replaced(choice: Choice, types: MoeTypes, tree: AiterTree | None) -> bool:
    """Tells whether this aiter, or else a current one, logs the row and then runs FlyDSL kernels of its own
    choosing.
    """
    if choice.is_final or not types.is_mx:
        return False
    if types.w == "int4" or types.activation == "situv2":
        return True
    if types.a == "bf16" or types.weighs_first or (types.activation, types.a, types.w) == ("swiglu", "fp8", "fp4"):
        return False
    return types.activation == "swiglu" or tree is None or "AITER_FLYDSL_FORCE" in tree.capabilities.moe.switches


def can_be_pinned(choice: Choice, types: MoeTypes) -> bool:
    """Tells whether a current aiter replaces it, and AITER_FLYDSL_FORCE=0 would bring sound kernels back.

    It would bring CKTile's back too, but those misread the usual layout of the weights.
    """
    is_ck_pair = all(name.startswith("moe_ck2stages_") for name in choice.names) and not choice.ksplit
    return is_ck_pair and types.activation in ("silu", "gelu") and is_replaced(choice, types, None)


@cache
def shipped_choices(tree: AiterTree) -> dict[MoeTypes, dict[Choice, list[MoeShape]]]:
    """Returns what the rows that come with this aiter choose, and for which shapes."""
    found: dict[MoeTypes, dict[Choice, list[MoeShape]]] = {}
    for row in shipped_table(MOE_TABLE, tree).rows:
        shape = row.key.shape
        assert isinstance(shape, MoeShape)
        if not row.key.fallback and (types := MoeTypes.of(row.key.gfx, shape)):
            found.setdefault(types, {}).setdefault(Choice.of(row.cells), []).append(shape)
    return found


@dataclass(frozen=True)
class Stages:
    block_m: int
    ksplit: int
    first: str
    second: str  # empty where one kernel does all

    @classmethod
    def of(cls, metadata: Any, is_built: Callable[[str], bool] = lambda name: True) -> "Stages":
        """Reads a result of aiter's `get_2stage_cfgs`."""
        numbers = (int(metadata.block_m), int(metadata.ksplit))
        if getattr(metadata, "full_impl", None):
            return cls(*numbers, WHOLE_IMPLEMENTATION, "")
        names = (_kernel_name(metadata.stage1), _kernel_name(metadata.stage2) if metadata.stage2 else "")
        return cls(*numbers, *(name if is_built(name) else _HEURISTIC for name in names))

    def __str__(self) -> str:
        kernels = " and ".join(filter(None, (self.first, self.second)))
        return f"{kernels} with block_m={self.block_m}, ksplit={self.ksplit}"

    def obeys(self, choice: Choice) -> bool:
        if choice.ksplit and self.ksplit != choice.ksplit:
            return False
        if self.first == CKTILE:  # the row's names and block_m are ignored on this path
            return not choice.is_final and (choice.ksplit > 1 or choice.first == CKTILE)
        if self.first == WHOLE_IMPLEMENTATION:
            return choice.first.startswith(WHOLE_IMPLEMENTATION) and self.block_m == choice.block_m
        second = "" if choice.is_one_stage else CKTILE if choice.second.startswith(CKTILE) else choice.second
        return (self.block_m, self.first, self.second) == (choice.block_m, choice.first, second)


def _kernel_name(stage: Callable[..., Any]) -> str:
    function = getattr(getattr(stage, "func", stage), "__name__", "")
    if function.startswith(CKTILE):
        return CKTILE
    names = [str(value) for key, value in getattr(stage, "keywords", {}).items() if key.startswith("kernelName")]
    name = names[0] if names else ""
    if any(function.startswith(launcher) and not name.startswith(own) for launcher, own in _LAUNCHERS.items()):
        return _HEURISTIC
    return name or _HEURISTIC
