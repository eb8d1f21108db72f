"""The least time that a shape can take, from the makers' published peaks.

They follow the architecture and the CU count, since a GPU's name can be "AMD Radeon Graphics", or empty. Where products
share both, the fastest stands for all, so that the floor stays a floor.
"""

from collections.abc import Mapping
from typing import NamedTuple

from tuner.core.shape import Shape


class Peaks(NamedTuple):
    tb_per_s: float
    tflops: Mapping[int, float]  # dense, by the bits of the operands


class _Chip(NamedTuple):
    cu_num: int
    peaks: Peaks


# Without FP4 units, kernels widen FP4 to bf16.
_CHIPS = {
    "gfx950": _Chip(256, Peaks(8.0, {4: 10066, 8: 5033, 16: 2517})),  # MI355X
    "gfx942": _Chip(304, Peaks(6.0, {4: 1307, 8: 2615, 16: 1307})),  # MI325X
    "sm90": _Chip(132, Peaks(4.8, {4: 989, 8: 1979, 16: 989})),  # H200
}
# Products whose memory is slower than their chip's best. A name can only lower the peak.
_SLOWER_MEMORY = {"MI300": 5.3, "MI308": 5.3, "H100 80GB HBM3": 3.35, "H100 PCIe": 2.0}


class Floor(NamedTuple):
    memory_us: float
    compute_us: float


def peaks_of(gfx: str, cu_num: int, name: str = "") -> Peaks | None:
    """Returns arithmetic scales with the CUs, as on an 80-CU gfx942 or a partition.

    The memory stays the whole device's.
    """
    if not (chip := _CHIPS.get(gfx)):
        return None
    tb_per_s = next((rate for product, rate in _SLOWER_MEMORY.items() if product in name), chip.peaks.tb_per_s)
    return Peaks(tb_per_s, {bits: rate * cu_num / chip.cu_num for bits, rate in chip.peaks.tflops.items()})


def floor(shape: Shape, peaks: Peaks) -> Floor:
    work = shape.work()
    moved = work.weight_bytes + work.activation_bytes
    return Floor(moved / peaks.tb_per_s / 1e6, work.flops / peaks.tflops[work.operand_bits] / 1e6)
