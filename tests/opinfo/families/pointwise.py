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
    if dtype != torch.bool:
        yield "number % tensor", lambda: torch.remainder(7, x.abs() + 1)


FAMILY = Family(
    folders=["pointwise"],
    opinfos=[*_PLAIN.split(), *(f"nn.functional.{name}" for name in _ACTIVATIONS.split())],
    extra=_extra,
)
