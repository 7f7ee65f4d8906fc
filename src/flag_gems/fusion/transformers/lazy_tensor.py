"""A tensor that is computed when it is first read."""

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.runtime.torch_adapter import (
    disable_autocast,
    disabled_torch_function,
    make_wrapper_subclass,
    return_and_correct_aliasing,
    tree_map_only,
)

aten = torch.ops.aten
_DDP = torch.nn.parallel.DistributedDataParallel.__module__


class _Memory:
    """Shared by a lazy tensor and its aliases."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self.compute: Callable[[], Tensor] | None = compute
        self._value: Any = None

    def read(self) -> Tensor:
        if self.compute is not None:
            with torch.inference_mode(False), torch.no_grad(), disable_autocast():
                self._value = self.compute()
            self.compute = None
        return self._value


class LazyTensor(Tensor):
    """It lies below autograd, so hooks, DDP and FSDP treat it as any other tensor."""

    _memory: _Memory

    @staticmethod
    def __new__(
        cls, compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Any:
        """`compute` must give a new tensor each time."""
        self = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self._memory = _Memory(compute)
        return self

    __torch_function__ = disabled_torch_function

    @property
    def is_read(self) -> bool:
        return self._memory.compute is None

    def plain(self) -> Tensor:
        return self._memory.read()

    def plain_for_now(self) -> Tensor:
        """If it has not been read, it stays so, and holds no memory."""
        return copy.copy(self._memory).read()

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, x = kwargs or {}, args[0]
        compute = x._memory.compute if isinstance(x, LazyTensor) else None
        if compute and function is aten.detach.default:
            alias = LazyTensor(compute, x.shape, x.dtype, x.device)
            alias._memory = x._memory
            return alias
        # accelerate casts every output to fp32 and moves it to the input's device, even if nobody reads it.
        if compute and function is aten._to_copy.default and _stays_on_its_kind_of_device(x, kwargs):
            dtype, device = kwargs.get("dtype") or x.dtype, kwargs.get("device") or x.device
            return LazyTensor(lambda: compute().to(device, dtype), x.shape, dtype, device)
        plain_args, plain_kwargs = tree_map_only(LazyTensor, LazyTensor.plain, (args, kwargs))
        result = function(*plain_args, **plain_kwargs)
        if torch.Tag.inplace_view in function.tags:
            return return_and_correct_aliasing(function, args, kwargs, x)
        return result

    def clone(self, **options: Any) -> Tensor:
        """A script's clone is an ordinary tensor. DDP clones every output, even if nobody reads it."""
        if (compute := self._memory.compute) and sys._getframe(1).f_globals.get("__name__") == _DDP:
            return LazyTensor(compute, self.shape, self.dtype, self.device)
        return super().clone(**options)

    @property
    def data(self) -> Tensor:
        return self.plain().data if self.is_read else Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        value = value.plain() if isinstance(value, LazyTensor) else value.detach()
        layout: Any = {"dtype": value.dtype, "device": value.device, "storage_offset": value.storage_offset()}
        wrapper = make_wrapper_subclass(LazyTensor, value.shape, value.stride(), **layout)
        Tensor.data.__set__(self, wrapper)  # type: ignore[attr-defined]
        self._memory = _Memory(lambda: value)
        self._memory.read()

    def _as_plain(self) -> Tensor:
        return self.plain().detach().requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._as_plain())

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self._as_plain(), memo)


def _stays_on_its_kind_of_device(x: Tensor, options: dict[str, Any]) -> bool:
    device = options.get("device") or x.device
    keeps_layout = options.get("memory_format") in (None, torch.preserve_format)
    is_named = device == x.device or (device.type == x.device.type and device.index is not None)
    return is_named and keeps_layout and not options.get("pin_memory")


def gather(original: Callable[..., Tensor], tensors: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """Stands in for `torch.nn.parallel.comm.gather`, by which `DataParallel` joins its replicas' outputs."""
    is_data_parallels = len(args) == 2 and type(args[1]) is int and not (kwargs or torch.is_grad_enabled())
    if not (is_data_parallels and all(isinstance(x, LazyTensor) and not x.is_read for x in tensors)):
        return original(tensors, *args, **kwargs)
    (dim, index), first, parts = args, tensors[0], [x._memory.compute for x in tensors]
    shape = torch.cat([torch.empty(x.shape, device="meta") for x in tensors], dim).shape
    device = torch.device(first.device.type, index) if index >= 0 else torch.device("cpu")
    return LazyTensor(lambda: original([compute() for compute in parts], *args), shape, first.dtype, device)


def _reading_memory(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._as_plain(), name)(*args, **kwargs)


# These reach for the memory without going through the dispatcher.
for _name in ("__array__", "__dlpack__", "__reduce_ex__", "data_ptr", "numpy", "tolist", "untyped_storage"):
    setattr(LazyTensor, _name, _reading_memory(_name))
