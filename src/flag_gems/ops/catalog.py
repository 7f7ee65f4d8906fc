"""Every op, the packs' included."""

from flag_gems.ops import public_functions
from flag_gems.runtime.packs.loading import load_packs
from flag_gems.runtime.registry import OPS

public_functions()
load_packs()

__all__ = ["OPS"]
