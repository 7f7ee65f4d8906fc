import functools

import torch

from tests.opinfo import Family

_PLAIN = """
abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or
bitwise_xor ceil clamp cos cosh div eq erf exp expm1 floor floor_divide fmod ge gt isnan le lerp log log10
log1p log2 logical_and logical_not logical_or logical_xor lt masked_fill maximum minimum mul ne neg pow
reciprocal remainder round rsqrt rsub sigmoid sign sin sinh sqrt sub tan tanh trunc where __rmod__ __rpow__
"""
_ACTIVATIONS = "elu gelu hardtanh leaky_relu relu selu silu softplus"


def _extra(dtype, device):
    x = torch.testing.make_tensor(4, 5, dtype=dtype, device=device)
    for compare in (torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge):
        for number in (1, 0.1):
            yield f"{compare.__name__} {number}", functools.partial(compare, x, number)
    if dtype != torch.bool:
        yield "number ** tensor", lambda: 2**x
        for bounds in ((0, 3), (None, 2.5), (1, None), (3, 0)):
            yield f"clamp {bounds}", functools.partial(torch.clamp, x, *bounds)
        yield "number % tensor", lambda: torch.remainder(7, x.abs() + 1)


FAMILY = Family(
    folders=["pointwise"],
    opinfos=[*_PLAIN.split(), *(f"nn.functional.{name}" for name in _ACTIVATIONS.split())],
    extra=_extra,
)
