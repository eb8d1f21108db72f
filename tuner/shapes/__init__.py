"""The problems that get tuned, and where they come from."""

from collections.abc import Sequence

from tuner.csv_files import Cells
from tuner.shapes.gemm import GemmShape
from tuner.shapes.moe import MoeShape

Shape = GemmShape | MoeShape
SHAPE_COLUMNS = GemmShape.COLUMNS + MoeShape.COLUMNS


def shape_from_cells(cells: Cells) -> Shape:
    """The shape of a row, in a file that may hold both kinds side by side. Raises ValueError."""
    kind = MoeShape if cells.get("token") or ("token" in cells and "M" not in cells) else GemmShape
    if missing := [column for column in kind.SIZES if column not in cells]:
        raise ValueError(f"missing column {', '.join(missing)}")
    return kind.from_cells(cells)


def shape_from_sizes(sizes: Sequence[str]) -> Shape:
    """Three sizes are a GEMM's and five a MoE's, in the order of aiter's columns. Raises ValueError."""
    for kind in (GemmShape, MoeShape):
        if len(sizes) == len(kind.SIZES):
            return kind.from_cells(dict(zip(kind.SIZES, sizes, strict=True)))
    raise ValueError("a shape is MxNxK, or for a MoE TOKENxMODEL_DIMxINTER_DIMxEXPERTxTOPK")


__all__ = ["SHAPE_COLUMNS", "GemmShape", "MoeShape", "Shape", "shape_from_cells", "shape_from_sizes"]
