"""Tunes aiter's MXFP4 kernels. The public Python interface is `tuner.runtime`."""

__version__ = "0.1.0"
