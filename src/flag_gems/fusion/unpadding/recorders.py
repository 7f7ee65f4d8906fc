"""transformers' hooks that record a router's logits and attention's weights.

A hook would make its module opaque, and so hide from the proof what that does with its tokens. They are
therefore taken off for a packed call, and a router's logits leave the graph as one more result.
"""

import contextlib
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from flag_gems.fusion.transformers import adapter

_PLACE, _LOGITS = "_flag_gems_place", "_flag_gems_logits"


class Router(NamedTuple):
    module: nn.Module
    hook: Callable[..., Any]

    def take_logits(self) -> Tensor:
        return vars(self.module).pop(_LOGITS)

    def record(self, logits: Tensor) -> None:
        self.hook(self.module, (), logits)


def has_only_recorders(module: nn.Module) -> bool:
    others = module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not others and all(map(adapter.recorded_by, module._forward_hooks.values()))


@contextlib.contextmanager
def lifted(parts: Iterable[Any], records_routers: bool) -> Iterator[list[Router]]:
    hooked = [(x, x._forward_hooks.copy()) for x in parts if x and x._forward_hooks and has_only_recorders(x)]
    routers = []
    try:
        for module, hooks in hooked:
            for hook in hooks.values() if records_routers else ():
                name, place = adapter.recorded_by(hook)  # type: ignore[misc]
                if name == adapter.ROUTER_LOGITS:
                    if "forward" in vars(module):
                        break  # It stays opaque.
                    routers.append(Router(module, hook))
                    vars(module).update({"forward": types.MethodType(_keeping_logits, module), _PLACE: place})
            else:
                module._forward_hooks.clear()
        yield routers
    finally:
        for module, hooks in hooked:
            module._forward_hooks.update(hooks)
        for router in routers:
            for name in ("forward", _PLACE, _LOGITS):
                vars(router.module).pop(name, None)


def _keeping_logits(router: Any, *args: Any, **kwargs: Any) -> Any:
    results = type(router).forward(router, *args, **kwargs)
    setattr(router, _LOGITS, results[getattr(router, _PLACE)] if isinstance(results, tuple) else results)
    return results
