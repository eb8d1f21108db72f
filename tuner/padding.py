"""Rounding of sizes, and what follows from aiter's rounding of a call's batch when it looks for a row."""

from bisect import bisect_left
from collections.abc import Iterable

from tuner.aiter.tree import AiterTree
from tuner.shape import Shape


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def served_extremes(row: Shape, tree: AiterTree | None = None) -> list[int]:
    """The smallest and largest other batch sizes that aiter can send to this row, and the one just below it.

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
    """The fewest padded rows that serve all these calls, each as close to its calls as that allows."""
    groups: dict[Shape, set[int]] = {}
    for call in calls:
        fine, widest = call.row_batches(tree)
        groups.setdefault(call.with_batch(widest), set()).add(fine)
    return [row.with_batch(*fine) if len(fine) == 1 else row for row, fine in groups.items()]
