import torch
from torch import Tensor

from tuner.ops.case import Accuracy, Case, relative_error
from tuner.ops.family import Arithmetic
from tuner.ops.moe.reference import Mixture, moe_reference
from tuner.ops.moe.shape import MoeShape
from tuner.quant.draw import Draw
from tuner.settings import Routing, Settings

# Requantising turns rounding differences in stage 1 into whole FP4 steps. That noise is several percent
# for right kernels, but it has no direction: the checks on gain and on each expert's part look past it.
_MAX_REL_ERR = 0.08
_MAX_TOKEN_ERR = 0.3
_MAX_GAIN_ERR = 0.03


class MoeCase(Case[Mixture]):
    def __init__(self, shape: MoeShape, draw: Draw, settings: Settings) -> None:
        experts, model_dim, inter_dim = shape.expert, shape.model_dim, shape.inter_dim
        # The up rows carry the shifts that the second stage's activations should have.
        up = draw.shifts(inter_dim).repeat_interleave(32)
        row_shifts = torch.cat([torch.zeros_like(up), up]).repeat(experts)
        w1, w1_scale = draw.weights(16, experts * 2 * inter_dim, model_dim, model_dim**-0.5, row_shifts)
        w2, w2_scale = draw.weights(24, experts * model_dim, inter_dim, inter_dim**-0.5)
        topk_weights, topk_ids = routing(draw, shape, settings)
        operands = {
            "hidden": draw.activations(shape.token, model_dim),
            "w1": w1.unflatten(0, (experts, -1)),
            "w2": w2.unflatten(0, (experts, -1)),
            "w1_scale": w1_scale,
            "w2_scale": w2_scale,
            "topk_weights": topk_weights,
            "topk_ids": topk_ids,
        }
        super().__init__(operands, (shape.token, model_dim))

    def reference(self, arithmetic: Arithmetic) -> Mixture:
        hidden, w1, w2, w1_scale, w2_scale, weights, ids = self.args
        return moe_reference(hidden, w1, w2, w1_scale, w2_scale, weights, ids, arithmetic)

    def compare(self, out: Tensor, reference: Mixture) -> Accuracy:
        value, error = reference.value, out - reference.value
        rel_err = relative_error(out, value)
        gain = float((out * value).sum() / value.square().sum())
        fault = ""
        if rel_err > _MAX_REL_ERR:
            fault = f"relative error {rel_err:.2g}"
        elif abs(gain - 1) > _MAX_GAIN_ERR:
            fault = f"the output is scaled by {gain:.3f}"
        elif stray := int((error.norm(dim=1) > _MAX_TOKEN_ERR * value.norm(dim=1)).sum()):
            fault = f"{stray} tokens are far off"
        elif lost := _misweighted_parts(error, reference.parts):
            fault = f"{lost} expert outputs are missing or wrongly weighted"
        # The measure of aiter's MoE tuner.
        return Accuracy(rel_err, float(error.square().sum() / (out.square() + value.square()).sum()), fault)


def routing(draw: Draw, shape: MoeShape, settings: Settings) -> tuple[Tensor, Tensor]:
    """Softmax top-k weights and ids, then the shared experts, which come last and have weight 1."""
    shared = shape.expert % 2 if settings.shared_experts is None else settings.shared_experts
    shared = min(shared, shape.topk - 1)
    routed, generator = shape.expert - shared, draw.generator(2)
    logits = torch.randn((shape.token, routed), generator=generator, device=draw.device)
    if settings.routing is Routing.SKEWED:  # popularity follows Zipf's law
        logits -= (1 + torch.randperm(routed, generator=generator, device=draw.device)).log()
    top, ids = logits.topk(shape.topk - shared)
    always = torch.arange(routed, shape.expert, device=draw.device).expand(shape.token, shared)
    return torch.cat([top.softmax(1), torch.ones_like(always)], 1), torch.cat([ids, always], 1).int()


def _misweighted_parts(error: Tensor, parts: Tensor) -> int:
    """Counts the parts that the error points along, far beyond chance, by half their length or more."""
    columns = parts.shape[2]
    error = error[:, None, :columns]
    along = (error * parts).sum(2).abs()
    aligned = along > 6 / columns**0.5 * error.norm(dim=2) * parts.norm(dim=2)
    return int((aligned & (along > parts.square().sum(2) / 2)).sum())
