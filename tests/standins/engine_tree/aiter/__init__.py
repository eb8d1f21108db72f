"""As little of an aiter as a real engine needs to look rows up. It imports nothing of ours."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

from aiter.ops.gemm_op_a8w8 import gemm_a8w8_bpreshuffle, gemm_a8w8_CK  # noqa: F401

dtypes = SimpleNamespace(bf16=torch.bfloat16, fp16=torch.float16, fp32=torch.float32, fp8=torch.float8_e4m3fn)
QuantType, ActivationType = MagicMock(), MagicMock()
