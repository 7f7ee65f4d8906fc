"""`flag_gems.authoring.Operator`: a declared op that can be called."""

import functools
import importlib
from typing import Any

from torch import Tensor

from flag_gems.functional.library import leave_to_pytorch, needs_grad
from flag_gems.functional.tracing import is_traced, obstacle
from flag_gems.runtime import calls
from flag_gems.runtime.packs.declaration import Declaration


@functools.cache
def _load_packs() -> None:
    # Not on import: the pack that declares this op would be loaded while it was half imported.
    importlib.import_module("flag_gems.ops.catalog")


class Operator(Declaration):
    """An op of your own, from `planner(ctx, *arguments)`. See docs/authoring.md.

    Called, it runs the plan. `reference` computes the calls that are declined, traced or differentiated.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if reason := _needs_pytorch([*args, *kwargs.values()]):
            leave_to_pytorch(self.alone, reason)
            return self.alone.reference(*args, **kwargs)
        _load_packs()
        return calls.run(self.called, *args, **kwargs)


def _needs_pytorch(values: list[Any]) -> str | None:
    leaves = (x for value in values for x in (value if isinstance(value, list | tuple) else (value,)))
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    if needs_grad(tensors):
        return "a gradient is needed"
    return obstacle(tensors) or ("it is being traced" if any(map(is_traced, tensors)) else None)
