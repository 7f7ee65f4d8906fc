"""How Hopper's matrix units sum FP8 terms, as published bit-level studies of the H100 describe it.

An instruction takes 32 terms and the running sum. It cuts each toward zero, 13 bits below the largest
exponent among them, adds them exactly, and cuts the result to 13 bits of fraction.
"""

import numpy as np

_TERMS, _FRACTION_BITS = 32, 13
_OF_ZERO = -100
"""An exponent below that of any term."""


def _exponents(x: np.ndarray, least: int) -> np.ndarray:
    return np.where(x == 0, _OF_ZERO, np.maximum(np.frexp(x)[1] - 1, least)).astype(np.int16)


def hopper_dot(a: np.ndarray, b: np.ndarray, acc: np.ndarray, least_exponents: tuple[int, int]) -> np.ndarray:
    """acc + a @ b, for fp32 arrays that hold FP8 values. Subnormals have their dtype's least exponent."""
    of_a, of_b = _exponents(a, least_exponents[0]), _exponents(b, least_exponents[1])
    for first in range(0, a.shape[-1], _TERMS):
        part = slice(first, first + _TERMS)
        if not (a[..., part].any() or b[..., part, :].any()):
            continue
        # A term is not normalised: its exponent is the sum of its factors'.
        largest = (of_a[..., part, None] + of_b[..., None, part, :]).max(-2)
        step = np.ldexp(np.float32(1), np.maximum(largest, _exponents(acc, _OF_ZERO)) - _FRACTION_BITS)
        terms = a[..., part, None] * b[..., None, part, :] / step[..., None, :]
        total = (np.trunc(terms).sum(-2) + np.trunc(acc / step)) * step
        acc = (total.view(np.int32) & -(1 << 23 - _FRACTION_BITS)).view(np.float32)
    return acc
