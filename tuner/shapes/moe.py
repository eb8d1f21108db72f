from dataclasses import dataclass, replace
from typing import ClassVar

from tuner.csv_files import Cells, whole_number

FP4 = "torch.float4_e2m1fn_x2"
_SIZES = ("token", "model_dim", "inter_dim", "expert", "topk")
_TYPES = ("act_type", "dtype", "q_dtype_a", "q_dtype_w", "q_type")
_FLAGS = ("use_g1u1", "doweight_stage1")
_SPELLING = {name.lower(): name for name in ("ActivationType.Silu", "torch.bfloat16", FP4, "QuantType.per_1x32")}


@dataclass(frozen=True, order=True)
class MoeShape:
    """The key of aiter's MoE table. The defaults are the one kind that we tune."""

    OP: ClassVar[str] = "moe"
    SIZES: ClassVar[tuple[str, ...]] = _SIZES
    COLUMNS: ClassVar[tuple[str, ...]] = _SIZES + _TYPES + _FLAGS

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
    def from_cells(cls, cells: Cells) -> "MoeShape":
        """A column that is absent after `topk` takes its default."""
        values: dict[str, int | str] = {column: whole_number(cells, column) for column in _SIZES}
        for column in cells.keys() & _TYPES:
            if not cells[column]:
                raise ValueError(f"{column} is blank")
            values[column] = _SPELLING.get(cells[column].lower(), cells[column])
        for column in cells.keys() & _FLAGS:
            word = cells[column].lower()
            values[column] = int(word == "true") if word in ("true", "false") else whole_number(cells, column, 0)
        return cls(**values)  # type: ignore[arg-type]

    def cells(self) -> dict[str, str]:
        return {column: str(getattr(self, column)) for column in self.COLUMNS}

    def __str__(self) -> str:
        return "x".join(str(getattr(self, size)) for size in _SIZES)

    @property
    def batch(self) -> int:
        return self.token

    def with_batch(self, batch: int) -> "MoeShape":
        return replace(self, token=batch)

    @property
    def flops(self) -> int:
        return 6 * self.token * self.topk * self.model_dim * self.inter_dim

    @property
    def weight_elements(self) -> int:
        return 3 * self.expert * self.model_dim * self.inter_dim

    @property
    def activation_elements(self) -> int:
        return self.token * (self.model_dim + self.topk * (2 * self.inter_dim + self.model_dim) // 4)

    @property
    def active_experts(self) -> float:
        """How many get a token when routing is even."""
        return self.expert * (1 - max(1 - self.topk / self.expert, 0) ** self.token)

    def foreign_types(self) -> list[str]:
        """The cells that set this shape apart from SiLU with FP4 activations and weights."""
        plain = MoeShape(self.token, self.model_dim, self.inter_dim, self.expert, self.topk).cells()
        return [f"{column} = {value}" for column, value in self.cells().items() if value != plain[column]]

    def fault(self) -> str | None:
        """Why we cannot tune this shape."""
        if foreign := self.foreign_types():
            return f"unsupported: only SiLU, FP4 x FP4, per_1x32 is tuned, and this has {', '.join(foreign)}"
        for name, size in (("model_dim", self.model_dim), ("inter_dim", self.inter_dim)):
            if size % 64:
                return f"{name} = {size} is not a multiple of 64, which shuffled MXFP4 weights need"
        if self.topk > self.expert:
            return f"topk = {self.topk} exceeds expert = {self.expert}"
        return None
