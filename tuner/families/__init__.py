"""One adapter for each family of kernels."""

from collections.abc import Iterable, Sequence

from tuner.candidate import Candidate
from tuner.families.aiter_gemm import AiterAsm, AiterCk
from tuner.families.aiter_moe import AiterMoe
from tuner.families.aiter_triton import A16wfp4Preshuffle, Afp4wfp4, Afp4wfp4Preshuffle
from tuner.families.base import Family
from tuner.families.triton_gemm import TritonGemm
from tuner.families.triton_moe import TritonMoe
from tuner.machine import Machine
from tuner.shapes import Shape
from tuner.tables.table import Row

# The first that can run on a machine provides the default for its op.
FAMILIES: tuple[type[Family], ...] = (
    AiterAsm,
    AiterCk,
    AiterMoe,
    TritonGemm,
    TritonMoe,
    A16wfp4Preshuffle,
    Afp4wfp4,
    Afp4wfp4Preshuffle,
)


def families_on(machine: Machine, types: Sequence[type[Family]] = FAMILIES) -> dict[str, Family]:
    return {family.name: family(machine) for family in types}


def available(families: Iterable[Family]) -> list[Family]:
    return [family for family in families if not family.unavailable()]


def default_for(families: Iterable[Family], shape: Shape) -> Candidate | None:
    return next(filter(None, (family.default(shape) for family in families if family.op == shape.OP)), None)


def chosen_by(families: Iterable[Family], row: Row) -> Candidate | None:
    op = row.key.shape.OP
    return next(filter(None, (family.from_cells(row.cells) for family in families if family.op == op)), None)
