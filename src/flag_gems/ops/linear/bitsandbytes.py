"""bitsandbytes' frozen layers. Backward multiplies the dequantised weight; forward is mostly their own."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.ops.linear.dense import DENSE, Dequantized
from flag_gems.ops.linear.formats import as_rows
from flag_gems.ops.linear.ops import is_offered
from flag_gems.runtime import policy

_HOME = "bitsandbytes.nn.modules"


class Frozen(Dequantized):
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
        self._keep_weight()
        return y

    def forward_with_adapter(
        self, prepared: Tensor, weight: None, bias: Tensor | None, hidden: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        if not (is_offered(prepared, up.dtype) and self._only_dequantizes(prepared, up)):
            return super().forward_with_adapter(prepared, weight, bias, hidden, up, scale)
        self._keep_weight()
        x, matrix = prepared.to(up.dtype), self.dequantize(None, up.dtype)
        return DENSE.forward_with_adapter(x, matrix, None, hidden, up, scale).to(prepared.dtype)

    def _only_dequantizes(self, x: Tensor, up: Tensor) -> bool:
        """Whether the module's own pass would do just that, and multiply in the adapter's dtype."""
        module, rows = self._module, as_rows(x).shape[0]
        state = getattr(module.weight, "quant_state", None)
        if state is None or not module.compute_type_is_set or module.bias is not None:
            return False
        is_alike = (module.compute_dtype or x.dtype) == up.dtype and state.shape == (up.shape[0], x.shape[-1])
        return is_alike and rows > policy.MOST_ROWS_FOR_4BIT_KERNELS

    def _keep_weight(self) -> None:
        """FSDP and offloading replace the module's once the layer has returned."""
        self._codes, self._state = self._module.weight.view(-1, 1), self._module.weight.quant_state
        self._compute_dtype: torch.dtype | None = self._module.compute_dtype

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
