"""The ops' public functions, under FlagGems' path. Importing this also defines `torch.ops.flag_gems`."""

from typing import Any

from flag_gems.absent import refuse_name
from flag_gems.ops import function_named, public_functions

globals().update(public_functions())
__all__ = sorted(public_functions())


def __getattr__(name: str) -> Any:
    return function_named(name) or refuse_name(__name__, name)
