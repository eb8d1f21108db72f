"""What aiter has really chosen for a call. Its log is no guide: it prints a row even when it then replaces it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tuner.ops.moe.choice import CKTILE, WHOLE_IMPLEMENTATION, Choice

_HEURISTIC = "the heuristic kernel"
# A backend's name that aiter hands to another backend, as it does without FlyDSL, is ignored there.
_LAUNCHERS = {"flydsl_": ("flydsl", "mxfp4"), "opus_": ("opus",)}


@dataclass(frozen=True)
class Stages:
    block_m: int
    ksplit: int
    first: str
    second: str  # empty where one kernel does all

    @classmethod
    def of(cls, metadata: Any, is_built: Callable[[str], bool] = lambda name: True) -> "Stages":
        """From a result of aiter's `get_2stage_cfgs`."""
        numbers = (int(metadata.block_m), int(metadata.ksplit))
        if getattr(metadata, "full_impl", None):
            return cls(*numbers, WHOLE_IMPLEMENTATION, "")
        names = (_kernel_name(metadata.stage1), _kernel_name(metadata.stage2) if metadata.stage2 else "")
        return cls(*numbers, *(name if is_built(name) else _HEURISTIC for name in names))

    def __str__(self) -> str:
        kernels = " and ".join(filter(None, (self.first, self.second)))
        return f"{kernels} with block_m={self.block_m}, ksplit={self.ksplit}"

    def obeys(self, choice: Choice) -> bool:
        if choice.ksplit and self.ksplit != choice.ksplit:
            return False
        if self.first == CKTILE:  # the row's names and block_m are ignored on this path
            return not choice.is_final and (choice.ksplit > 1 or choice.first == CKTILE)
        if self.first == WHOLE_IMPLEMENTATION:
            return choice.first.startswith(WHOLE_IMPLEMENTATION) and self.block_m == choice.block_m
        second = "" if choice.is_one_stage else CKTILE if choice.second.startswith(CKTILE) else choice.second
        return (self.block_m, self.first, self.second) == (choice.block_m, choice.first, second)


def _kernel_name(stage: Callable[..., Any]) -> str:
    function = getattr(getattr(stage, "func", stage), "__name__", "")
    if function.startswith(CKTILE):
        return CKTILE
    names = [str(value) for key, value in getattr(stage, "keywords", {}).items() if key.startswith("kernelName")]
    name = names[0] if names else ""
    for prefix, words in _LAUNCHERS.items():
        if name.startswith(prefix) and not any(word in function for word in words):
            return _HEURISTIC
    return name or _HEURISTIC
