"""Tells, without compiling, which launches would share a compiled kernel."""

from collections.abc import Hashable
from typing import Any

from flag_gems.runtime.plan import Launch
from flag_gems.runtime.specs import DescriptorSpec, ScalarSpec, TensorSpec


def compiled_form(launch: Launch) -> Hashable:
    """Launches with equal forms compile to the same code. The converse need not hold."""
    values = zip(launch.kernel.params, launch.arguments.values(), strict=True)
    arguments = (
        repr(value) if parameter.is_constexpr else _seen(value, not parameter.do_not_specialize)
        for parameter, value in values
    )
    return launch.kernel.fn, tuple(launch.options.items()), *arguments


def _seen(value: Any, specialised: bool) -> Hashable:
    match value:
        case TensorSpec():
            # AMD's compiler addresses a tensor of under 2 GiB with other instructions.
            return value.dtype, value.aligned, value.span * value.dtype.itemsize < 2**31
        case DescriptorSpec():
            return value.tensor.dtype, value.block
        case ScalarSpec():
            return value.kind
        case int() if not isinstance(value, bool):
            return -(2**31) <= value < 2**31, specialised and value == 1, specialised and value % 16 == 0
    return type(value).__name__
