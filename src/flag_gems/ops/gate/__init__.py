"""The gate of SwiGLU and GeGLU: activation(gate) * up, in one pass each way."""

from flag_gems.ops.on_demand import kernel_modules

__getattr__ = kernel_modules(__name__)
