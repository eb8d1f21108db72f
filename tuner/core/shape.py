"""What every operation's shapes have in common, and how aiter rounds a call's batch to find its row."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import ClassVar, NamedTuple

from typing_extensions import Self

from tuner.aiter.tree import AiterTree
from tuner.support.csv_files import Cells, whole_number

# Names the operation in our own files, where the other cells alone would stand for another.
OP_COLUMN = "tuner_op"


class Product(NamedTuple):
    """These are `groups` matrix products of [m, k] by [k, n]."""

    m: float
    n: int
    k: int
    groups: float = 1


@dataclass(frozen=True)
class Work:
    """Says what one call does, for the search's features, the costs and the roofline."""

    products: tuple[Product, ...]  # one for each stage
    flops: int
    weights: int  # elements, whether this call reads them or not
    activations: int  # elements, those between the stages too
    weight_bytes: float  # that this call reads
    activation_bytes: int  # of the input and the output
    launches: int = 1
    operand_bits: int = 4  # of the wider operand of its products, which decides the peak rate that applies


@dataclass(frozen=True)
class Shape(ABC):
    """This is the key of a row in an operation's table, without the device.

    A subclass is a frozen, ordered dataclass with a field for each of COLUMNS, in that order. The sizes come first, and
    the first of them is the batch. Every other field has its commonest value as the default.
    """

    OP: ClassVar[str]
    SIZES: ClassVar[tuple[str, ...]]
    COLUMNS: ClassVar[tuple[str, ...]]
    FORMAT_COLUMNS: ClassVar[tuple[str, ...]] = ()  # that hold the number format, where the table does not settle it
    IS_BARE: ClassVar[bool] = False  # whether these sizes mean this operation where nothing names one

    @classmethod
    def from_cells(cls, cells: Cells) -> Self:
        """Returns the shape of a row that has all of SIZES. Raises ValueError."""
        return cls(*(whole_number(cells, column) for column in cls.SIZES))

    @abstractmethod
    def work(self) -> Work: ...

    def lookup_order(self, tree: AiterTree | None = None) -> list[Self]:
        """Returns the keys that this aiter, or else a current one, tries for a call, first to last."""
        return [self]

    def row_batches(self, tree: AiterTree | None = None) -> tuple[int, int]:
        """Returns the batch of the closest row worth tuning for this call, and of the one that serves most
        other calls.
        """
        return self.batch, self.batch

    def buckets(self, tree: AiterTree | None = None) -> list[int]:
        """Returns all the batch sizes that aiter pads to, where they are few enough to list."""
        return []

    def unsupported(self) -> str | None:
        """Says why we do not tune shapes of this one's types. aiter still runs them."""
        return None

    def fault(self) -> str | None:
        """Says why we cannot tune this shape: its types, or its sizes."""
        return self.unsupported()

    def values(self) -> tuple[int | str, ...]:
        """Returns a value for each of COLUMNS."""
        return tuple(vars(self).values())[: len(self.COLUMNS)]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(vars(self).values())[: len(self.SIZES)]

    @property
    def batch(self) -> int:
        return self.sizes[0]

    def with_batch(self, batch: int) -> Self:
        _, *rest = vars(self).values()
        return type(self)(*(batch, *rest))

    def cells(self) -> dict[str, str]:
        """Returns its cells as aiter's table holds them."""
        return dict(zip(self.COLUMNS, map(str, self.values()), strict=True))

    def stored_cells(self) -> dict[str, str]:
        """Returns its cells as our own files hold them, beside the shapes of other operations."""
        return self.cells() if self.IS_BARE else {OP_COLUMN: self.OP, **self.cells()}

    def call_cells(self) -> dict[str, str]:
        """Returns what its call passes that no key holds, where that differs from a plain call.

        Shapes that differ only in this are equal, so a cache of anything that depends on the call needs it too.
        """
        return {}

    def with_call(self, cells: Cells) -> Self:
        """Returns the same key, with the call that these cells describe. Others are passed over. Raises ValueError."""
        return self

    def unusual_cells(self) -> dict[str, str]:
        """Returns the cells beyond the sizes that differ from their defaults."""
        described = list(zip(self.COLUMNS, self.values(), fields(self), strict=False))[len(self.SIZES) :]
        return {column: str(value) for column, value, field in described if value != field.default}

    def __str__(self) -> str:
        """Spells it as a user types it: 16x64x256, bf16:16x64x256, or bf16:16x64x256:bias=True."""
        return self._text(self.sizes)

    @property
    def layer(self) -> str:
        """Returns the printed form without the batch."""
        return self._text(self.sizes[1:])

    def _text(self, sizes: tuple[int, ...]) -> str:
        parts = ["x".join(map(str, sizes)), *(f"{column}={cell}" for column, cell in self.unusual_cells().items())]
        return ":".join(parts if self.IS_BARE else [self.OP, *parts])


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def served_extremes(row: Shape, tree: AiterTree | None = None) -> list[int]:
    """Returns the smallest and largest other batch sizes that aiter can send to this row, and the one just below it.

    Where a row serves every size from some point on, the largest is taken from below twice its own.
    """

    def served(batch: int) -> bool:
        return row in row.with_batch(batch).lookup_order(tree)

    reach = 16 * row.batch
    if served(reach):
        reach = 2 * row.batch
    smallest = 1 + bisect_left(range(1, row.batch), True, key=served)
    largest = row.batch + bisect_left(range(row.batch + 1, reach), True, key=lambda batch: not served(batch))
    return sorted({smallest, max(smallest, row.batch - 1), largest} - {row.batch})


def fewest_rows(calls: Iterable[Shape], tree: AiterTree | None = None) -> list[Shape]:
    """Returns the fewest padded rows that serve all these calls, each as close to its calls as that allows."""
    groups: dict[Shape, set[int]] = {}
    for call in calls:
        fine, widest = call.row_batches(tree)
        groups.setdefault(call.with_batch(widest), set()).add(fine)
    return [row.with_batch(*fine) if len(fine) == 1 else row for row, fine in groups.items()]
