"""The least time that a shape can take, from the makers' published peaks."""

from typing import NamedTuple

from tuner.shape import Shape


class Peaks(NamedTuple):
    tb_per_s: float
    tflops: float  # dense; FP4 where the GPU has such units, else bf16


_PEAKS = {
    "MI355X": Peaks(8.0, 10066),
    "MI350X": Peaks(8.0, 9227),
    "H200 NVL": Peaks(4.8, 835),
    "H200": Peaks(4.8, 989),
    "H100 80GB HBM3": Peaks(3.35, 989),
    "H100 PCIe": Peaks(2.0, 756),
}


class Floor(NamedTuple):
    memory_us: float
    compute_us: float


def peaks_of(device_name: str) -> Peaks | None:
    return next((peaks for name, peaks in _PEAKS.items() if name in device_name), None)


def floor(shape: Shape, peaks: Peaks) -> Floor:
    work = shape.work()
    return Floor((work.weight_bytes + work.activation_bytes) / peaks.tb_per_s / 1e6, work.flops / peaks.tflops / 1e6)
