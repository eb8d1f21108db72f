from tuner.ops.family import Family
from tuner.ops.gemm.shape import Gemm


class TorchFamily(Family[Gemm]):
    """A GEMM in plain torch, with which the whole pipeline runs on any device and without aiter."""

    parameters = ()

    @property
    def is_opt_in(self) -> bool:
        """Beside aiter's kernels it would only cost time: where a row can name torch, aiter's own call takes part."""
        return self.machine.device.is_amd and self.machine.aiter is not None and not self.machine.aiter_fault

    def refusal(self, shape: Gemm) -> str | None:
        return shape.refusal_on(self.machine.device)
