"""Mixtures of experts: the router, and the experts' MLPs on the grouped GEMM."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
