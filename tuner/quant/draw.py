"""Seeded inputs.

Besides Gaussian data there is wide data, whose block scales span many powers of two. Activations and
weights are shifted in opposite directions there, so that every block still counts in the result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tuner.quant import mxfp4

CHUNK = 2**25  # elements held as floats at once
NAN_SCALE = 255  # aiter leaves the padding of scales uninitialised, so kernels must survive the worst

_weights: WeakValueDictionary[object, Tensor] = WeakValueDictionary()


@dataclass(frozen=True)
class Draw:
    """This is one of the data sets that a shape is checked on."""

    seed: int
    wide: bool
    device: str
    span: int = 12  # how far wide data shifts a block, either way
    variant: tuple[object, ...] = ()  # weights are shared only within one, so its user may change them in place

    def generator(self, stream: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed((self.seed * 64 + stream) % 2**63)

    def shifts(self, k: int) -> Tensor:
        """Returns the power of two by which each block of a dimension `k` long is raised in the activations."""
        span = self.span * self.wide
        return torch.randint(-span, span + 1, (k // mxfp4.BLOCK,), generator=self.generator(0), device=self.device)

    def activations(self, rows: int, k: int) -> Tensor:
        generator = self.generator(1)
        x = torch.randn((rows, k // mxfp4.BLOCK, mxfp4.BLOCK), generator=generator, device=self.device)
        exponents = self.shifts(k) + self.jitter(x.shape[:2], generator)
        return (x * torch.exp2(exponents)[..., None]).flatten(1).bfloat16()

    def weights(
        self, stream: int, rows: int, k: int, std: float, row_shifts: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns shuffled values [rows, k/2] and scales. Shapes that differ only in batch size share them."""
        key = (self.seed, self.device, self.variant, stream, rows, k, std)
        scales_key = (*key, "scales", self.wide, self.span, row_shifts is None)
        values, scales = _weights.get((*key, "values")), _weights.get(scales_key)
        if values is None or scales is None:
            fresh, plain = self._gaussian_weights(stream, rows, k, std)
            shifted = plain - self.shifts(k).short() + self.jitter(plain.shape, self.generator(stream + 1))
            if row_shifts is not None:
                shifted += row_shifts.short()[:, None]
            scales = _weights[scales_key] = mxfp4.shuffle_scales(shifted.byte(), NAN_SCALE)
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

    def shared(self, key: tuple[object, ...], make: Callable[[], Tensor]) -> Tensor:
        """Returns what `make` gives, made once for this seed and key while any case holds it."""
        key = (self.seed, self.device, self.variant, *key)
        if (tensor := _weights.get(key)) is None:
            tensor = _weights[key] = make()
        return tensor

    def jitter(self, size: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Exponents of -1, 0 or 1 for wide data, and else zeros."""
        return torch.randint(
            -int(self.wide), int(self.wide) + 1, size, generator=generator, device=self.device, dtype=torch.int16
        )


def rows_per_chunk(k: int) -> int:
    return max(CHUNK // k // 16, 1) * 16
