"""The tensors of a MoE call, in aiter's layouts. This needs no torch."""

from typing import TYPE_CHECKING, NamedTuple

from tuner.ops.moe.shape import MoeShape
from tuner.ops.operation import Operand

if TYPE_CHECKING:
    from torch import Tensor


class MoeTensors(NamedTuple):
    """This is all that a call can have. A launcher gets those that are not None, in this order."""

    hidden: "Tensor"
    w1: "Tensor"
    w2: "Tensor"
    w1_scale: "Tensor | None"
    w2_scale: "Tensor | None"
    topk_weights: "Tensor"
    topk_ids: "Tensor"  # under a mask, among the global experts
    bias1: "Tensor | None"  # gate and then up, whatever the layout of w1
    bias2: "Tensor | None"
    expert_mask: "Tensor | None"  # 1 for each global expert that is here. They are in w1 and w2 in that order


def operands_of(shape: MoeShape) -> list[Operand]:
    experts, model_dim, inter_dim, storage = shape.expert, shape.model_dim, shape.inter_dim, shape.format.storage
    matrices = {"w1": (2 * inter_dim, model_dim), "w2": (model_dim, inter_dim)}
    dtype = "uint8" if storage.per_byte > 1 else shape.q_dtype_w.removeprefix("torch.")
    operands = [Operand("hidden", (shape.token, model_dim), "bfloat16")]
    for name, (rows, k) in matrices.items():
        operands.append(Operand(name, (experts, rows, k // storage.per_byte), dtype, is_weight=True))
    if storage.scale_size:
        for name, (rows, k) in matrices.items():
            size = storage.scale_size(experts, rows, k)
            operands.append(Operand(f"{name}_scale", size, storage.scale_dtype, is_weight=True))
    operands.append(Operand("topk_weights", (shape.token, shape.choices), "float32"))
    operands.append(Operand("topk_ids", (shape.token, shape.choices), "int32"))
    if shape.call.bias:
        operands.append(Operand("bias1", (experts, 2 * inter_dim), "float32", is_weight=True))
        operands.append(Operand("bias2", (experts, model_dim), "float32", is_weight=True))
    if shape.is_masked:
        length = shape.call.global_experts + int(shape.call.spare_slot)
        operands.append(Operand("expert_mask", (length,), "int32", is_weight=True))
    return operands


class ArgumentNamer:
    """Gives a launcher's arguments their names."""

    def __init__(self, shape: MoeShape) -> None:
        names = [operand.name for operand in operands_of(shape)]
        self._places = [names.index(name) if name in names else None for name in MoeTensors._fields]

    def __call__(self, *args: "Tensor") -> MoeTensors:
        return MoeTensors._make([None if place is None else args[place] for place in self._places])
