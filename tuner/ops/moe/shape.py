"""The key of aiter's MoE table, the call that is made under it, and how aiter pads its token count."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import ClassVar

from typing_extensions import Self

from tuner.aiter.tree import AiterTree
from tuner.core.shape import Product, Shape, Work, next_power_of_two
from tuner.ops.moe.formats import (
    A16W4,
    ACTIVATIONS,
    BF16,
    FORMATS,
    FP4,
    FP8,
    FP8_FNUZ,
    INTERLEAVE,
    PER_32,
    SEPARATED,
    MoeFormat,
)
from tuner.support.csv_files import Cells, number, whole_number

_TRUTH = {"1": True, "true": True, "0": False, "false": False}
_SIZES = ("token", "model_dim", "inter_dim", "expert", "topk")
TYPES = ("act_type", "dtype", "q_dtype_a", "q_dtype_w", "q_type")
_FLAGS = ("use_g1u1", "doweight_stage1")
_PREFIXES = dict(zip(TYPES, ("ActivationType.", "torch.", "torch.", "torch.", "QuantType."), strict=True))
_TOKEN_TIERS = (32768, 131072)
_SWIGLU_LIMIT = 7.0  # where a call gives none
_NAMES = (*(f"ActivationType.{name}" for name in ACTIVATIONS), *(cell for cells in FORMATS for cell in cells))
_SHORT = {"torch.fp4": FP4, "torch.fp8": FP8, "torch.fp8_fnuz": FP8_FNUZ, "torch.bf16": BF16}
_SPELLING = {name.lower(): name for name in _NAMES} | _SHORT


@dataclass(frozen=True)
class MoeCall:
    """These are the options of a call. None of them is in aiter's key or its log, and each can make a kernel wrong."""

    gate_mode: str = SEPARATED  # see MoeShape.gate_mode, since some formats have only one layout
    bias: bool = False  # in both stages
    swiglu_limit: float = 0.0  # see MoeShape.clamp
    beta: float = 4.0  # Situv2's, as is the next
    linear_beta: float = 25.0
    hidden_pad: int = 0  # how much of model_dim is zeros
    intermediate_pad: int = 0
    # The rest describes a call with an expert mask.
    global_experts: int = 0  # of all ranks, with the shared ones; 0 means that there is no mask
    shared_experts: int = 0  # which every rank holds, after its routed ones
    choices: int = 0  # the columns of topk_ids, which some releases do not use as the key's topk
    spare_slot: bool = False  # whether the last column names a further expert that is always masked

    def cells(self) -> dict[str, str]:
        """Returns the options that differ from a plain call's."""
        given = {field.name: value for field in fields(self) if (value := getattr(self, field.name)) != field.default}
        return {name: str(int(value) if isinstance(value, bool) else value) for name, value in given.items()}

    def updated(self, cells: Cells) -> Self:
        """Returns it with the options that these cells name. Raises ValueError."""
        values: dict[str, object] = {}
        for name in cells.keys() & OPTIONS:
            word, default = cells[name].lower(), getattr(PLAIN, name)
            if isinstance(default, str):
                if word not in (SEPARATED, INTERLEAVE):
                    raise ValueError(f"{name} must be {SEPARATED} or {INTERLEAVE}, not {cells[name][:40]!r}")
                values[name] = word
            elif isinstance(default, bool):
                if word not in _TRUTH:
                    raise ValueError(f"{name} must be true or false, not {cells[name][:40]!r}")
                values[name] = _TRUTH[word]
            elif isinstance(default, int):
                values[name] = whole_number(cells, name, 0)
            else:
                values[name] = value = number(cells, name)
                if not (0 < value < math.inf or value == default):
                    raise ValueError(f"{name} must be a positive number, not {cells[name][:40]!r}")
        return replace(self, **values)  # type: ignore[arg-type]


PLAIN = MoeCall()
OPTIONS = tuple(field.name for field in fields(MoeCall))


@dataclass(frozen=True, order=True)
class MoeShape(Shape):
    """This is the key of aiter's MoE table, with the call that is made under it.

    Shapes that differ only in that are equal.
    """

    OP: ClassVar[str] = "fmoe"
    IS_BARE: ClassVar[bool] = True
    SIZES: ClassVar[tuple[str, ...]] = _SIZES
    COLUMNS: ClassVar[tuple[str, ...]] = _SIZES + TYPES + _FLAGS
    FORMAT_COLUMNS: ClassVar[tuple[str, ...]] = ("q_dtype_a", "q_dtype_w", "q_type")

    token: int
    model_dim: int
    inter_dim: int
    expert: int
    topk: int
    act_type: str = "ActivationType.Silu"
    dtype: str = BF16
    q_dtype_a: str = FP4
    q_dtype_w: str = FP4
    q_type: str = PER_32
    use_g1u1: int = 1
    doweight_stage1: int = 0
    call: MoeCall = field(default=PLAIN, compare=False)

    @classmethod
    def from_cells(cls, cells: Cells) -> Self:
        """Returns the shape of a row, or ValueError. A column that is absent after `topk` takes its default."""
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

    def call_cells(self) -> dict[str, str]:
        return self.call.cells()

    def with_call(self, cells: Cells) -> Self:
        return replace(self, call=PLAIN.updated(cells))

    @property
    def format(self) -> MoeFormat:
        """Returns the record of its number formats. A shape that is `unsupported` may have none."""
        return FORMATS[self.q_dtype_a, self.q_dtype_w, self.q_type]

    @property
    def activation(self) -> str:
        return self.act_type.removeprefix("ActivationType.")

    @property
    def gate_mode(self) -> str:
        """Returns the layout of w1: the call's, unless aiter reaches this key with only one."""
        if self.format is A16W4 and self.activation in ("Silu", "Gelu"):
            return INTERLEAVE
        return self.call.gate_mode if self.call.gate_mode in self.format.gate_modes else self.format.gate_modes[0]

    @property
    def clamp(self) -> float:
        """Returns the limit on gate and up, or 0 for none."""
        if self.activation == "Situv2":
            return 0.0
        return self.call.swiglu_limit or (_SWIGLU_LIMIT if self.activation == "Swiglu" else 0.0)

    @property
    def is_masked(self) -> bool:
        return bool(self.call.global_experts)

    @property
    def choices(self) -> int:
        """Returns the columns of topk_ids."""
        return self.call.choices or self.topk

    @property
    def local_choices(self) -> float:
        """Says how many of a token's experts this rank runs, on average."""
        call = self.call
        if not self.is_masked:
            return self.topk
        share = (self.expert - call.shared_experts) / (call.global_experts - call.shared_experts)
        routed = self.choices - call.shared_experts - int(call.spare_slot)
        return routed * share + call.shared_experts * (share if call.spare_slot else 1)

    def work(self) -> Work:
        token, model_dim, inter_dim, active = self.token, self.model_dim, self.inter_dim, self.active_experts
        rows, each = token * self.local_choices / active, 3 * model_dim * inter_dim
        known = FORMATS.get((self.q_dtype_a, self.q_dtype_w, self.q_type))
        return Work(
            products=(Product(rows, 2 * inter_dim, model_dim, active), Product(rows, model_dim, inter_dim, active)),
            flops=2 * token * round(self.local_choices * each),
            weights=self.expert * each,
            activations=token * (model_dim + self.choices * (2 * inter_dim + model_dim) // 4),
            weight_bytes=active * each * (known.storage.bytes_each if known else 1),
            activation_bytes=4 * token * model_dim,
            launches=5,
            operand_bits=known.activation_bits if known else 8,
        )

    def lookup_order(self, tree: AiterTree | None = None) -> list[Self]:
        padded = pad_tokens(self.token, tree)
        return [self.with_batch(token) for token in dict.fromkeys((padded, min(padded, _TOKEN_TIERS[0])))]

    def row_batches(self, tree: AiterTree | None = None) -> tuple[int, int]:
        """The last tier gets a row of its own, though aiter would fall back on the one below."""
        padded = pad_tokens(self.token, tree)
        return padded, padded

    def buckets(self, tree: AiterTree | None = None) -> list[int]:
        return sorted({pad_tokens(2**power, tree) for power in range(16)})

    @property
    def active_experts(self) -> float:
        """Says how many get a token when routing is even."""
        return self.expert * (1 - max(1 - self.local_choices / self.expert, 0) ** self.token)

    def unsupported(self) -> str | None:
        if (self.q_dtype_a, self.q_dtype_w, self.q_type) not in FORMATS:
            labels = ", ".join(dict.fromkeys(each.label for each in FORMATS.values()))
            return f"unsupported: {self.q_dtype_a} x {self.q_dtype_w} with {self.q_type} is none of {labels}"
        if self.activation not in ACTIVATIONS:
            return f"unsupported: the activation {self.activation} is none of {', '.join(ACTIVATIONS)}"
        if self.dtype != BF16:
            return f"unsupported: only a bf16 output is tuned, and this has dtype = {self.dtype}"
        if self.use_g1u1 != 1:
            return f"unsupported: only experts with a gate are tuned, and this has use_g1u1 = {self.use_g1u1}"
        return None

    def fault(self) -> str | None:
        if cause := self.unsupported():
            return cause
        call, storage = self.call, self.format.storage
        for name, size in (("model_dim", self.model_dim), ("inter_dim", self.inter_dim)):
            if size % storage.multiple:
                need = f"shuffled {storage.label} weights need"
                return f"{name} = {size} is not a multiple of {storage.multiple}, which {need}"
        if call.hidden_pad >= self.model_dim or call.intermediate_pad >= self.inter_dim:
            return "hidden_pad and intermediate_pad must be smaller than the sizes that they pad"
        if not self.is_masked:
            return f"topk = {self.topk} exceeds expert = {self.expert}" if self.topk > self.expert else None
        if not call.shared_experts < self.expert <= call.global_experts:
            counts = f"{call.shared_experts} shared and {call.global_experts} global experts"
            return f"expert = {self.expert} does not lie between the {counts}"
        if not call.shared_experts < self.choices - int(call.spare_slot) <= call.global_experts or not self.topk:
            return f"topk = {self.topk} leaves no routed expert, or exceeds the {call.global_experts} global ones"
        return None


def pad_tokens(tokens: int, tree: AiterTree | None) -> int:
    """Returns the token count that this aiter looks up, or where that is not known, a current release."""
    if tree and (rule := tree.capabilities.moe.pad_tokens):
        return rule(tokens)
    low, high = _TOKEN_TIERS
    return high if tokens >= high else min(next_power_of_two(tokens), low)
