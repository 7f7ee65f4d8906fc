"""Comparisons with the tolerances that scripts written for FlagGems expect."""

import torch

__all__ = ["assert_close", "assert_equal"]

# torch.testing's defaults. Other floating types get their own epsilon, and integers must match.
_RELATIVE = {torch.float16: 1e-3, torch.bfloat16: 1.6e-2, torch.float32: 1.3e-6, torch.float64: 1e-7}


def assert_close(
    res: torch.Tensor,
    ref: torch.Tensor,
    dtype: torch.dtype,
    equal_nan: bool = False,
    reduce_dim: int = 1,
    atol: float = 1e-4,
) -> None:
    """`res` must be of `dtype`; `ref` may be wider or on another device.

    `reduce_dim` is how many terms each element sums, and scales `atol`.
    """
    if res.dtype != dtype:
        raise AssertionError(f"the result is {res.dtype}, not {dtype}")
    rtol = 0.0
    if dtype.is_floating_point or dtype.is_complex:
        rtol = _RELATIVE.get(dtype.to_real(), torch.finfo(dtype).eps)
    expected = ref.to(res.device, dtype)
    torch.testing.assert_close(res, expected, rtol=rtol, atol=atol * reduce_dim, equal_nan=equal_nan)


def assert_equal(res: torch.Tensor, ref: torch.Tensor, equal_nan: bool = False) -> None:
    torch.testing.assert_close(res, ref.to(res.device), rtol=0, atol=0, equal_nan=equal_nan)
