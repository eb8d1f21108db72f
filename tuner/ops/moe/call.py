"""What a server passes to `fused_moe` besides the key."""

import math
from dataclasses import dataclass, fields, replace

from typing_extensions import Self

from tuner.csv_files import Cells, number, whole_number
from tuner.ops.moe.formats import INTERLEAVE, SEPARATED

_TRUTH = {"1": True, "true": True, "0": False, "false": False}


@dataclass(frozen=True)
class MoeCall:
    """The options of a call. None of them is in aiter's key or its log, and each can make a kernel wrong."""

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
        """The options that differ from a plain call's."""
        given = {field.name: value for field in fields(self) if (value := getattr(self, field.name)) != field.default}
        return {name: str(int(value) if isinstance(value, bool) else value) for name, value in given.items()}

    def updated(self, cells: Cells) -> Self:
        """With those of the cells that name an option. Raises ValueError."""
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
