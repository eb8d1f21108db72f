"""The problems that get tuned, and where they come from."""

from collections.abc import Sequence

from tuner.shapes.gemm import GemmShape
from tuner.shapes.moe import MoeShape
from tuner.sheets import Cells

Shape = GemmShape | MoeShape
SHAPE_COLUMNS = GemmShape.COLUMNS + MoeShape.COLUMNS


def shape_from_cells(cells: Cells) -> Shape:
    """The shape of a row in a file that holds both kinds side by side."""
    return (MoeShape if cells.get("token") else GemmShape).from_cells(cells)


def shape_from_sizes(sizes: Sequence[str]) -> Shape:
    """Three sizes are a GEMM's and five a MoE's, in the order of aiter's columns. Raises ValueError."""
    if len(sizes) == len(GemmShape.COLUMNS):
        return GemmShape.from_cells(dict(zip(GemmShape.COLUMNS, sizes, strict=True)))
    if len(sizes) == len(MoeShape.SIZES):
        return MoeShape.from_cells(dict(zip(MoeShape.SIZES, sizes, strict=True)))
    raise ValueError("a shape is MxNxK, or for a MoE TOKENxMODEL_DIMxINTER_DIMxEXPERTxTOPK")


__all__ = ["SHAPE_COLUMNS", "GemmShape", "MoeShape", "Shape", "shape_from_cells", "shape_from_sizes"]
