"""Mixtures of experts: the router, and the experts' MLPs on the grouped GEMM."""

from flag_gems.ops.on_demand import kernel_modules

__getattr__ = kernel_modules(__name__)
