"""What each op serves. Its dtypes are those in which its planner accepts a call, so they cannot go stale."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from flag_gems.backends import Target
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.packs import precompiled
from flag_gems.runtime.packs.discovery import found_packs
from flag_gems.runtime.plan import Decline
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.registry import Op
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.torch_adapter import tree_leaves
from flag_gems.templates.sizes import ALL_DTYPES
from flag_gems.toolkit.packs.installing import version_of


@dataclass(frozen=True)
class Entry:
    name: str
    family: str
    overloads: tuple[str, ...]
    dtypes: tuple[str, ...]
    heavy: bool
    providers: tuple[str, ...]


def inventory(target: Target) -> list[Entry]:
    entries = (_entry(op, target) for op in OPS.values())
    return sorted(entries, key=lambda entry: (entry.family, entry.name))


def _entry(op: Op, target: Target) -> Entry:
    home = op.planner.__module__.split(".")
    return Entry(
        name=op.name,
        family=home[2] if home[:2] == ["flag_gems", "ops"] else home[0],
        overloads=op.aten,
        dtypes=tuple(str(dtype).removeprefix("torch.") for dtype in ALL_DTYPES if _plans(op, dtype, target)),
        heavy=op.heavy,
        providers=tuple(provider.name for provider in op.providers),
    )


def _plans(op: Op, dtype: torch.dtype, target: Target) -> bool:
    for case in op.cases(dtype):
        tensors = [x for x in tree_leaves((case.args, case.kwargs)) if isinstance(x, TensorSpec)]
        with contextlib.suppress(Decline):
            make_plan(op, case.args, case.kwargs, Conditions(target))
            # A case may put another dtype in place of one that its op does not take.
            return any(x.dtype == dtype for x in tensors)
        break
    return False


def pack_inventory() -> list[dict[str, Any]]:
    """Best first. They were loaded with the catalog, so each one's problem is known."""
    return [
        {
            "name": found.name,
            "version": version_of(found),
            "vendor": found.pack.vendor if found.pack else "",
            "ops": list(found.pack.ops) if found.pack else [],
            "dtypes": list(found.pack.dtypes) if found.pack else [],
            "precompiled": precompiled.targets(found.pack) if found.pack else [],
            "folder": found.folder and str(found.folder),
            "problem": found.problem,
        }
        for found in found_packs()
    ]


def short_dtypes(dtypes: tuple[str, ...]) -> str:
    text = " ".join(dtypes).replace("uint8 int8 int16 int32 int64", "integers")
    return text.replace("bfloat", "bf").replace("float", "fp").replace(" ", ", ")
