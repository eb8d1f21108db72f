"""The columns of tuned_fmoe.csv."""

from dataclasses import replace

from tuner.aiter.capabilities import MOE_OP
from tuner.aiter.tree import AiterTree
from tuner.core.candidate import Candidate
from tuner.core.shape import Shape
from tuner.core.table import TableFormat
from tuner.ops.moe.shape import TYPES, MoeShape
from tuner.support.csv_files import Cells

# aiter's tuner counts the elements that are 1% off. Its shipped kernels for block FP8, and those that requantise,
# record up to a quarter.
MOST_SOUND_ERR = 0.3


class _MoeTable(TableFormat):
    def is_fallback(self, cells: Cells) -> bool:
        return cells.get("_tag") == "flydsl_fallback"  # for machines without FlyDSL

    def is_read(self, cells: Cells, column: str) -> bool:
        return column != "flat" or cells.get("run_1stage") != "0"  # aiter ships two-stage rows with fractions there

    def shape_as_read(self, shape: Shape, tree: AiterTree) -> Shape:
        assert isinstance(shape, MoeShape)
        return replace(shape, act_type="") if tree.capabilities.moe.ignores_activation else shape

    def named_cells(self, candidate: Candidate) -> dict[str, str]:
        values = candidate.values()
        cells = {column: str(values.get(column, 0)) for column in self.launch_columns}
        return {**cells, "kernelName1": str(candidate), "kernelName2": candidate.family}


MOE_TABLE = _MoeTable(
    MoeShape,
    stem="tuned_fmoe",
    variable="AITER_CONFIG_FMOE",
    loader=MOE_OP,
    columns=(
        *("gfx", "cu_num", *MoeShape.COLUMNS),
        *("block_m", "ksplit", "us1", "kernelName1", "err1", "us2", "kernelName2", "err2"),
        *("us", "run_1stage", "tflops", "bw", "_tag"),
    ),
    kernel_columns=("kernelName1", "kernelName2"),
    choice_columns=("block_m", "kernelName1", "kernelName2"),
    integer_columns=("block_m", "ksplit", "run_1stage", "xbf16", "flat", "nt"),
    launch_columns=("block_m", "ksplit"),
    text_columns=TYPES,
)
