"""What the model of atomic adds passes and rejects."""

import pytest
import torch

from standins.natives import added_atomically, dequantised
from tuner.core.settings import Settings
from tuner.ops.gemm.a4w4.case import A4w4Case
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.gemm.product import with_atomic_adds
from tuner.quant import mxfp4
from tuner.quant.draw import Draw

SHAPE, PLAIN = A4w4Shape(16, 128, 4096), ("triton",)


def case_and_factors(seed=0, wide=False, settings=Settings()):  # noqa: B008
    case = A4w4Case(SHAPE, Draw(seed, wide, "cpu"), settings)
    a, b, b_scale = case.args
    return case, mxfp4.round_trip(a, "triton"), dequantised(b, b_scale)


def truncated(x):
    return (x.view(torch.int32) & -(2**16)).view(torch.float32).bfloat16()


@pytest.mark.parametrize("wide", [False, True])
def test_right_split_k_kernels_pass(wide):
    for seed in range(3):
        case, a, b = case_and_factors(seed, wide)
        for slices in (2, 4, 8, 16):
            truncating = sum(truncated(x @ w.T) for x, w in zip(a.chunk(slices, 1), b.chunk(slices, 1), strict=True))
            for out in (added_atomically(a, b, slices), truncating):
                assert case.judge(out, [with_atomic_adds(PLAIN, slices)]).fault == ""


def test_err_ratio_is_still_measured_and_binds_when_given_or_without_splits():
    case, a, b = case_and_factors()
    out, split = added_atomically(a, b, 8), [with_atomic_adds(PLAIN, 8)]
    assert case.judge(out, split).err_ratio > 0.1
    assert "errRatio" in case.judge(out, [PLAIN]).fault
    assert "errRatio" in case_and_factors(settings=Settings(err_ratio_binds=True))[0].judge(out, split).fault


@pytest.mark.parametrize("slices", [2, 4, 8, 16])
def test_faulty_split_k_kernels_are_rejected(slices):
    case, a, b = case_and_factors()
    right, step = added_atomically(a, b, slices), SHAPE.k // slices
    noise = torch.randn(right.shape, generator=torch.Generator().manual_seed(0)) * right.float().std()
    lost_add = right.float()
    lost_add[3, 16:32] -= a[3, :step] @ b[16:32, :step].T
    faulty = {
        "a slice lost": added_atomically(a[:, step:], b[:, step:], slices - 1),
        "one wave's add lost": lost_add,
        "a block skipped": added_atomically(a[:, 32:], b[:, 32:], slices),
        "0.8% too large": right.float() * 1.008,
        "0.8% of noise": right + 0.008 * noise,
        "rounded after every block": added_atomically(a, b, 128),
    }
    split = [with_atomic_adds(PLAIN, slices)]
    assert [name for name, out in faulty.items() if not case.judge(out.bfloat16(), split).fault] == []
