"""The ops' public functions, under FlagGems' path. Importing this also defines `torch.ops.flag_gems`."""

from flag_gems.ops import public_functions

globals().update(public_functions())
__all__ = sorted(public_functions())
