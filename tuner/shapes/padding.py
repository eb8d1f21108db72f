"""How aiter rounds a call's batch size when it looks for a row."""

from bisect import bisect_left
from collections.abc import Callable, Iterable

from tuner.shapes import GemmShape, Shape

PadTokens = Callable[[int], int]
_TOKEN_TIERS = (32768, 131072)


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def pad_tokens(tokens: int) -> int:
    """The rule of current aiter releases, for use where no aiter is at hand."""
    low, high = _TOKEN_TIERS
    return high if tokens >= high else min(next_power_of_two(tokens), low)


def _padded_batches(shape: Shape, pad: PadTokens) -> tuple[int, int]:
    """The fine rounding and the coarse one."""
    if isinstance(shape, GemmShape):
        m = shape.m
        step = 16 if m <= 256 else 32 if m <= 1024 else 64 if m <= 4096 else 128
        return round_up(m, step), 8192 if m > 8192 and shape.n > 4096 else next_power_of_two(m)
    return pad(shape.token), min(pad(shape.token), _TOKEN_TIERS[0])


def lookup_order(shape: Shape, pad: PadTokens = pad_tokens) -> list[Shape]:
    """The keys that aiter tries for a call, first to last."""
    exact = [shape.m] if isinstance(shape, GemmShape) else []
    return [shape.with_batch(batch) for batch in dict.fromkeys([*exact, *_padded_batches(shape, pad)])]


def served_extremes(row: Shape, pad: PadTokens = pad_tokens) -> list[int]:
    """The smallest and largest other batch sizes that aiter can send to this row, and the one just below it.

    Where a row serves every size from some point on, the largest is taken from below twice its own.
    """

    def served(batch: int) -> bool:
        return row in lookup_order(row.with_batch(batch), pad)

    reach = 16 * row.batch
    if served(reach):
        reach = 2 * row.batch
    smallest = next(filter(served, range(1, row.batch)), row.batch)
    largest = row.batch + bisect_left(range(row.batch + 1, reach), True, key=lambda batch: not served(batch))
    return sorted({smallest, max(smallest, row.batch - 1), largest} - {row.batch})


def fewest_rows(calls: Iterable[Shape], pad: PadTokens = pad_tokens) -> list[Shape]:
    """The fewest padded rows that serve all these calls, each as close to its calls as that allows."""
    groups: dict[Shape, set[int]] = {}
    for call in calls:
        fine, coarse = _padded_batches(call, pad)
        widest = fine if isinstance(call, GemmShape) and call.m <= 16 else coarse
        groups.setdefault(call.with_batch(widest), set()).add(fine)
    return [row.with_batch(*fine) if len(fine) == 1 else row for row, fine in groups.items()]
