"""The gate of SwiGLU and GeGLU: activation(gate) * up, in one pass each way."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
