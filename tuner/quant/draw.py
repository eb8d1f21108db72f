"""Seeded inputs.

Besides Gaussian data there is wide data, whose block scales span many powers of two. Activations and
weights are shifted in opposite directions there, so that every block still counts in the result.
"""

from dataclasses import dataclass
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tuner.quant import mxfp4

CHUNK = 2**25  # elements held as floats at once
_SPAN = 12
_NAN_SCALE = 255  # aiter leaves the padding of scales uninitialised, so kernels must survive the worst

_weights: WeakValueDictionary[object, Tensor] = WeakValueDictionary()


@dataclass(frozen=True)
class Draw:
    """One of the data sets that a shape is checked on."""

    seed: int
    wide: bool
    device: str

    def generator(self, stream: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed((self.seed * 64 + stream) % 2**63)

    def shifts(self, k: int) -> Tensor:
        """The power of two by which each block of a dimension `k` long is raised in the activations."""
        span = _SPAN * self.wide
        return torch.randint(-span, span + 1, (k // mxfp4.BLOCK,), generator=self.generator(0), device=self.device)

    def activations(self, rows: int, k: int) -> Tensor:
        generator = self.generator(1)
        x = torch.randn((rows, k // mxfp4.BLOCK, mxfp4.BLOCK), generator=generator, device=self.device)
        exponents = self.shifts(k) + self._jitter(x.shape[:2], generator)
        return (x * torch.exp2(exponents)[..., None]).flatten(1).bfloat16()

    def weights(
        self, stream: int, rows: int, k: int, std: float, row_shifts: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Shuffled values [rows, k/2] and scales. Shapes that differ only in batch size share them."""
        key = (self.seed, self.device, stream, rows, k, std)
        values, scales = _weights.get((*key, "values")), _weights.get((*key, "scales", self.wide))
        if values is None or scales is None:
            fresh, plain = self._gaussian_weights(stream, rows, k, std)
            shifted = plain - self.shifts(k).short() + self._jitter(plain.shape, self.generator(stream + 1))
            if row_shifts is not None:
                shifted += row_shifts.short()[:, None]
            scales = _weights[(*key, "scales", self.wide)] = mxfp4.shuffle_scales(shifted.byte(), _NAN_SCALE)
            values = _weights.setdefault((*key, "values"), fresh)
        return values, scales

    def _gaussian_weights(self, stream: int, rows: int, k: int, std: float) -> tuple[Tensor, Tensor]:
        generator = self.generator(stream)
        values = torch.empty((rows, k // 2), dtype=torch.uint8, device=self.device)
        scales = torch.empty((rows, k // mxfp4.BLOCK), dtype=torch.uint8, device=self.device)
        step = rows_per_chunk(k)
        for part, part_scales in zip(values.split(step), scales.split(step), strict=True):
            packed, part_scales[:] = mxfp4.quantise(
                std * torch.randn((len(part), k), generator=generator, device=self.device)
            )
            part[:] = mxfp4.shuffle_weights(packed)
        return values, scales

    def _jitter(self, size: torch.Size, generator: torch.Generator) -> Tensor:
        return torch.randint(
            -int(self.wide), int(self.wide) + 1, size, generator=generator, device=self.device, dtype=torch.int16
        )


def rows_per_chunk(k: int) -> int:
    return max(CHUNK // k // 16, 1) * 16
