"""What can be told of a module without running it."""

import inspect
import itertools
import types
import weakref
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, fx, nn

from flag_gems.fusion import bypass, swaps

_ENTRIES = ("__call__", "_call_impl", "forward", "__getattr__")
_ALIASES = {"__pos__": "positive", "__itruediv__": "__idiv__"}
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def is_stock(kind: type) -> bool:
    return kind.__module__.startswith("torch.")


def has_own_code(module: nn.Module) -> bool:
    """PyTorch's layers are one op each, and the package `kernels` tells its wrappers by their `forward`."""
    if isinstance(module, fx.GraphModule):  # What a compiler or an exporter made is not ours to change.
        return False
    forward = inspect.unwrap(next(vars(x)["forward"] for x in type(module).__mro__ if "forward" in vars(x)))
    return inspect.isfunction(forward) and not forward.__globals__.get("__name__", "").startswith(
        ("torch.", "kernels.")
    )


def holds_layers(module: nn.Module) -> bool:
    """Such a module is not captured whole: its layers are, and they share one graph."""
    if hasattr(type(module), "get_output_embeddings"):
        return True
    for inner in module.modules():
        if isinstance(inner, _LISTS):
            parents = [child for child in inner.children() if child._modules]
            if len(set(map(type, parents))) < len(parents):
                return True
            if any(grandchild._modules for child in parents for grandchild in child.children()):
                return True
    return False


def signature(module: nn.Module) -> object:
    """Layers that differ in this get graphs of their own, in which their widths are constants."""
    flags = [
        x
        for inner in module.modules()
        for name, x in vars(inner).items()
        if type(x) is bool and name != "training"
    ]
    shapes = [tuple(x.shape) for x in module.parameters() if not nn.parameter.is_lazy(x)]
    called = [
        getattr(swaps.original(x), "__code__", x) for inner in module.modules() for x in _called_by(inner)
    ]
    kinds = map(_weakly, (*map(type, module.modules()), *called))
    return *kinds, *flags, *shapes


def _weakly(definition: Any) -> Any:
    """A parametrized module has a class of its own, which holds it."""
    return weakref.ref(definition) if isinstance(definition, type) else definition


def why_not_capturable(module: nn.Module) -> str | None:
    """Its children are then tried, each by itself."""
    for name, inner in module.named_modules():
        if name and (bypass.is_compiled(inner) or hasattr(inner, "_torchdynamo_orig_callable")):
            return f"its {name} is compiled"
        if hasattr(vars(inner).get("forward"), "is_lent"):
            return f"its {name} is fused with the loss"
    return None


class Methods:
    """Those of a layer's classes and of `Tensor`, which a script may patch and Dynamo does not always guard.

    It holds no class and no function alive, since either may hold the layer.
    """

    def __init__(self, module: nn.Module, of_tensors: Collection[str]) -> None:
        parts = {
            x for inner in module.modules() for x in (type(inner), *_called_by(inner)) if isinstance(x, type)
        }
        own = {
            (kind, name)
            for kind in parts
            for base in kind.__mro__[:-1]
            for name, value in vars(base).items()
            if inspect.isfunction(value) and (name in _ENTRIES or not is_stock(base))
        }
        places = [*own, *((Tensor, name) for name in of_tensors)]
        self._kinds, self._names = [weakref.proxy(kind) for kind, _ in places], [name for _, name in places]
        self._of_tensors, self._ids = of_tensors, self._now()
        # An address must not pass for the next object that gets it.
        watched = (x for kind, name in own for x in (kind, getattr(kind, name)))
        self._freed: list[object] = []
        self._watched = [
            weakref.ref(x, self._freed.append) for x in watched if isinstance(x, type | types.FunctionType)
        ]
        self._stock = [getattr(Tensor, name, None) for name in of_tensors]

    def _now(self) -> list[int]:
        return list(map(id, map(getattr, self._kinds, self._names, itertools.repeat(None))))

    def are_unchanged(self) -> bool:
        return not self._freed and self._now() == self._ids

    def why_not_stock(self) -> str | None:
        """A pattern reads a method by its name."""
        for name, method in zip(self._of_tensors, self._stock, strict=True):
            is_python = inspect.isfunction(method) and method.__globals__["__name__"].startswith("torch.")
            is_native = getattr(method, "__name__", None) in (name, name.strip("_"), _ALIASES.get(name))
            if not (method is None or is_python or (is_native and inspect.ismethoddescriptor(method))):
                return f"Tensor.{name} is patched"
        return None


def mentions(module: nn.Module, names: frozenset[str]) -> bool:
    """Whether code that it can reach has one of these names. Most that has none computes none."""
    definitions: Iterator[Any] = (x for inner in module.modules() for x in (type(inner), *_called_by(inner)))
    return not all(_names_in(x).isdisjoint(names) for x in definitions)


def calls_any(module: nn.Module, names: frozenset[str]) -> bool:
    """As `mentions`, of its own code and not its children's."""
    return not _names_in(type(module)).isdisjoint(names)


def _called_by(module: nn.Module) -> list[Any]:
    """The functions and callable objects among its attributes, such as an activation."""
    values = (x for name, x in vars(module).items() if name != bypass.CALL_SLOT)
    return [_definition(x) for x in values if callable(x) and not isinstance(x, type)]


def _definition(value: Any) -> Any:
    """A function or a class, which holds no module."""
    value = getattr(value, "func", value)
    value = getattr(value, "__func__", value)
    return value if inspect.isroutine(value) else type(value)


_names: weakref.WeakKeyDictionary[Any, frozenset[str]] = weakref.WeakKeyDictionary()


def _names_in(definition: Any) -> frozenset[str]:
    if not isinstance(definition, type | types.FunctionType):
        return frozenset([getattr(definition, "__name__", "")])
    if definition not in _names:
        _names[definition] = _read_names(definition)
    return _names[definition]


def _read_names(definition: Any) -> frozenset[str]:
    names: set[str] = set()
    seen, pending = set(), [definition]
    if isinstance(definition, type):
        entries = ("forward", "_apply_gate") if issubclass(definition, nn.Module) else ("__call__",)
        pending = [vars(base).get(name) for base in definition.__mro__ for name in entries]
    while pending:
        function = pending.pop()
        function = getattr(function, "__func__", function)
        names.add(getattr(function, "__name__", ""))
        if (
            not inspect.isfunction(function)
            or function in seen
            or function.__module__ == "torch.nn.functional"
        ):
            continue
        seen.add(function)
        own = {name for code in _codes(function.__code__) for name in code.co_names}
        names |= own
        libraries = [
            x for name in own if inspect.ismodule(x := function.__globals__.get(name)) and not _is_torch(x)
        ]
        found = [
            vars(home).get(name)
            for home in (*libraries, *getattr(definition, "__mro__", ())[:-2])
            for name in own
        ]
        found += [function.__globals__.get(name) for name in own]
        found += [getattr(function, "__wrapped__", None), *_closed_over(function)]
        found += [x for table in found if type(table) is dict for x in table.values()]
        pending += [x for x in found if inspect.isroutine(x)]
    return frozenset(names)


def _is_torch(module: types.ModuleType) -> bool:
    return module.__name__.partition(".")[0] == "torch"


def _closed_over(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        if cell != types.CellType():
            yield cell.cell_contents


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)
