"""A call of an engine's Triton MoE, and the tensors that it takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from typing_extensions import Self

from tuner.core.shape import Product, Shape, Work
from tuner.ops.operation import Operand
from tuner.support.csv_files import Cells, whole_number

BF16, FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK = "bf16", "fp8_tensor", "fp8_channel", "fp8_block"
INT8, INT4 = "int8_weights", "int4_weights"
PLAIN_DTYPES = {BF16: None, INT8: "int8_w8a16", INT4: "int4_w4a16"}  # as the engines call them; the others are FP8
_GROUPS = (32, 64, 128)
_GROUPS_OF = {BF16: (0,), FP8_TENSOR: (0,), FP8_CHANNEL: (0,), FP8_BLOCK: _GROUPS, INT8: (*_GROUPS, 0), INT4: _GROUPS}
# The arguments with which a launch of the kernel is not the plain one that we time.
_EXTRAS = {
    "a bias": ("b_bias_ptr", "bias_ptr"),
    "zero points": ("b_zp_ptr",),
    "a fused activation or sum": ("FUSE_SWIGLU", "FUSE_SUM_ALL_REDUCE", "FUSE_ADD_TO_OUTPUT"),
}


@dataclass(frozen=True, order=True)
class ExpertsShape(Shape):
    """These are one rank's gated experts, at exactly one batch size."""

    SIZES = ("tokens", "hidden", "intermediate", "experts", "top")
    COLUMNS = (*SIZES, "quant", "group", "ep", "pad1", "pad2")
    FORMAT_COLUMNS = ("quant",)

    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top: int  # experts that each token chooses
    quant: str = BF16
    group: int = 0  # values of a row of weights that share a scale; 0 for all
    ep: int = 1  # ranks, each with so many experts
    pad1: int = 0  # unused elements after each row of the gate and up weights
    pad2: int = 0  # and of the down weights

    @classmethod
    def from_cells(cls, cells: Cells) -> Self:
        quant = cells.get("quant", "").lower().replace("-", "_") or BF16
        if quant not in _GROUPS_OF:
            raise ValueError(f"quant is {quant[:40]!r}, and has to be one of {', '.join(_GROUPS_OF)}")

        def optional(column: str, default: int, minimum: int = 0) -> int:
            return whole_number(cells, column, minimum=minimum) if cells.get(column) else default

        tokens, hidden, intermediate, experts, top = (whole_number(cells, column) for column in cls.SIZES)
        others = optional("group", _GROUPS_OF[quant][-1]), optional("ep", 1, 1), optional("pad1", 0)
        return cls(tokens, hidden, intermediate, experts, top, quant, *others, optional("pad2", 0))

    @classmethod
    def from_launches(cls, call: Mapping[str, Any]) -> Self:
        """Returns the shape of what `workload/probe/experts.py` saw. Raises ValueError if we cannot time it."""
        launches = call["launches"]
        if len(launches) != 2:
            raise ValueError("it does not launch the kernel once for each projection")
        up, down = launches
        for extra, names in _EXTRAS.items():
            if any(launch.get(name) for launch in launches for name in names):
                raise ValueError(f"it has {extra}")
        if (up["N"], up["K"]) != (2 * down["K"], down["N"]):
            raise ValueError("its activation is not gated")
        quant, group = _quant_of(up)
        if _quant_of(down) != (quant, group):
            raise ValueError("its projections are quantised differently")
        pads = (launch["stride_bn"] - launch["b_ptr"]["size"][2] for launch in launches)
        sizes = call["tokens"], up["K"], down["K"], up["b_ptr"]["size"][0], up["top_k"]
        return cls(*sizes, quant, group, call["ep"], *pads)

    @property
    def is_fp8(self) -> bool:
        return self.quant.startswith("fp8")

    @property
    def dtype(self) -> str | None:
        return PLAIN_DTYPES.get(self.quant, "fp8_w8a8")

    @property
    def bits(self) -> int:
        return {BF16: 16, INT4: 4}.get(self.quant, 8)

    @property
    def block_shape(self) -> list[int] | None:
        """Returns the group as the engines spell it."""
        return [self.group * self.is_fp8, self.group] if self.group else None

    def loader_arguments(self) -> tuple[Any, ...]:
        """Returns the arguments with which both engines' loaders begin."""
        packed = 2 if self.quant == INT4 else 1
        w1 = self.experts, 2 * self.intermediate, self.hidden // packed
        return w1, (self.experts, self.hidden, self.intermediate // packed), self.top, self.dtype, self.tokens

    def fault(self) -> str | None:
        if self.group not in _GROUPS_OF[self.quant]:
            return f"with {self.quant}, group has to be {' or '.join(map(str, _GROUPS_OF[self.quant]))}"
        if self.top > self.experts * self.ep:
            return "a token cannot choose more experts than there are"
        if self.hidden % max(self.group, 32) or self.intermediate % max(self.group, 2):
            return "its sizes do not divide into its groups, or the hidden size into 32s"
        return None

    def work(self) -> Work:
        routes, each = self.tokens * self.top / self.ep, 3 * self.hidden * self.intermediate
        used = self.experts * (1 - (1 - min(self.top / (self.experts * self.ep), 1)) ** self.tokens)
        stages = (2 * self.intermediate, self.hidden), (self.hidden, self.intermediate)
        return Work(
            tuple(Product(routes / used, n, k, used) for n, k in stages),
            flops=round(2 * routes * each),
            weights=self.experts * each,
            activations=self.tokens * (self.hidden + self.top * (self.hidden + 3 * self.intermediate)),
            weight_bytes=used * each * self.bits / 8,
            activation_bytes=4 * self.tokens * self.hidden,
            launches=5,
            operand_bits=8 if self.is_fp8 else 16,
        )


class VllmShape(ExpertsShape):
    OP = "vllm_moe"


class SglangShape(ExpertsShape):
    OP = "sglang_moe"


def _quant_of(launch: Mapping[str, Any]) -> tuple[str, int]:
    if launch["c_ptr"]["dtype"] != "torch.bfloat16":
        raise ValueError("its output is not bf16")
    if launch.get("use_fp8_w8a8"):
        by_token = bool(launch["per_channel_quant"])
        if launch["group_k"] and launch["group_k"] == launch["group_n"]:
            return FP8_BLOCK, launch["group_k"]
        if not launch["group_k"] and by_token == launch.get("per_out_ch_quant", by_token):
            return FP8_CHANNEL if by_token else FP8_TENSOR, 0
    elif launch.get("use_int4_w4a16") or launch.get("use_int8_w8a16"):
        if launch["b_ptr"]["dtype"] in ("torch.uint8", "torch.int8"):
            return INT4 if launch.get("use_int4_w4a16") else INT8, launch.get("group_size", 0)
    elif launch["a_ptr"]["dtype"] == launch["b_ptr"]["dtype"] == "torch.bfloat16":
        return BF16, 0
    raise ValueError("we have no reference for its number format")


def operands_of(shape: ExpertsShape) -> list[Operand]:
    """FP8 weights are given as bytes, since their type depends on the device."""
    experts, group, routes = shape.experts, shape.group, (shape.tokens, shape.top)
    dtype = "bfloat16" if shape.quant == BF16 else "int8" if (shape.quant, group) == (INT8, 0) else "uint8"
    operands = [
        Operand("x", (shape.tokens, shape.hidden), "bfloat16"),
        Operand("topk_weights", routes, "float32"),
        Operand("topk_ids", routes, "int32"),
    ]
    stages = (1, 2 * shape.intermediate, shape.hidden, shape.pad1), (2, shape.hidden, shape.intermediate, shape.pad2)
    for stage, n, k, pad in stages:
        operands.append(Operand(f"w{stage}", (experts, n, (k // 2 if shape.quant == INT4 else k) + pad), dtype, True))
        if shape.quant == FP8_TENSOR:
            operands.append(Operand(f"w{stage}_scale", (experts,), "float32", True))
            operands.append(Operand(f"a{stage}_scale", (1,), "float32", True))
        elif shape.quant == FP8_BLOCK:
            operands.append(Operand(f"w{stage}_scale", (experts, n // group, k // group), "float32", True))
        elif group:
            operands.append(Operand(f"w{stage}_scale", (experts, n, k // group), "bfloat16", True))
        elif shape.quant != BF16:
            operands.append(Operand(f"w{stage}_scale", (experts, n, 1)[: 2 + shape.is_fp8], "float32", True))
    return [*operands, Operand("expert_map", (experts * shape.ep,), "int32", True)] if shape.ep > 1 else operands
