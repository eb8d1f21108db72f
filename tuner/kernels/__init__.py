"""Our Triton kernels."""

import os

import torch

# Triton decides between compiling and interpreting when it is first imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
