"""What we replace in other libraries, besides layers. `enable()` and `patch()` both go by this list."""

import sys
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from torch import nn

from flag_gems.fusion import adam, choices, linear_loss, swaps
from flag_gems.fusion.transformers import attention, experts, loss_fusion

REPLAY = "replay"
"""Selected as an op is, by `enable(replay=True)`. `patch()` alone does not replay."""


class Integration(NamedTuple):
    op: str
    """Its name in a selection."""
    at_start: Callable[[], None] = lambda: None
    """Installs what cannot wait for a model's first call. `patch()` does not call it."""
    swaps_for: Callable[[nn.Module], Iterable[swaps.Swap]] = lambda model: ()
    """What a model needs. Each must leave alone a module that is neither patched nor under `enable()`."""


def _install_decoding() -> None:
    if "transformers" in sys.modules:
        from flag_gems.fusion.replay import decoding

        decoding.install()


def _decoding_for(model: nn.Module) -> tuple[()]:
    """transformers may have been imported since the start."""
    _install_decoding()
    return ()


INTEGRATIONS = (
    Integration("attention", swaps_for=attention.swaps_for),
    Integration("attention", swaps_for=loss_fusion.swaps_for_padding),
    Integration(experts.OP, swaps_for=experts.swaps_for),
    # A trainer may bind a model's `forward` before its first call.
    Integration("cross_entropy", loss_fusion.install_on_loaded_models, loss_fusion.swaps_for),
    Integration("cross_entropy", linear_loss.install),
    Integration(choices.OPTIMIZER, adam.install),
    Integration(REPLAY, _install_decoding, _decoding_for),
)


def start(ops: Collection[str]) -> None:
    for integration in INTEGRATIONS:
        if integration.op in ops:
            integration.at_start()


def install_for(model: nn.Module, ops: Collection[str], pinned: bool) -> None:
    """What is `pinned` outlives `disable()`."""
    for integration in INTEGRATIONS:
        if integration.op in ops:
            for swap in integration.swaps_for(model):
                swap.pinned |= pinned
                swap.install()
