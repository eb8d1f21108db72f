"""What the drivers of all engines share."""

import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .recorder import Recorder

_TOWER = re.compile(r"visual|(vision|audio)_(tower|model|encoder)")
_PROMPT = 1024
_SHORTEST_PREFILL = 16  # aiter pads anything shorter to this


class SwitchedOff(Exception):
    """The engine would not use aiter. The text is the setting that switches it on."""


def prefill_sizes(chunk: int) -> list[int]:
    """Returns the powers of two below the chunk, and both ends of the sizes that remain."""
    ladder = [size for size in powers_of_two(chunk) if size >= _SHORTEST_PREFILL]
    return ladder if chunk in ladder else [*ladder, *(size + 1 for size in ladder[-1:] if size + 1 < chunk), chunk]


def prompts_in(tokens: int, most: int) -> int:
    """Returns into how many equal prompts a prefill is cut. Sparse attention skips a projection for long ones."""
    return math.gcd(tokens, max(min(tokens // _PROMPT, most), 1))


def powers_of_two(largest: int) -> list[int]:
    return [2**power for power in range(largest.bit_length())]


def beyond_graphs(graphs: Iterable[int], requests: int) -> list[int]:
    """Returns sizes that stand for the decode batches which no graph holds."""
    largest = max(graphs, default=0)
    return sorted(size for size in {*powers_of_two(requests), requests} if size > largest)


def parallelism(**ranks: int) -> str:
    return ", ".join(f"{kind}{count}" for kind, count in ranks.items() if count > 1 or kind == "TP")


def follow(recorder: Recorder, model: torch.nn.Module, prefix: str = "") -> None:
    """Names the model's layers, and lets a step go on past a part of a block that fails."""
    recorder.name_layers(model, prefix)
    for name, _ in model.named_children():
        if _TOWER.fullmatch(name):
            recorder.note(f"it was asked with text only, so the layers of {name} are left out. A log has their shapes")
    lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    parts = {part for blocks in lists for block in blocks for part in block.modules() if part is not block}
    for part in parts:
        if any(True for _ in part.children()) and not hasattr(part, "weight"):
            part.forward = functools.partial(_past_failure, recorder, part, part.forward)


def _past_failure(
    recorder: Recorder, part: torch.nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Attention and an MLP give hidden states of the size that they take. `Recorder.add` sees where that is wrong."""
    try:
        return forward(*args, **kwargs)
    except Exception as error:
        given = (kwargs.get("hidden_states"), *args, *kwargs.values())
        hidden = next((x for x in given if isinstance(x, torch.Tensor) and x.is_floating_point() and x.dim() > 1), None)
        if hidden is None:
            raise
        recorder.lost("the rest of this layer", error, part)
        return hidden
