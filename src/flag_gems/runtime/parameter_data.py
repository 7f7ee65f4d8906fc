"""Tells those who rely on a parameter's values before the script takes or sets its `.data`.

A write through `.data`, as PEFT's merging makes, does not show in the parameter's version.
"""

import weakref
from typing import Any, Protocol

from torch import Tensor, nn

_STOCK: Any = Tensor.data


class Watcher(Protocol):
    def before_data_is_used(self, parameter: nn.Parameter) -> None: ...


_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


def watch(watcher: Watcher) -> None:
    """For as long as it lives."""
    _watchers.add(watcher)
    if "data" not in vars(nn.Parameter):
        nn.Parameter.data = _WATCHED  # type: ignore[assignment]


def unwatch(watcher: Watcher) -> None:
    _watchers.discard(watcher)


def restore_if_unwatched() -> None:
    if not _watchers and vars(nn.Parameter).get("data") is _WATCHED:
        del nn.Parameter.data


def _tell(parameter: nn.Parameter) -> None:
    for watcher in list(_watchers) if _watchers else ():
        watcher.before_data_is_used(parameter)


def _get(parameter: nn.Parameter) -> Tensor:
    _tell(parameter)
    return _STOCK.__get__(parameter)


def _set(parameter: nn.Parameter, data: Tensor) -> None:
    _tell(parameter)
    _STOCK.__set__(parameter, data)


_WATCHED = property(_get, _set)
