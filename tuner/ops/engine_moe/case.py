"""Seeded tensors for an engine's Triton MoE, with the reference in float32."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tuner.core.settings import Settings
from tuner.ops.case import Accuracy, Case, relative_error
from tuner.ops.engine_moe.shape import BF16, INT4, ExpertsShape, operands_of
from tuner.ops.family import Arithmetic
from tuner.ops.moe.case import further_routings, routing
from tuner.ops.moe.shape import MoeShape
from tuner.ops.operation import Operand
from tuner.ops.tensors import device_fp8
from tuner.quant.draw import CHUNK, Draw

# The reference does not round activations. Rounding them to FP8 twice moves the output by about 5%.
_MAX_REL_ERR = {False: 0.02, True: 0.07}
_TOKEN_SLACK = 2  # a single token may be so many times further off
_ACTIVATION_SCALES = {"a1_scale": 0.25, "a2_scale": 2.0}  # with which no activation is clipped
_FP8_STD = 32.0


class ExpertsCase(Case[Tensor]):
    def __init__(self, shape: ExpertsShape, draw: Draw, settings: Settings) -> None:
        self._shape, everyone = shape, shape.experts * shape.ep
        routed = draw, MoeShape(shape.tokens, shape.hidden, shape.intermediate, everyone, shape.top), settings
        weights, ids = routing(*routed)
        places = torch.arange(everyone, device=draw.device) - ids[0, 0] // shape.experts * shape.experts
        self._places = torch.where((places >= 0) & (places < shape.experts), places, -1).int()  # of a rank with work
        given = {
            "x": replace(draw, span=0).activations(shape.tokens, shape.hidden),
            "topk_weights": weights,
            "topk_ids": ids,
            "expert_map": self._places,
            **{name: torch.full((1,), scale, device=draw.device) for name, scale in _ACTIVATION_SCALES.items()},
        }
        operands = {
            operand.name: given[operand.name]
            if operand.name in given
            else draw.shared((shape.with_batch(0), operand), partial(_drawn, shape, operand, draw, 32 + stream))
            for stream, operand in enumerate(operands_of(shape))
        }
        super().__init__(operands, (shape.tokens, shape.hidden), reroute=partial(further_routings, *routed))

    def reference(self, arithmetic: Arithmetic) -> Tensor:
        x, shape = self.operands["x"].float(), self._shape
        places, routes = self._places[self.operands["topk_ids"].long()].flatten().sort()
        counts = torch.bincount(places + 1, minlength=shape.experts + 1).tolist()
        weights, out = self.operands["topk_weights"].flatten(), torch.zeros_like(x)
        for expert, own in enumerate(routes.split(counts)[1:]):
            if len(own):
                tokens = own // shape.top
                gate, up = (x[tokens] @ self._matrix(1, expert).T).chunk(2, 1)
                part = (torch.nn.functional.silu(gate) * up) @ self._matrix(2, expert).T
                out.index_add_(0, tokens, part * weights[own, None])
        return out

    def _matrix(self, stage: int, expert: int) -> Tensor:
        shape, stored = self._shape, self.operands[f"w{stage}"][expert]
        stored = stored[:, : stored.shape[1] - (shape.pad1, shape.pad2)[stage - 1]]
        if shape.quant == BF16:
            return stored.float()
        if shape.quant == INT4:
            values = torch.stack([stored & 15, stored >> 4], 2).flatten(1).float() - 8
        else:
            values = stored.view(device_fp8()).float() if shape.is_fp8 else stored.float() - 128 * bool(shape.group)
        scales = self.operands[f"w{stage}_scale"][expert].float()
        rows, columns = (*scales.shape, 1, 1)[:2]
        blocks = values.view(rows, len(values) // rows, columns, -1)
        return (blocks * scales.view(rows, 1, columns, 1)).view(values.shape)

    def compare(self, out: Tensor, reference: Tensor) -> Accuracy:
        error, limit = relative_error(out, reference), _MAX_REL_ERR[self._shape.is_fp8]
        if error > limit:
            return Accuracy(error, fault=f"relative error {error:.2g}")
        stray = int(((out - reference).norm(dim=1) > _TOKEN_SLACK * limit * reference.norm(dim=1)).sum())
        return Accuracy(error, fault=f"{stray} tokens are far off" if stray else "")


def _drawn(shape: ExpertsShape, operand: Operand, draw: Draw, stream: int) -> Tensor:
    """Returns weights or their scales, with which sums stay near 1. Scales differ, so that a wrong one shows."""
    generator = draw.generator(stream)
    dtype: torch.dtype = getattr(torch, operand.dtype)
    size = (shape.hidden if operand.name.startswith("w1") else shape.intermediate) ** -0.5
    if operand.name.endswith("scale"):
        spread = torch.rand(operand.size, generator=generator, device=draw.device) + 0.5
        return spread.mul(size / (_FP8_STD if shape.is_fp8 else 2**shape.bits / 12**0.5)).to(dtype)
    values = torch.empty(operand.size, dtype=dtype, device=draw.device)
    for part in values.view(-1).split(CHUNK):
        if shape.is_fp8:
            normal = torch.randn(part.shape, generator=generator, device=draw.device)
            part.copy_((normal * _FP8_STD).clamp(-240, 240).to(device_fp8()).view(dtype))
        elif shape.quant == BF16:
            part.normal_(std=size, generator=generator)
        else:
            part.view(torch.uint8).random_(generator=generator)
    return values
