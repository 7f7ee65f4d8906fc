"""Lets a model's own `forward` run, while its output layer's result waits to see what is done with it."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only


class Postponed:
    """Stands for a tensor. A subclass takes over the one use that it can fuse; any other gets the tensor."""

    def value(self) -> Tensor:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Postponed, lambda x: x.value(), (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_value(operation: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: operation(other, self.value())
    return lambda self, *others: operation(self.value(), *others)


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    setattr(Postponed, f"__r{_name}__", _on_value(getattr(operator, _name), reflected=True))
    setattr(Postponed, f"__{_name}__", _on_value(getattr(operator, _name)))
for _name in ("getitem", "setitem", "neg", "lt", "le", "gt", "ge"):
    setattr(Postponed, f"__{_name}__", _on_value(getattr(operator, _name)))
