"""The arithmetics in which a MoE kernel can be right.

One is the rule by which the input is quantised, the rule between the stages, and then FUSED or nothing. Sums in bf16,
as split-K and atomics make them, have no fixed order and so need no name: the limits allow for them.
"""

from itertools import product

from tuner.ops.family import Arithmetic
from tuner.ops.moe.shape import MoeShape

FUSED = "fused"  # the activation is quantised straight from float32, and never rounded to bf16
UNQUANTISED: tuple[Arithmetic, ...] = ((None, None),)


def has_fixed_scale(shape: MoeShape) -> bool:
    """Tells whether aiter has to be given the scale between the stages.

    It would take one for a whole tensor from the rows of other ranks' experts too, which nothing writes.
    """
    return shape.is_masked and shape.q_type == "QuantType.per_Tensor"


def two_stage(shape: MoeShape) -> tuple[Arithmetic, ...]:
    """Returns those with a quantiser before each stage.

    Which one runs depends on the release, the token count and the kernel.
    """
    fixed = [(rule, "fp8_cast") for rule in shape.format.rules] if has_fixed_scale(shape) else []
    return (*sorted(product(shape.format.rules, repeat=2), key=lambda rules: rules[0] != rules[1]), *fixed)


def fused(shape: MoeShape) -> tuple[Arithmetic, ...]:
    """Returns those with a first stage that quantises its own output.

    Swiglu saturates just below a tie, where that matters.
    """
    return tuple((*rules, FUSED) for rules in two_stage(shape))


def one_stage(shape: MoeShape) -> tuple[Arithmetic, ...]:
    """Returns those of a single kernel.

    It scales FP8 activations by tiles of its own, which is closest to not rounding them at all.
    """
    return (*fused(shape), *((rule, None, FUSED) for rule in shape.format.rules if rule and rule.startswith("fp8")))
