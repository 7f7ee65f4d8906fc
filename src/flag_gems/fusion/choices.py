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

selected: frozenset[str] = frozenset()
"""The ops that `enable()` gives to every model."""
fused_loss: bool | None = None
"""What `enable()` was given."""


def ops_for(layer: nn.Module) -> frozenset[str]:
    return OPS if MARK in layer.__dict__ else selected


def current_policy() -> policy.Policy:
    """With `patch` alone nobody has chosen one, and the default holds."""
    return calls.settings if selected else policy.default(active_backend())


def check_fused_loss(fused_loss: object) -> None:
    if fused_loss is not None and not isinstance(fused_loss, bool):
        raise ValueError(f"fused_loss is {fused_loss!r}; it must be None, True or False")
