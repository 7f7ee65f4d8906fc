"""What `enable()` and `patch()` have asked to be fused."""

import torch
from torch import nn

from flag_gems.backends import active_backend, device_module
from flag_gems.runtime import calls, policy
from flag_gems.runtime.engine import current_engine

OPS = frozenset(
    {"attention", "clamped_gated", "cross_entropy", "fused_experts", "gated", "gated_gemm", "gelu", "gemm"}
    | {"native_layer_norm", "rms_norm", "rope", "skip_layer_norm"}
)
OPTIMIZER = "adam_step"
"""Selected as those are, though it needs no layer."""
FP8 = "fp8"
"""Joins the selection under `precision="fp8"`."""
_WITH_FP8 = OPS | {FP8}
MARK = "_flag_gems_patch"
"""An attribute of the layers that `patch(model)` chose. It holds that call's `fused_loss`."""
UNPAD_MARK = "_flag_gems_unpad"
"""Beside it, that call's `unpad`."""
PRECISION_MARK = "_flag_gems_precision"
"""And its `precision`."""

selected: frozenset[str] = frozenset()
"""The ops that `enable()` gives to every model."""
fused_loss: bool | None = None
unpad: bool | None = None
"""What `enable()` was given."""


def ops_for(layer: nn.Module) -> frozenset[str]:
    if MARK not in layer.__dict__:
        return selected
    return _WITH_FP8 if FP8 in selected or layer.__dict__.get(PRECISION_MARK) else OPS


def current_policy() -> policy.Policy:
    """With `patch` alone nobody has chosen one, and the default holds."""
    return calls.settings if selected else policy.default(active_backend())


def check_precision(precision: object) -> None:
    if precision not in (None, FP8):
        raise ValueError(f"precision is {precision!r}; it must be None or 'fp8'")
    if precision:
        backend = active_backend()
        index = 0 if backend.interpreted else device_module(backend).current_device()
        target = current_engine().executor.target(torch.device(backend.device, index))
        if "float8_e4m3fn" not in target.dtypes:
            raise RuntimeError(
                f'precision="fp8" needs a chip that multiplies float8_e4m3fn, as NVIDIA\'s do from sm_89 on; '
                f"{target.name} does not"
            )


def check(**switches: object) -> None:
    for name, value in switches.items():
        if value is not None and not isinstance(value, bool):
            raise ValueError(f"{name} is {value!r}; it must be None, True or False")
