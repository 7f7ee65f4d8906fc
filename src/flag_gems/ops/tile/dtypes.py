"""The dtypes that kernels compute in."""

import torch
import triton.language as tl

_TRITON_NAMES = {"bool": "int1", "float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5"}


def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    name = str(dtype).removeprefix("torch.")
    return getattr(tl, _TRITON_NAMES.get(name, name))


def math_dtype(dtype: torch.dtype) -> torch.dtype:
    """ATen's "opmath": half types are computed in fp32, and the others in themselves."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
