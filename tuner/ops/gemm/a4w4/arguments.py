"""The shape of a call to `tuner.runtime`, or a ValueError that says what does not fit."""

from torch import Tensor

from tuner.ops.arguments import require_activations, require_scales
from tuner.ops.gemm.a4w4.table import A4w4Shape


def gemm_shape(a: Tensor, b: Tensor, b_scale: Tensor) -> A4w4Shape:
    require_activations("a", a, b, b_scale)
    if b.dim() != 2 or 2 * b.shape[1] != a.shape[1]:
        raise ValueError(f"for a of {list(a.shape)}, b_shuffled must be [N, {a.shape[1] // 2}], not {list(b.shape)}")
    shape = A4w4Shape(len(a), len(b), a.shape[1])
    if fault := shape.fault():
        raise ValueError(fault)
    require_scales("b", b_scale, shape.n, shape.k)
    return shape
