"""The rules, in the order in which they are tried on a class."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from flag_gems.integrations.layer_fusions import gelu_fusion, norm_fusion
from flag_gems.integrations.loss_fusion import loss_fusion
from flag_gems.integrations.site_fusions import gate_fusion, residual_fusion
from flag_gems.integrations.swaps import Fusion

_EXPERTS_GATE = "_apply_gate"
"""Where transformers' mixtures of experts keep their activation."""


def fusions_of(owner: type) -> Iterator[Fusion]:
    """Those of the methods that this class defines itself."""
    if not issubclass(owner, nn.Module) or owner.__module__.startswith("torch."):
        return
    forward, gate = (inspect.unwrap(vars(owner).get(name, object)) for name in ("forward", _EXPERTS_GATE))
    if inspect.isfunction(gate) and (fusion := gate_fusion(owner, _EXPERTS_GATE, gate)):
        yield fusion
    if inspect.isfunction(forward) and (fusion := _of_forward(owner, forward)):
        yield fusion


def _of_forward(owner: type, forward: Callable[..., Any]) -> Fusion | None:
    fusion = (
        loss_fusion(owner, forward)
        or gate_fusion(owner, "forward", forward)
        or residual_fusion(owner, forward)
    )
    if fusion is None and len(inspect.signature(forward).parameters) == 2:
        return norm_fusion(owner, forward) or gelu_fusion(owner, forward)
    return fusion
