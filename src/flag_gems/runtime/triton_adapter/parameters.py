"""A launch's arguments as the compiled kernel takes them, each with Triton's name for its type."""

from dataclasses import dataclass
from typing import Any

from flag_gems.runtime.plan import Launch
from flag_gems.runtime.specs import DescriptorSpec

Typed = list[tuple[str, Any]]


@dataclass(frozen=True, eq=False)
class TensorMap:
    """The 128 bytes that describe a tensor to the copy engine."""

    spec: DescriptorSpec
    metadata: Any
    """The compiler's choices: the box, the swizzle and the element type."""


def declared_parameters(launch: Launch, compiled: Any) -> Typed:
    """Triton's versions differ in whether constants are among them, and in how the signature names them."""
    names = launch.kernel.arg_names
    return [
        (kind, launch.arguments[names[key] if isinstance(key, int) else key])
        for key, kind in compiled.src.signature.items()
    ]


def machine_parameters(launch: Launch, compiled: Any) -> Typed:
    """With no constants, and with a map, a shape and strides for each descriptor."""
    metadata = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
    expanded: Typed = []
    for kind, value in declared_parameters(launch, compiled):
        if isinstance(value, DescriptorSpec):
            expanded.append(("nvTmaDesc", TensorMap(value, next(metadata))))
            expanded += [("i32", size) for size in value.tensor.shape]
            expanded += [("i64", stride) for stride in value.tensor.strides]
        elif kind != "constexpr":
            expanded.append((kind, value))
    return expanded
