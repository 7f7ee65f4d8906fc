"""FP8 conversions as hardware makes them. The interpreter's own lose ties, carries, subnormals and NaN."""

import functools

import numpy as np

_FORMATS = {"fp8e4nv": (3, 7, 0x7E), "fp8e5": (2, 15, 0x7B)}
"""By Triton's name: the bits of the fraction, the exponent's bias, and the code of the largest number."""
_NAN = 0x7F


@functools.cache
def _magnitudes(name: str) -> np.ndarray:
    bits, bias, largest = _FORMATS[name]
    exponent, fraction = np.divmod(np.arange(128), 2**bits)
    values = (fraction / 2**bits + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    values[largest + 1] = np.inf
    values[min(largest + 2, _NAN) :] = np.nan  # E4M3 has no code to spare for infinity.
    return values.astype(np.float32)


def decode(codes: np.ndarray, name: str) -> np.ndarray:
    return np.concatenate([_magnitudes(name), -_magnitudes(name)])[codes.view(np.uint8)]


def encode(values: np.ndarray, name: str) -> np.ndarray:
    """To the nearest finite number, and on a tie to the even code."""
    finite = _magnitudes(name)[: _FORMATS[name][2] + 1]
    midpoints, sizes = (finite[:-1] + finite[1:]) / 2, np.abs(values)
    down, up = np.searchsorted(midpoints, sizes, "left"), np.searchsorted(midpoints, sizes, "right")
    codes = np.where(np.isnan(values), _NAN, np.where(down % 2, up, down))
    return (codes + 0x80 * np.signbit(values)).astype(np.uint8)
