"""Linear layers: how a weight is stored and multiplied, LoRA adapters, and the backward pass of them all."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
