"""FP8 and INT8: quantising, and scaled matmuls on the GEMM template."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
