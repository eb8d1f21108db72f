import warnings
from typing import Any

import torch
from torch import Tensor

from tuner.candidate import Candidate
from tuner.runtime.router import Router
from tuner.shape import Shape


class Served:
    """A shape's kernel, ready to call. If it raises, the default takes its place from then on."""

    def __init__(self, router: Router, shape: Shape) -> None:
        self._router, self._shape = router, shape
        self.candidate, self.is_tuned = router.tuned(shape)
        try:
            self.launcher = router.bind(shape, self.candidate)
        except Exception as error:
            self._fall_back(self.candidate, error)

    def __call__(self, *args: Any) -> Tensor:
        candidate = self.candidate
        try:
            out: Tensor = self.launcher(*args)
        except torch.OutOfMemoryError:
            raise  # no fault of the kernel's
        except Exception as error:
            self._fall_back(candidate, error)
            return self(*args)
        return out

    def _fall_back(self, failed: Candidate | None, error: Exception) -> None:
        router, shape = self._router, self._shape
        if failed == router.own_default(shape):
            raise error
        if failed != self.candidate:
            return  # another thread has seen to it
        # aiter's public op follows the row that failed, so its failure leaves only our own default.
        default = router.default(shape) if failed else router.own_default(shape)
        self.launcher, self.candidate, self.is_tuned = router.bind(shape, default), default, False
        case = (failed, shape.with_batch(0))  # once for a layer, whatever the batch
        if case not in router.warned:
            router.warned.add(case)
            message = f"aiter-tuner: {failed or 'aiter'} failed on {shape}, so the default runs instead: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
