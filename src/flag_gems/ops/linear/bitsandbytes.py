"""bitsandbytes' frozen layers. The forward pass is their own; backward multiplies the dequantised weight."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.ops.linear.formats import Format

_HOME = "bitsandbytes.nn.modules"


class Frozen(Format):
    """Serves one call of one module, which holds the weight and the bias."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def linear(self, x: Tensor, weight: None, bias: Tensor | None) -> Tensor:
        return self._module.forward(x)

    def autocast(self, x: Tensor) -> Tensor:
        return x

    def prepare(self, x: Tensor) -> Tensor:
        # On the CPU, an input with no gradient makes them repack the weight in a form that has no backward.
        return x.detach().requires_grad_()

    def forward(self, prepared: Tensor, weight: None, bias: Tensor | None) -> Tensor:
        return self._module.forward(prepared)


class FourBit(Frozen):
    @staticmethod
    def state_of(module: Any) -> list[Any]:
        """The tensors and constants that its kernels are given."""
        found, scales = [module.weight, module.bias, module.compute_dtype], module.weight.quant_state
        while scales is not None:  # The scales may be quantised in turn.
            found += [x for name, x in vars(scales).items() if name != "state2"]
            scales = scales.state2
        return found

    def forward(self, prepared: Tensor, weight: None, bias: Tensor | None) -> Tensor:
        y = self._module.forward(prepared)
        # FSDP and offloading replace the module's weight once the layer has returned.
        self._codes, self._state = self._module.weight.view(-1, 1), self._module.weight.quant_state
        self._compute_dtype: torch.dtype | None = self._module.compute_dtype
        return y

    def grad_dtype(self, of_input: torch.dtype) -> torch.dtype:
        return self._compute_dtype or of_input

    def dequantize(self, weight: None, dtype: torch.dtype) -> Tensor:
        return sys.modules["bitsandbytes.functional"].dequantize_4bit(self._codes, self._state).to(dtype)


class EightBit(Frozen):
    def dequantize(self, weight: None, dtype: torch.dtype) -> Tensor:
        state = self._module.state
        return state.CB.to(dtype, copy=True).mul_(state.SCB.unsqueeze(1).mul(1 / 127))


_FORMATS: dict[str, type[Frozen]] = {"Linear4bit.forward": FourBit, "Linear8bitLt.forward": EightBit}


def format_of(module: nn.Module) -> type[Frozen] | None:
    """None unless the module runs bitsandbytes' own code, and nothing in it learns."""
    forward: Any = type(module).forward
    if getattr(forward, "__globals__", {}).get("__name__") != _HOME:
        return None
    if any(x is not None and x.requires_grad for x in module._parameters.values()):
        return None
    state = getattr(module._parameters.get("weight"), "quant_state", None)
    return None if getattr(state, "packing_format_for_cpu", False) else _FORMATS.get(forward.__qualname__)
