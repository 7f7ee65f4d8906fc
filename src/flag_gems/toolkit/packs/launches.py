"""Which launches to precompile for a target."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from flag_gems.backends import Target
from flag_gems.ops.forms import form
from flag_gems.runtime import tuning
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.exact_calls import ExactCall
from flag_gems.runtime.packs import loading
from flag_gems.runtime.packs.manifest import Pack
from flag_gems.runtime.plan import Decline, Launch
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.triton_adapter.forms import compiled_form
from flag_gems.runtime.tuning_table import TableError, read_table
from flag_gems.toolkit.audit.calls import plan_calls
from flag_gems.toolkit.verify.variations import tensors_of

_DTYPES = ("bfloat16", "float16", "float32")


def launches_for(target: Target, pack: Pack, recorded: Sequence[ExactCall]) -> list[Launch]:
    """One for each compilation, with the heuristic's tiles and with those of each tuning table at hand."""
    found = (
        launch
        for chip in (None, *_tuned_chips())
        for tuned in [replace(target, device_name=chip)]
        for launch in (*_declared(tuned, pack), *_recorded(tuned, recorded, pack.dtypes))
    )
    return list({compiled_form(launch): launch for launch in found}.values())


def _tuned_chips() -> list[str]:
    chips = set()
    for path in (path for folder in tuning.table_folders() for path in folder.glob("*.json")):
        with contextlib.suppress(TableError):
            if (table := read_table(path)) and path.name == tuning.table_name(table.chip):
                chips.add(table.chip)
    return sorted(chips)


def _declared(target: Target, pack: Pack) -> Iterator[Launch]:
    """The pack's cases, and those cases unaligned, strided, with 64-bit indices and with TF32."""
    dtypes = [name for name in pack.dtypes or _DTYPES if name in target.dtypes]
    for declaration in loading.declarations(pack):
        # Tables know an override by the name of the op that it overrides.
        name = (loading.host_of(declaration) or declaration).name
        op = replace(declaration.alone, name=name, providers=[loading.provider_of(pack, declaration)])
        for call in plan_calls([op], dtypes, target, exhaustive=True):
            yield from call.plan.launches if call.plan else ()


def _recorded(target: Target, calls: Sequence[ExactCall], dtypes: Sequence[str]) -> Iterator[Launch]:
    for call in calls:
        floats = {x.dtype for x in tensors_of(call.case) if x.dtype.is_floating_point}
        if dtypes and floats and floats.isdisjoint(getattr(torch, name) for name in dtypes):
            continue
        op = form(call.op, call.overload) if call.overload else call.op
        conditions = Conditions(target, call.tf32, call.deterministic, call.default_dtype, device=call.device)
        with contextlib.suppress(Decline):  # This target leaves the call to PyTorch.
            yield from make_plan(op, call.case.args, call.case.kwargs, conditions).launches
