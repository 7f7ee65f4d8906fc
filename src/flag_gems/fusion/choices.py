"""What `enable()` and `patch()` have asked to be fused."""

from torch import nn

from flag_gems.backends import active_backend
from flag_gems.runtime import calls, policy

OPS = frozenset(
    {"attention", "clamped_gated", "cross_entropy", "fused_experts", "gated", "gated_gemm", "gelu", "gemm"}
    | {"native_layer_norm", "rms_norm", "rope", "skip_layer_norm"}
)
OPTIMIZER = "adam_step"
"""Selected as those are, though it needs no layer."""
MARK = "_flag_gems_patch"
"""An attribute of the layers that `patch(model)` chose. It holds that call's `fused_loss`."""
UNPAD_MARK = "_flag_gems_unpad"
"""Beside it, that call's `unpad`."""

selected: frozenset[str] = frozenset()
"""The ops that `enable()` gives to every model."""
fused_loss: bool | None = None
unpad: bool | None = None
"""What `enable()` was given."""


def ops_for(layer: nn.Module) -> frozenset[str]:
    return OPS if MARK in layer.__dict__ else selected


def current_policy() -> policy.Policy:
    """With `patch` alone nobody has chosen one, and the default holds."""
    return calls.settings if selected else policy.default(active_backend())


def check(**switches: object) -> None:
    for name, value in switches.items():
        if value is not None and not isinstance(value, bool):
            raise ValueError(f"{name} is {value!r}; it must be None, True or False")
