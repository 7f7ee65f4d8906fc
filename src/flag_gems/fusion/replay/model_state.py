"""All that a graph of a whole model bakes in. Dynamo's guards cover only its layers, and are not run."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from flag_gems.fusion import bypass, swaps
from flag_gems.fusion.replay import state
from flag_gems.fusion.transformers import adapter
from flag_gems.fusion.vetting import is_within
from flag_gems.ops.linear.bitsandbytes import FourBit, format_of

_KNOWN_CODE = ("torch", "transformers", "peft", "kernels", "flag_gems")
_PLAIN = frozenset([bool, int, float, str, type(None), torch.dtype, torch.device])
_IGNORED = frozenset(
    ["_compiled_call_impl", "__call__", "prepare_inputs_for_generation", "generation_config", *bypass.HOOKS]
).union(adapter.SET_BY_TRAINERS)
"""Set and unset around each generation, or asked of `bypass`."""


def is_known(value: nn.Module) -> bool:
    return is_within(type(value).__module__, _KNOWN_CODE) or format_of(value) is FourBit


def _quantised_state(modules: Iterable[nn.Module]) -> list[Any]:
    return [
        x
        for each in modules
        if not each._modules and format_of(each) is FourBit
        for x in FourBit.state_of(each)
    ]


def why_not_skipped(model: nn.Module) -> str | None:
    """Why the model's Python must run for each token."""
    kinds: dict[type[nn.Module], None] = {}
    for name, module in model.named_modules():
        watched = bypass.why_watched(module, adapter.is_idle_hook, adapter.has_a_trainers_forward(module))
        if reason := watched if is_known(module) else "is of a class that we do not know":
            return f"its {name or type(module).__name__} {reason}"
        kinds[type(module)] = None
    for kind in (x for x in kinds if is_within(x.__module__, ("peft",))):
        if not is_within(swaps.original(kind.forward).__globals__["__name__"], _KNOWN_CODE):
            return f"{kind.__name__}.forward is patched"
    stock = [
        x
        for x in kinds
        if is_within(x.__module__, ("torch", "transformers")) and x.forward is not nn.Module.forward
    ]
    return bypass.why_not_anywhere() or bypass.why_not([*stock, adapter.SDPA])


def fingerprint(model: nn.Module) -> list[Any]:
    """Equal ones mean the same code on the same addresses. The weights' values may differ."""
    configs: dict[int, Any] = {}

    def frozen(value: Any) -> Any:
        if isinstance(value, Tensor):
            return (
                value.data_ptr(),
                value.shape,
                value.dtype,
                value.is_cpu and not value.ndim and value.item(),
            )
        if isinstance(value, dict):
            return (
                [(k, x if type(x) in _PLAIN else frozen(x)) for k, x in value.items() if k not in _IGNORED]
                if value
                else ()
            )
        if isinstance(value, list | tuple | set):
            return [x if type(x) in _PLAIN else frozen(x) for x in value]
        if hasattr(type(value), "model_type") and id(value) not in configs:
            configs[id(value)] = ()
            return frozen(vars(value))
        return id(getattr(value, "__func__", value))

    device = next(model.parameters()).device.type
    modes = (
        torch.is_autocast_enabled(device),
        torch.get_autocast_dtype(device),
        torch.get_float32_matmul_precision(),
    )
    attributes = [(type(x), frozen(vars(x))) for x in model.modules()]
    return [modes, state.kernel_choices(), attributes, frozen(_quantised_state(model.modules()))]


def bindings(modules: list[nn.Module]) -> list[Any]:
    """Cheap enough for each token: it shows an attribute that was set, a weight moved, and a hook added."""
    addresses = [x.data_ptr() for module in modules for x in module._parameters.values() if x is not None]
    return [RemovableHandle.next_id, addresses, *(tuple(map(id, vars(x).values())) for x in modules)]
