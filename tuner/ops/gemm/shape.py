"""What the shapes of every GEMM table share."""

from dataclasses import dataclass
from typing import ClassVar

from typing_extensions import Self

from tuner.aiter.tree import AiterTree
from tuner.padding import next_power_of_two, round_up
from tuner.shape import Product, Shape, Work


@dataclass(frozen=True, order=True)
class GemmShape(Shape):
    """Activations [m, k] times weights [n, k], to [m, n]."""

    SIZES: ClassVar[tuple[str, ...]] = ("M", "N", "K")
    COLUMNS: ClassVar[tuple[str, ...]] = SIZES
    WEIGHT_BYTES: ClassVar[float]  # for each element, scales included

    m: int
    n: int
    k: int

    def work(self) -> Work:
        m, n, k = self.m, self.n, self.k
        return Work(
            products=(Product(m, n, k),),
            flops=2 * m * n * k,
            weights=n * k,
            activations=m * (n + k),
            weight_bytes=n * k * self.WEIGHT_BYTES,
            activation_bytes=2 * m * (n + k),
        )

    def lookup_order(self, tree: AiterTree | None = None) -> list[Self]:
        return [self.with_batch(m) for m in dict.fromkeys([self.m, *self._padded()])]

    def row_batches(self, tree: AiterTree | None = None) -> tuple[int, int]:
        fine, coarse = self._padded()
        return fine, fine if self.m <= 16 else coarse

    def _padded(self) -> tuple[int, int]:
        """aiter's fine rounding of M, and its coarse one."""
        m = self.m
        step = next((step for most, step in ((256, 16), (1024, 32), (4096, 64)) if m <= most), 128)
        return round_up(m, step), 8192 if m > 8192 and self.n > 4096 else next_power_of_two(m)
