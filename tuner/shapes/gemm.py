from dataclasses import dataclass, replace
from typing import ClassVar

from tuner.csv_files import Cells, whole_number


@dataclass(frozen=True, order=True)
class GemmShape:
    """bf16 [m, k], quantised to MXFP4, times MXFP4 [n, k], to bf16 [m, n]."""

    OP: ClassVar[str] = "gemm"
    SIZES: ClassVar[tuple[str, ...]] = ("M", "N", "K")
    COLUMNS: ClassVar[tuple[str, ...]] = SIZES

    m: int
    n: int
    k: int

    @classmethod
    def from_cells(cls, cells: Cells) -> "GemmShape":
        return cls(*(whole_number(cells, column) for column in cls.COLUMNS))

    def cells(self) -> dict[str, str]:
        return {"M": str(self.m), "N": str(self.n), "K": str(self.k)}

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def batch(self) -> int:
        return self.m

    def with_batch(self, batch: int) -> "GemmShape":
        return replace(self, m=batch)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def weight_elements(self) -> int:
        return self.n * self.k

    @property
    def activation_elements(self) -> int:
        return self.m * (self.n + self.k)

    def fault(self) -> str | None:
        """Why no MXFP4 kernel can run this shape."""
        if self.k % 64:
            return f"K = {self.k} is not a multiple of 64, which shuffled MXFP4 weights need"
        if self.n % 16:
            return f"N = {self.n} is not a multiple of 16, which shuffled MXFP4 weights need"
        return None
