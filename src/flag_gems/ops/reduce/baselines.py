"""A product of ordinary random numbers underflows, so products are timed on signs."""

from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.catalog import OPS
from flag_gems.runtime.baseline import declare_baseline, plain_baseline


def _signs(x: Tensor, *others: Any) -> None:
    x.sign_().masked_fill_(x == 0, 1)


for _name in ("prod", "prod_dim"):
    declare_baseline(OPS[_name], plain_baseline(OPS[_name], make_valid=_signs))


def _set_every_other(x: Tensor, size: int) -> None:
    x[..., ::2], x[..., 1::2] = 1, 0
    if not x.is_meta and x.count_nonzero() != size:
        raise ValueError(f"every other element does not make {size}")


declare_baseline(OPS["nonzero"], plain_baseline(OPS["nonzero"], make_valid=_set_every_other))


def _exact_cumsum(x: Tensor, dim: int, **options: Any) -> Tensor:
    """CUDA keeps the running sum in the result's dtype, so in bf16 it stops growing by small terms."""
    if not x.is_floating_point() or options.get("dtype"):
        return torch.cumsum(x, dim, **options)
    return x.double().cumsum(dim)


declare_baseline(OPS["cumsum"], plain_baseline(OPS["cumsum"], exact=_exact_cumsum))
