"""What the families share: map, reduce, rows and GEMM. It declares no op."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
