"""What an op of your own is written with. See docs/authoring.md."""

from flag_gems.runtime.context import Context
from flag_gems.runtime.math_library import libdevice
from flag_gems.runtime.packs.operator import Operator
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.elementwise import elementwise_operands
from flag_gems.templates.gemm_kernels import dot
from flag_gems.templates.mapping import contiguous
from flag_gems.templates.sizes import FLOATS, ceil_div, power_of_two

__all__ = [
    "FLOATS",
    "Case",
    "Context",
    "Operator",
    "TensorSpec",
    "ceil_div",
    "contiguous",
    "dot",
    "elementwise_operands",
    "libdevice",
    "power_of_two",
    "require",
]
