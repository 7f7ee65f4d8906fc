"""The shape class of a call whose planner has no variants, and so names none."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from flag_gems.runtime.registry import Op, Planner
from flag_gems.runtime.specs import ScalarSpec, TensorSpec

_LONGEST_LISTED = 4
_signature = functools.lru_cache(inspect.signature)


def general_class(
    op: Op, planner: Planner, args: Sequence[Any], kwargs: Mapping[str, Any], launches: int
) -> str:
    """Dtypes, layouts, options and sizes up to a power of two. An `out=` counts only if it adds a launch."""
    signature = _signature(inspect.unwrap(planner))
    known = {name: value for name, value in kwargs.items() if name in signature.parameters}
    bound = signature.bind_partial(None, *args, **known)
    bound.apply_defaults()
    words = (
        "x" if name in op.runtime_scalars and isinstance(value, int) else _word(value)
        for name, value in list(bound.arguments.items())[1:]
        if name != "out"
    )
    return " ".join([*words, f"launches{launches}"])


def _rounded(size: int) -> int:
    return size and 1 << (size - 1).bit_length()


def _word(value: Any) -> str:
    match value:
        case TensorSpec():
            dtype = str(value.dtype).removeprefix("torch.").removeprefix("b" * value.dtype.is_floating_point)
            order = "".join(map(str, value.order))
            layout = "" if value.contiguous else f":order{order}" + ":gaps" * (not value.packed)
            return f"{dtype}[{'x'.join(str(_rounded(size)) for size in value.shape)}]{layout}"
        case list() | tuple() if len(value) > _LONGEST_LISTED:
            elements = sum(x.numel for x in value if isinstance(x, TensorSpec))
            return f"({_word(value[0])} of {_rounded(len(value))}, {_rounded(elements)} in all)"
        case list() | tuple():
            return f"({','.join(map(_word, value))})"
        case ScalarSpec() | float():
            return "x"
        case bool():
            return str(value)
        case int():
            return str(value if value <= 16 else _rounded(value))
        case None:
            return "-"
    return str(value).removeprefix("torch.")
