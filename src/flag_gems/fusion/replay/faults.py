"""A graph's first replay is compared with the eager call. One that differs, or fails, is never replayed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flag_gems.fusion import trial
from flag_gems.fusion.replay import state
from flag_gems.runtime import calls
from flag_gems.runtime.engine import uses_tf32


class Differs(Exception):
    pass


def require_same(
    got: Sequence[Tensor | None], wanted: Sequence[Tensor | None], rounds_anew: bool = False
) -> None:
    """With `rounds_anew`, other kernels gave the two, and FP8 has rounded their results."""
    floats = [x for x in wanted if x is not None and x.is_floating_point()]
    is_rough = uses_tf32() or torch.is_autocast_enabled() or any(x.dtype.itemsize < 4 for x in floats)
    if difference := trial.difference(
        list(got), list(wanted), is_rough, is_in_order=True, is_fp8=rounds_anew
    ):
        raise Differs(f"its first replay is not its eager call: {difference}")


def explain(kind: str, error: Exception) -> str:
    """The reason for `report()`. A fault that may be ours is also warned of, or raised under `strict`."""
    if isinstance(error, calls.FallbackError):
        raise error
    if isinstance(error, torch.OutOfMemoryError):
        state.halt(state.EXHAUSTED)
        return state.EXHAUSTED
    message = str(error).strip().partition("\n")[0]
    if isinstance(error, RuntimeError) and "captur" in message:
        return "it exchanges data with the host, which a graph cannot record"
    calls.turn_off(f"the replay of {kind}", error)
    return message if isinstance(error, Differs) else f"recording it raised {type(error).__name__}: {message}"
