"""The error for a name that a FlagGems caller asks for and we lack."""

import dis
import sys
from typing import NoReturn


def refuse_name(module: str, name: str) -> NoReturn:
    """For a module's `__getattr__` to call."""
    message = f"module {module!r} has no attribute {name!r}. docs/flaggems.md says what we lack of FlagGems"
    # `from module import name` drops an AttributeError's text, and `hasattr` lets an ImportError through.
    asker = sys._getframe(1).f_back
    importing = asker is not None and dis.opname[asker.f_code.co_code[asker.f_lasti]] == "IMPORT_FROM"
    # In a circular import, an AttributeError is what sends Python to the half-run submodule.
    if importing and f"{module}.{name}" not in sys.modules:
        raise ImportError(message, name=module)
    raise AttributeError(message)
