"""The least time that a shape can take, from the makers' published peaks."""

from typing import NamedTuple

from tuner.shapes import GemmShape, Shape

_BYTES_PER_WEIGHT = 17 / 32  # four bits, and a scale byte for every 32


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


def weight_bytes(shape: Shape, experts_read: float | None = None) -> float:
    """For a MoE, of the experts that get a token; by default as many as even routing reaches."""
    if isinstance(shape, GemmShape):
        return shape.weight_elements * _BYTES_PER_WEIGHT
    return shape.weight_elements / shape.expert * (experts_read or shape.active_experts) * _BYTES_PER_WEIGHT


def floor(shape: Shape, peaks: Peaks) -> Floor:
    activations = shape.activation_elements if isinstance(shape, GemmShape) else 2 * shape.token * shape.model_dim
    return Floor((weight_bytes(shape) + 2 * activations) / peaks.tb_per_s / 1e6, shape.flops / peaks.tflops / 1e6)
