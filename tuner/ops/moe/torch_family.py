"""The family `torch_moe`, with which every type runs on every device."""

from tuner.candidate import Candidate
from tuner.ops.family import Family, Launcher, Space
from tuner.ops.moe.operands import Namer
from tuner.ops.moe.shape import MoeShape
from tuner.ops.moe.table import MOE_TABLE
from tuner.ops.moe.triton_family import has_triton_kernels
from tuner.shape import Shape


class TorchMoe(Family[MoeShape]):
    """Plain PyTorch, for the types that our Triton MoE lacks."""

    name = "torch_moe"
    table = MOE_TABLE
    parameters = ("experts_at_once",)
    allowed: Space = {"experts_at_once": range(1, 65)}

    def does(self, shape: Shape) -> bool:
        return isinstance(shape, MoeShape) and not shape.unsupported() and not has_triton_kernels(shape)

    @property
    def is_opt_in(self) -> bool:
        return self.machine.device.is_amd  # no row can name it there, and it beats none of aiter's kernels

    def candidates(self, shape: MoeShape, space: Space) -> list[Candidate]:
        counts = sorted({min(int(count), shape.expert) for count in space["experts_at_once"]})
        return [Candidate.of(self.name, {"experts_at_once": count}) for count in counts]

    def default(self, shape: MoeShape) -> Candidate:
        return Candidate.of(self.name, {"experts_at_once": min(4, shape.expert)})

    def bind(self, shape: MoeShape, candidate: Candidate) -> Launcher:
        from tuner.ops.moe.in_torch import moe_in_torch

        named, at_once, rule = Namer(shape), candidate.integers()["experts_at_once"], shape.format.rules[0]
        return Launcher(lambda *args: moe_in_torch(shape, named(*args), at_once), ((rule, rule),))
