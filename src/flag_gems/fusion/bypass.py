"""Whether the script has patched or hooked what a fused path would skip. Every such path asks here."""

import dis
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flag_gems.backends import active_backend
from flag_gems.fusion import checkpoints, swaps
from flag_gems.runtime.torch_adapter import function_mode_count, function_modes, module_call
from flag_gems.runtime.tracing import constant_when_traced

Definition = Callable[..., Any] | str
"""A library's function, its dotted name, or a class of modules."""
Place = tuple[Any, str]
"""A Python module or a class, and the name of a function in it."""

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in HOOKS]
CALL_SLOT, OURS = "_compiled_call_impl", "_is_flag_gems"
"""What `nn.Module.__call__` runs unless it is None, and the mark of a function that we put there."""
_CALL = ("__call__", "_call_impl")
_LIBRARIES = frozenset(["torch", "transformers", "kernels", *sys.stdlib_module_names])


def why_not(functions: Sequence[Definition] = (), modules: Sequence[nn.Module] = ()) -> str | None:
    """Why these may not be skipped, with all that they call, and their work done elsewhere.

    A checkpoint's recomputation gets the answers of its forward pass, so that both save the same tensors.
    """
    if torch.compiler.is_dynamo_compiling():
        return _why_not_now(functions, modules)
    question = None, (*functions, *map(id, modules))
    if (answer := checkpoints.repeated(question)) is None:
        answer = _why_not_now(functions, modules) or ""
    checkpoints.note(question, answer)
    return answer or None


def _why_not_now(functions: Sequence[Definition], modules: Sequence[nn.Module]) -> str | None:
    if has_function_mode():
        return "a function mode is active"
    for module in modules:
        if reason := why_watched(module):
            return f"its {type(module).__name__} {reason}"
    return _why_patched(*functions, *[type(module) for module in modules])


def why_not_anywhere() -> str | None:
    """Why no module's call may be skipped, whatever the module."""
    return "there are global hooks" if has_global_hooks() else _why_not_now((nn.Module,), ())


def why_watched(
    module: nn.Module, is_idle: Callable[[Any], bool] | None = None, knows_forward: bool = False
) -> str | None:
    """Why the script expects to see this one module called. Hooks that are `is_idle` may be skipped."""
    hooks = (hook for name in HOOKS for hook in getattr(module, name).values())
    if has_hooks(module) and not (is_idle and not has_global_hooks() and all(map(is_idle, hooks))):
        return "has hooks"
    if is_compiled(module):
        return "is compiled"
    return "has a forward of its own" if "forward" in module.__dict__ and not knows_forward else None


def has_watched_inputs(module: nn.Module) -> bool:
    """Whether a hook or a compiler is handed its keyword arguments."""
    return bool(module._forward_pre_hooks or module._forward_hooks_with_kwargs or is_compiled(module))


def has_hooks(module: nn.Module) -> bool:
    return has_global_hooks() or any(getattr(module, name) for name in HOOKS)


def has_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


def is_compiled(module: nn.Module | None) -> bool:
    """By `module.compile()`."""
    call = None if module is None else module.__dict__.get(CALL_SLOT)
    return call is not None and not hasattr(call, OURS)


compilations = 0
"""Calls of `Module.compile`. A layer may have ninety parts, so they are asked only after one."""


def compilation_counter() -> swaps.Swap | None:
    """Not yet installed."""
    return swaps.swap_of(nn.Module, "compile", lambda: _count_compilation)


def _count_compilation(stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    global compilations
    stock(*args, **kwargs)
    compilations += 1


def has_function_mode() -> bool:
    """A default device is the one kind that cannot matter."""
    if not function_mode_count():
        return False
    return any(type(mode).__name__ != "DeviceContext" for mode in function_modes())


# Patches. What a function calls is read from its bytecode once, and after that only compared.


class _Found(NamedTuple):
    owners: Sequence[Any]
    names: Sequence[str]
    values: list[Any] | None
    """None if the one place is patched. A patch is not kept, since it may hold the script's model."""


_found: dict[tuple[Definition, ...], _Found] = {}


@constant_when_traced
def _why_patched(*definitions: Definition) -> str | None:
    if (found := _found.get(definitions)) is None or not _still_holds(found):
        if own := [x for x in definitions if not isinstance(x, str | type) and not is_of_a_library(x)]:
            return f"{getattr(own[0], '__name__', 'a function')} is patched"
        found = _found[definitions] = _examine(definitions)
    return None if found.values is not None else f"{found.owners[0].__name__}.{found.names[0]} is patched"


def _still_holds(found: _Found) -> bool:
    if found.values is None:
        return not _is_stock(found.owners[0], found.names[0])
    return _values(found.owners, found.names) == found.values


def _values(owners: Sequence[Any], names: Sequence[str]) -> list[Any]:
    return list(map(getattr, owners, names, itertools.repeat(None)))


def _examine(definitions: Sequence[Definition]) -> _Found:
    places: dict[Place, None] = {}
    for place in itertools.chain.from_iterable(map(_places_of, definitions)):
        if not _is_stock(*place):
            return _Found([place[0]], [place[1]], None)
        places[place] = None
    owners, names = [owner for owner, _ in places], [name for _, name in places]
    return _Found(owners, names, _values(owners, names))


def _places_of(definition: Definition) -> Iterator[Place]:
    if isinstance(definition, type):
        yield from ((definition, name) for name in (*_CALL, "forward"))
        yield from _called_by(definition.forward, set()) if definition is not nn.Module else ()  # type: ignore[attr-defined]
    elif isinstance(definition, str):
        module, _, name = definition.rpartition(".")
        if home := sys.modules.get(module):
            yield home, name
            # PyTorch's functions are one op each, behind checks of their arguments.
            yield from _called_by(getattr(home, name, None), set()) if _package(module) != "torch" else ()
    else:
        yield from _called_by(definition, set())


def _called_by(function: Any, followed: set[Any]) -> Iterator[Place]:
    """Its globals, their attributes and Tensor's methods; and the same of the helpers in its own file."""
    function = inspect.unwrap(function)
    if not inspect.isfunction(function) or function in followed:
        return
    followed.add(function)
    home = sys.modules.get(function.__globals__["__name__"])
    for is_global, names in attribute_chains(function.__code__):
        owner: Any = home if is_global else None
        for name in names:
            if not isinstance(owner, types.ModuleType | type):
                owner = Tensor  # The type of any other value is not known.
            value = getattr(owner, name, None)
            if callable(value) and not isinstance(value, type):
                yield owner, name
                if getattr(value, "__globals__", None) is function.__globals__:
                    yield from _called_by(value, followed)
            owner = value


def attribute_chains(code: types.CodeType) -> Iterator[tuple[bool, list[str]]]:
    """Each `a.b.c` in the code, and whether `a` is a global. A chain on a temporary begins with ""."""
    is_global, names = False, [""]
    for instruction in dis.get_instructions(code):
        kind, argument = instruction.opname, instruction.argval
        if kind in ("LOAD_ATTR", "LOAD_METHOD"):
            names.append(argument)
        elif kind != "EXTENDED_ARG":
            if is_global or len(names) > 1:
                yield is_global, names
            is_global = kind == "LOAD_GLOBAL"
            is_variable = is_global or "LOAD_FAST" in kind or kind == "LOAD_DEREF"
            # From Python 3.13 one instruction may name two variables.
            names = [(argument[-1] if isinstance(argument, tuple) else argument) if is_variable else ""]
    for constant in code.co_consts:
        yield from attribute_chains(constant) if isinstance(constant, types.CodeType) else ()


def _is_stock(owner: Any, name: str) -> bool:
    """Whether it is a library's function under its own name, as it is not after `F.silu = F.relu`."""
    value = swaps.original(getattr(owner, name, None))
    if value is None or (name == "__call__" and value is module_call):
        return value is None or is_of_a_library(value)
    if owner is nn.Module and name == "forward":
        return True  # It only raises.
    if isinstance(value, nn.Module):  # The package `kernels` makes some of transformers' functions modules.
        return _package(getattr(type(value).forward, "__globals__", {}).get("__name__", "")) == "kernels"
    if not is_of_a_library(value) or getattr(value, "__name__", None) != name:
        return False
    if isinstance(owner, type) and inspect.isfunction(value):
        return any(value.__qualname__.endswith(f"{base.__name__}.{name}") for base in owner.__mro__)
    return True


def is_of_a_library(value: Any) -> bool:
    """A wrapper copies `__module__`, but not `__globals__`."""
    value = getattr(value, "__func__", value)
    if inspect.isfunction(value):
        package = _package(value.__globals__.get("__name__", ""))
        # A vendor's plugin wraps PyTorch's functions to bring in its device.
        if package not in _LIBRARIES and package != active_backend().plugin:
            return False
    elif not (inspect.isroutine(value) or _package(type(value).__module__) == "torch"):
        return False
    return not hasattr(value, "__wrapped__") or is_of_a_library(value.__wrapped__)


def _package(module: str) -> str:
    return module.partition(".")[0]
