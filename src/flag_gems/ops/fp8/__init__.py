"""`precision="fp8"`: linear layers and experts in E4M3, and the norms and gates that write it for them."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
