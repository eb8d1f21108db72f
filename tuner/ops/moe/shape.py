"""The key of aiter's MoE table, and how aiter pads its token count."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from typing_extensions import Self

from tuner.aiter.definitions import load_definitions
from tuner.aiter.tree import AiterTree
from tuner.csv_files import Cells, whole_number
from tuner.padding import next_power_of_two
from tuner.quant.sizes import MXFP4_BYTES
from tuner.shape import Product, Shape, Work

MOE_OP = "aiter/fused_moe.py"
FP4 = "torch.float4_e2m1fn_x2"
_SIZES = ("token", "model_dim", "inter_dim", "expert", "topk")
TYPES = ("act_type", "dtype", "q_dtype_a", "q_dtype_w", "q_type")
_FLAGS = ("use_g1u1", "doweight_stage1")
_PREFIXES = dict(zip(TYPES, ("ActivationType.", "torch.", "torch.", "torch.", "QuantType."), strict=True))
_TOKEN_TIERS = (32768, 131072)
_SPELLING = {name.lower(): name for name in ("ActivationType.Silu", "torch.bfloat16", FP4, "QuantType.per_1x32")}


@dataclass(frozen=True, order=True)
class MoeShape(Shape):
    """The key of aiter's MoE table. The defaults are the one kind that we tune."""

    OP: ClassVar[str] = "fmoe"
    IS_BARE: ClassVar[bool] = True
    SIZES: ClassVar[tuple[str, ...]] = _SIZES
    COLUMNS: ClassVar[tuple[str, ...]] = _SIZES + TYPES + _FLAGS

    token: int
    model_dim: int
    inter_dim: int
    expert: int
    topk: int
    act_type: str = "ActivationType.Silu"
    dtype: str = "torch.bfloat16"
    q_dtype_a: str = FP4
    q_dtype_w: str = FP4
    q_type: str = "QuantType.per_1x32"
    use_g1u1: int = 1
    doweight_stage1: int = 0

    @classmethod
    def from_cells(cls, cells: Cells) -> Self:
        """The shape of a row, or ValueError. A column that is absent after `topk` takes its default."""
        values: dict[str, int | str] = {column: whole_number(cells, column) for column in _SIZES}
        for column in cells.keys() & TYPES:
            if not cells[column]:
                raise ValueError(f"{column} is blank")
            name = cells[column] if "." in cells[column] else _PREFIXES[column] + cells[column]
            values[column] = _SPELLING.get(name.lower(), name)
        for column in cells.keys() & _FLAGS:
            word = cells[column].lower()
            values[column] = int(word == "true") if word in ("true", "false") else whole_number(cells, column, 0)
        return cls(**values)  # type: ignore[arg-type]

    def unusual_cells(self) -> dict[str, str]:
        return {
            column: cell.removeprefix(_PREFIXES.get(column, "")) for column, cell in super().unusual_cells().items()
        }

    def work(self) -> Work:
        token, model_dim, inter_dim, active = self.token, self.model_dim, self.inter_dim, self.active_experts
        rows, each = token * self.topk / active, 3 * model_dim * inter_dim
        return Work(
            products=(Product(rows, 2 * inter_dim, model_dim, active), Product(rows, model_dim, inter_dim, active)),
            flops=2 * token * self.topk * each,
            weights=self.expert * each,
            activations=token * (model_dim + self.topk * (2 * inter_dim + model_dim) // 4),
            weight_bytes=active * each * MXFP4_BYTES,
            activation_bytes=4 * token * model_dim,
            launches=5,
        )

    def lookup_order(self, tree: AiterTree | None = None) -> list[Self]:
        return [self.with_batch(token) for token in dict.fromkeys(self.row_batches(tree))]

    def row_batches(self, tree: AiterTree | None = None) -> tuple[int, int]:
        padded = pad_tokens(self.token, tree)
        return padded, min(padded, _TOKEN_TIERS[0])

    def buckets(self, tree: AiterTree | None = None) -> list[int]:
        return sorted({pad_tokens(2**power, tree) for power in range(16)})

    @property
    def active_experts(self) -> float:
        """How many get a token when routing is even."""
        return self.expert * (1 - max(1 - self.topk / self.expert, 0) ** self.token)

    def unsupported(self) -> str | None:
        if not (unusual := self.unusual_cells()):
            return None
        cells = ", ".join(f"{column} = {self.cells()[column]}" for column in unusual)
        return f"unsupported: only SiLU, FP4 x FP4, per_1x32 is tuned, and this has {cells}"

    def fault(self) -> str | None:
        if cause := self.unsupported():
            return cause
        for name, size in (("model_dim", self.model_dim), ("inter_dim", self.inter_dim)):
            if size % 64:
                return f"{name} = {size} is not a multiple of 64, which shuffled MXFP4 weights need"
        if self.topk > self.expert:
            return f"topk = {self.topk} exceeds expert = {self.expert}"
        return None


def pad_tokens(tokens: int, tree: AiterTree | None) -> int:
    """The token count that this aiter looks up, or where none is at hand, a current release."""
    if tree:
        return _rule_of(tree)(tokens)
    low, high = _TOKEN_TIERS
    return high if tokens >= high else min(next_power_of_two(tokens), low)


@cache
def _rule_of(tree: AiterTree) -> Callable[[int], int]:
    rule: Callable[[int], int] = load_definitions(tree.path(MOE_OP), ["get_padded_M"])["get_padded_M"]
    return rule
