"""That the real profiler tells kernels apart, as the proof of a compiled-in kernel needs."""

import pytest
import torch

from tuner.ops.family import Launcher
from tuner.ops.gemm.identification import identified
from tuner.ops.operation import Launched

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_the_profiler_confirms_refutes_and_doubts():
    x = torch.randn(256, 256, device="cuda")
    half = x.bfloat16()
    # The first two are instances of one template, as a module's CK kernels are.
    known = {"float32 add": lambda: x + x, "bf16 add": lambda: half + half, "product": lambda: half @ half}
    claimed = Launched(Launcher(print, ()), "bf16 add", obeys_row=True)

    def verdict(public):
        return identified(claimed, public, "bf16 add", known, "rebuild")

    assert verdict(lambda: (half + half).float()) == claimed
    stale = verdict(lambda: x + x)
    assert (stale.obeys_row, stale.kernel, stale.remedy) == (False, "float32 add", "rebuild")
    assert "matches no kernel" in verdict(x.sin).doubt
    assert "saw nothing" in verdict(lambda: None).doubt
