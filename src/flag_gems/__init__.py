"""Triton kernels under an unchanged PyTorch script."""

__version__ = "0.1.0"
