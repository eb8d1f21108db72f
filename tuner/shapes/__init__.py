"""The problems that get tuned, and where they come from."""

from tuner.shapes.gemm import GemmShape
from tuner.shapes.moe import MoeShape
from tuner.sheets import Cells

Shape = GemmShape | MoeShape
SHAPE_COLUMNS = GemmShape.COLUMNS + MoeShape.COLUMNS


def shape_from_cells(cells: Cells) -> Shape:
    """The shape of a row in a file that holds both kinds side by side."""
    return (MoeShape if cells.get("token") else GemmShape).from_cells(cells)


__all__ = ["SHAPE_COLUMNS", "GemmShape", "MoeShape", "Shape", "shape_from_cells"]
