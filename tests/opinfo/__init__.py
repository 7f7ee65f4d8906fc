"""Drives PyTorch's OpInfo database through our ops, against stock PyTorch.

    python -m tests.opinfo                                  # everything
    python -m tests.opinfo reduce --only sum --only max --dtype bfloat16 --samples 10

Each file in `families/` defines `FAMILY = Family(...)`. With that family's ops enabled, every sample runs
as it is and made non-contiguous, forward and backward, and every error input runs too. Each ATen call that
we compute is computed again by PyTorch and compared in values, dtype and strides
(flag_gems.toolkit.crosscheck), then repeated through the op's in-place and `out=` overloads. Random ops are
compared in all but values. Where several results are right, as in `topk` with ties, the op's baseline
declares `comparable`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    folders: Sequence[str]
    """Under flag_gems/ops."""
    opinfos: Sequence[str]
    """Names in `op_db`, such as "nn.functional.softplus". A name brings all its variants."""
    extra: Callable[..., Iterable[tuple[str, Callable[[], object]]]] = lambda dtype, device: ()
    """(label, call) for overloads that no entry of `op_db` reaches. Each runs stock, then enabled."""
