"""What the operations of every GEMM table share."""

from collections.abc import Collection, Iterator, Mapping
from typing import TypeVar, cast

from tuner.models.layers import Layer, Linear
from tuner.ops.finding import MERGE, Finding
from tuner.ops.gemm import logs
from tuner.ops.gemm.shape import GemmShape
from tuner.ops.operation import Lookup, Operation, rate_cells

Gemm = TypeVar("Gemm", bound=GemmShape)


class GemmOperation(Operation[Gemm]):
    """A table whose key begins with M, N and K."""

    log_mark = logs.MARK
    other_log_marks = logs.OTHER_MARKS

    def check_columns(self, columns: Collection[str], origin: str) -> Iterator[Finding]:
        if absent := [column for column in ("gfx", "us") if column not in columns]:
            cause = f"without {' and '.join(absent)} the table works alone, but not in a list with aiter's own"
            yield Finding(origin, cause, MERGE, is_error=False)

    def from_log(self, text: str) -> Lookup | None:
        if not (line := logs.read_line(text)):
            return None
        if line.tables == (self.name,):
            return Lookup(self._shape(line.cells), line.is_hit)
        if self.name in line.tables:
            other = "GEMM whose table's name does not tell its kind, for which give --op"
            return Lookup(self._shape(line.cells), line.is_hit, other, may_be_ours=True)
        if self.table.shape_type.IS_BARE and line.tables[0] not in logs.HANDLED:  # one speaks for all
            return Lookup(self._shape(line.cells), line.is_hit, f"{line.tables[0]} GEMM")
        return None

    def miss_line(self, shape: Gemm) -> str:
        sizes = f"shape is M:{shape.m}, N:{shape.n}, K:{shape.k}"
        return f"{sizes}{self.logged_types(shape)}, not found tuned config in {self.table.file_name},"

    def logged_types(self, shape: Gemm) -> str:
        """The rest of the key, as aiter logs it after the sizes."""
        return ""

    def from_layer(self, layer: Layer) -> Gemm | None:
        if not isinstance(layer, Linear) or layer.op != self.name:
            return None
        types = {"bias": str(layer.bias), "dtype": layer.dtype, "q_dtype_w": layer.dtype}  # each table takes its own
        return self._shape({"M": "1", "N": str(layer.n), "K": str(layer.k), **types})

    def from_task(self, sizes: Mapping[str, int]) -> Gemm | None:
        if not sizes.keys() >= {"m", "n", "k"}:
            return None
        return self._shape({column: str(sizes[column.lower()]) for column in GemmShape.SIZES})

    def measured_cells(self, shape: Gemm, us: float, err_ratio: float) -> dict[str, str]:
        work = shape.work()
        column = "errRatio" if "errRatio" in self.table.columns else "err_ratio"
        rates = rate_cells(us, work.flops, work.weight_bytes + work.activation_bytes)
        return {**rates, column: str(round(err_ratio, 4))}

    def _shape(self, cells: Mapping[str, str]) -> Gemm:
        return cast(Gemm, self.table.shape_type.from_cells(cells))
