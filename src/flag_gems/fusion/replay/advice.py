"""While replay is off, a script's first layer calls are timed, so that `report()` can suggest it."""

from collections.abc import Callable

from torch import Tensor

from flag_gems.fusion.replay import state
from flag_gems.fusion.replay.pace import Pace
from flag_gems.fusion.replay.recorder import Results
from flag_gems.runtime import stats

_MOST_TIMED = 64

calls_left = _MOST_TIMED
_paces: dict[tuple[str, int], Pace] = {}
"""By the layer's class and its input's size."""


def timed(kind: str, x: Tensor, call: Callable[[], Results]) -> Results:
    global calls_left
    calls_left -= 1
    if state.is_on or state.why_unsupported() or type(x) is not Tensor or state.recorder.is_recording():
        return call()
    return _paces.setdefault((kind, x.numel()), Pace()).run(x.numel(), x.device, call)


def is_host_bound() -> bool:
    return not state.is_on and any(pace.why_not(size) is None for (_, size), pace in _paces.items())


def _reset() -> None:
    global calls_left
    calls_left = _MOST_TIMED
    _paces.clear()


stats.on_reset.append(_reset)
