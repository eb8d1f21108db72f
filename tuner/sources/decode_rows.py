"""The decode sizes that a padded row of ours would never serve."""

from collections.abc import Collection, Iterable

from tuner.aiter.tree import AiterTree
from tuner.machine import Device
from tuner.ops.registry import op_of
from tuner.shape import Shape
from tuner.tables.shipped import shipped_table
from tuner.tables.table import Key

_USUAL = (1, 2, 4, 8)  # nearly every layer that aiter has tuned has rows for these
TRITON_RANGES = (1, 4, 8)  # where the ranges of M in a Triton GEMM's JSON file end, below our smallest padded row


def closer_rows(calls: Iterable[Shape], ours: Collection[Shape], device: Device, tree: AiterTree | None) -> list[Shape]:
    """The rows that aiter ships and finds before ours for these calls. Without an aiter to look at, the usual ones."""
    closer: dict[Shape, None] = {}
    shipped: dict[str, Collection[Key]] = {}
    for call in calls:
        if tree and call.OP not in shipped:
            shipped[call.OP] = shipped_table(op_of(call).table, tree).by_key
        for key in call.lookup_order(tree):
            if key in ours:
                break
            if Key(device.gfx, device.cu_num, key) in shipped[call.OP] if tree else key.batch in _USUAL:
                closer[key] = None
                break
    return list(closer)
