"""Which calls to measure."""

from collections.abc import Iterator, Sequence
from typing import Literal

import torch

from flag_gems.backends.files import UnknownNameError, not_among
from flag_gems.ops.baselines import BASELINES
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.registry import Op
from flag_gems.runtime.shapes_file import Workload

Size = Literal["tiny", "quick", "full"]

HEADLINE_OPS = ("mm", "attention", "rms_norm", "rope")

_QUICK_CASES = 4


def selected_ops(names: Sequence[str] | None) -> list[Op]:
    """Each with its backward op. No names mean every op that declares a baseline.

    The headline's come first and light ops last, since a run may be cut short.
    """
    for name in names or ():
        if name not in BASELINES:
            raise UnknownNameError(f"there is no op {name!r} to measure; {not_among(name, BASELINES)}")
    wanted = {*names, *(f"{name}_backward" for name in names)} if names else BASELINES
    return [OPS[name] for name in sorted(BASELINES, key=_importance) if name in wanted]


def _importance(name: str) -> tuple[int, bool, str]:
    forward = name.removesuffix("_backward")
    return (*HEADLINE_OPS, forward).index(forward), not OPS[name].heavy, name


def declared_workloads(ops: Sequence[Op], dtypes: Sequence[torch.dtype], size: Size) -> Iterator[Workload]:
    for dtype in dtypes:
        for op in ops:
            cases = list(BASELINES[op.name].tiny(dtype) if size == "tiny" else op.cases(dtype))
            stride = max(1, -(-len(cases) // _QUICK_CASES)) if size == "quick" else 1
            yield from (Workload(op, case) for case in cases[::stride])
