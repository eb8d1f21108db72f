"""The parameters of a product that change its speed on AMD GPUs, and never its result."""

from typing import Any, NamedTuple

from tuner.kernels.launch import launch_options


class Hints(NamedTuple):
    """With the defaults, Triton and the hardware choose. The first three are named as in aiter's configurations."""

    matrix_instr_nonkdim: int = 0  # rows and columns of one matrix instruction
    waves_per_eu: int = 0  # that a SIMD holds at once, which caps the registers of each
    cache_modifier: str = "none"  # of the weights' loads; ".cg" marks them as read once
    NUM_XCDS: int = 1  # see `remap_xcds`

    def options(self) -> dict[str, Any]:
        """What to launch the product with."""
        options = {"CACHE": "" if self.cache_modifier == "none" else self.cache_modifier, "NUM_XCDS": self.NUM_XCDS}
        if launch_options()["BACKEND"] == "hip":  # the other backends refuse these
            options |= {"matrix_instr_nonkdim": self.matrix_instr_nonkdim, "waves_per_eu": self.waves_per_eu}
        return options


def group_hints(parameters: dict[str, Any]) -> dict[str, Any]:
    """A candidate's parameters as the fields of a kernel's configuration, in which the hints are one."""
    hints = {name: value for name, value in parameters.items() if name in Hints._fields}
    return {name: value for name, value in parameters.items() if name not in hints} | {"hints": Hints(**hints)}
