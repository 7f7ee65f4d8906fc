"""`flag_gems.enable` and `flag_gems.tune`. They join the tuner to dispatch, and load it when it is needed."""

import functools
import logging
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from flag_gems.dispatch import activation, between_steps
from flag_gems.dispatch.selection import Selection

if TYPE_CHECKING:
    from flag_gems.toolkit.tune.script_tuner import ScriptTuner

DEFAULT_BUDGET = 60


def enable(
    lib: torch.library.Library | None = None,
    unused: Selection = None,
    registrar: Any = None,
    record: bool = False,
    once: bool = False,
    path: activation.LogPath = None,
    *,
    policy: str | None = None,
    strict: bool = False,
    models: bool = True,
    fused_loss: bool | None = None,
    replay: bool | None = None,
    unpad: bool | None = None,
    precision: str | None = None,
    tune: bool | float = False,
) -> None:
    """Sends every op that we have, except those in `unused`, to Triton. A second call replaces the first.

    Under `policy="auto"`, calls that PyTorch may run faster stay with it; "triton" takes all that it can.
    `strict` raises where a call would fall back. `models=False` leaves other libraries' code alone.
    With `fused_loss=True` a model in training returns no logits, and with False its loss is not fused.
    `replay` runs layers and `generate()` from CUDA graphs where the host bounds them; "auto" does on NVIDIA.
    `unpad=True` says that the script uses no masked position, so padding is skipped without `labels=` too.
    `precision="fp8"` multiplies the layers' weights in FP8, which changes the numbers.
    `tune` measures the script's calls after its optimizer's steps, for 60 seconds in all or as many as given.
    """
    patches = activation.request(
        unused, None, record, once, path, policy, strict, models, fused_loss, replay, unpad, precision
    )
    if tune is not False:
        budget = DEFAULT_BUDGET if tune is True else _seconds("tune", tune)
        patches = replace(patches, after_step=functools.partial(_after_step, budget))
    activation.replace_current(patches, lib, registrar)


def tune(budget: float = DEFAULT_BUDGET) -> None:
    """Measures the calls made so far, for at most about `budget` seconds. Call it between steps."""
    budget = _seconds("budget", budget)
    if reason := between_steps.obstacle():
        logging.getLogger("flag_gems").warning("flag_gems.tune() measures nothing %s.", reason)
        return
    _tuner().run(budget)


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= math.inf:
        raise ValueError(f"{name} is {value!r}; it must be a number of seconds above 0")
    return value


@functools.cache
def _tuner() -> "ScriptTuner":
    from flag_gems.toolkit.tune.script_tuner import ScriptTuner

    return ScriptTuner()


def _after_step(budget: float) -> None:
    tuner = _tuner()
    if tuner.spent < budget:
        tuner.run(budget - tuner.spent)
