"""A user's hooks, under a name: a plan's key and a dispatcher op's schema can hold text but no function."""

from dataclasses import dataclass
from typing import Any

from flag_gems.ops.attention import hook_kernels
from flag_gems.runtime.plan import require
from flag_gems.runtime.triton_adapter.hooks import bind_hooks

_CALLERS = ("hooked_scores", "times_prob_mod", "times_score_mod_grad")


@dataclass(frozen=True)
class Hooks:
    score_mod: Any = None
    score_mod_grad: Any = None
    mask_mod: Any = None
    prob_mod: Any = None

    @property
    def given(self) -> dict[str, Any]:
        return {role: hook for role, hook in vars(self).items() if hook is not None}

    def bind(self, kernel: Any) -> Any:
        if not self.given:
            return kernel
        callers = {name: bind_hooks(getattr(hook_kernels, name), **self.given) for name in _CALLERS}
        return bind_hooks(kernel, **callers)


_named: dict[str | None, Hooks] = {None: Hooks()}


def register(hooks: Hooks, name: str | None = None) -> str:
    """The default name lasts as long as the process. It holds addresses, which are never reused: we keep the
    functions alive."""
    name = name or " ".join(f"{role}={id(hook):x}" for role, hook in hooks.given.items())
    _named.setdefault(name, hooks)
    return name


def named(name: str | None) -> Hooks:
    require(name in _named, "its hooks belong to another process")
    return _named[name]
