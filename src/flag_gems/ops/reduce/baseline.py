"""A product of ordinary random numbers underflows, so products are timed on signs."""

from typing import Any

from torch import Tensor

from flag_gems.ops.catalog import OPS
from flag_gems.runtime.baseline import declare_baseline, plain_baseline


def _signs(x: Tensor, *others: Any) -> None:
    x.sign_().masked_fill_(x == 0, 1)


for _name in ("prod", "prod_dim"):
    declare_baseline(OPS[_name], plain_baseline(OPS[_name], make_valid=_signs))
