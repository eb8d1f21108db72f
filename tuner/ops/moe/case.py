"""The judgement of a MoE kernel's output."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tuner.ops.case import Accuracy, Case, relative_error
from tuner.ops.family import Arithmetic
from tuner.ops.moe.inputs import draw_tensors
from tuner.ops.moe.reference import Mixture, mixture
from tuner.ops.moe.shape import MoeShape
from tuner.ops.moe.steps import without_padding
from tuner.quant.draw import Draw
from tuner.settings import Settings

# Right kernels that requantise are several percent off, but in no direction: the checks on gain and on each
# expert's part look past that noise.
_MAX_TOKEN_ERR = 0.3
_MAX_GAIN_ERR = 0.03


class MoeCase(Case[Mixture]):
    def __init__(self, shape: MoeShape, draw: Draw, settings: Settings) -> None:
        self.shape, self.tensors = shape, draw_tensors(shape, draw, settings)
        operands = {name: tensor for name, tensor in self.tensors._asdict().items() if tensor is not None}
        super().__init__(operands, (shape.token, shape.model_dim))

    def reference(self, arithmetic: Arithmetic) -> Mixture:
        return mixture(self.shape, self.tensors, arithmetic)

    def judge(self, out: object, arithmetics: Sequence[Arithmetic]) -> Accuracy:
        if isinstance(out, Tensor):  # servers cut the padding off, so kernels need not write it
            out = without_padding(out, self.shape.call.hidden_pad)
        return super().judge(out, arithmetics)

    def compare(self, out: Tensor, reference: Mixture) -> Accuracy:
        accuracy = self._compare(out, reference.value, reference.parts)
        if accuracy.fault and reference.ties.numel():
            return self._compare(out, _with_ties_as_in(out, reference), reference.parts)
        return accuracy

    def _compare(self, out: Tensor, value: Tensor, parts: Tensor) -> Accuracy:
        error = out - value
        rel_err = relative_error(out, value)
        gain = float((out * value).sum() / value.square().sum())
        fault = ""
        if rel_err > self.shape.format.max_rel_err:
            fault = f"relative error {rel_err:.2g}"
        elif abs(gain - 1) > _MAX_GAIN_ERR:
            fault = f"the output is scaled by {gain:.3f}"
        elif stray := int((error.norm(dim=1) > _MAX_TOKEN_ERR * value.norm(dim=1)).sum()):
            fault = f"{stray} tokens are far off"
        elif lost := _misweighted_parts(error, parts):
            fault = f"{lost} expert outputs are missing or wrongly weighted"
        # The measure of aiter's MoE tuner.
        return Accuracy(rel_err, float(error.square().sum() / (out.square() + value.square()).sum()), fault)


def _with_ties_as_in(out: Tensor, reference: Mixture) -> Tensor:
    """The reference, with each tie rounded the other way where that is closer to `out`.

    Among few tokens, one large activation that rounds the other way can outweigh all the other noise.
    """
    value = reference.value
    for change in reference.ties.unbind(1):
        is_closer = ((out - value) * change).sum(1) > change.square().sum(1) / 2
        value = torch.where(is_closer[:, None], value + change, value)
    return value


def _misweighted_parts(error: Tensor, parts: Tensor) -> int:
    """Counts the parts that the error points along, far beyond chance, by half their length or more."""
    columns = parts.shape[2]
    error = error[:, None, :columns]
    along = (error * parts).sum(2).abs()
    aligned = along > 6 / columns**0.5 * error.norm(dim=2) * parts.norm(dim=2)
    return int((aligned & (along > parts.square().sum(2) / 2)).sum())
