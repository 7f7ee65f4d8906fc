from torch import Tensor

from flag_gems.ops.scan.nonzero_planner import nonzero
from flag_gems.runtime.baseline import declare_baseline, plain_baseline


def _set_every_other(x: Tensor, size: int) -> None:
    x[..., ::2], x[..., 1::2] = 1, 0
    if not x.is_meta and x.count_nonzero() != size:
        raise ValueError(f"every other element does not make {size}")


declare_baseline(nonzero, plain_baseline(nonzero, make_valid=_set_every_other))
