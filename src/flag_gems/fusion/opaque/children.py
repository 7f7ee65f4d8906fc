"""Which of a layer's children are opaque."""

import functools
import importlib.util
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from flag_gems.fusion import bypass, structure
from flag_gems.ops.linear.bitsandbytes import Frozen, format_of
from flag_gems.runtime.torch_adapter import FakeTensor

Path = tuple[str, ...]
"""From the layer to a module in it."""

_TRACEABLE = (nn.Parameter, Tensor, FakeTensor, nn.UninitializedParameter, type(None))
_LINEAR_ATTENTION = frozenset(["torch_chunk_gated_delta_rule", "chunk_gated_delta_rule", "chunk_kda"])


class Child(NamedTuple):
    path: Path
    reason: str
    """It follows the child's name."""
    has_failed: bool
    """Whether only a trace showed that it cannot be traced."""
    format: type[Frozen] | None
    """Given for a linear layer whose calls have no effects, and so may be moved and merged."""
    learns: bool

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def holds_in(self, layer: nn.Module) -> bool:
        """Layers that share a graph must agree in this."""
        module = module_at(layer, self.path)
        if module is None or not (self.has_failed or _why_opaque(module) == self.reason):
            return False
        return (_format_of(module), _learns(module)) == (self.format, self.learns)


def module_at(layer: nn.Module | None, path: Path) -> nn.Module | None:
    for name in path:
        layer = None if layer is None else layer._modules.get(name)
    return layer


def children_of(layer: nn.Module, failures: Mapping[Path, str], path: Path = ()) -> Iterator[Child]:
    """The outermost ones. `failures` are those in which a trace has stopped."""
    for name, module in layer._modules.items():
        if module is None:
            continue
        own, known = (*path, name), _why_opaque(module)
        if reason := known or failures.get(own):
            yield Child(own, reason, known is None, _format_of(module), _learns(module))
        else:
            yield from children_of(module, failures, own)


def like(layer: nn.Module, path: Path) -> list[Path]:
    """A module in which a trace stopped, and the others of its class, or that are wrapped as it is."""
    if (culprit := module_at(layer, path)) is None:
        return []

    def is_like(module: nn.Module) -> bool:
        return "forward" in vars(module) if "forward" in vars(culprit) else type(module) is type(culprit)

    return [tuple(name.split(".")) for name, module in layer.named_modules() if name and is_like(module)]


def _why_opaque(module: nn.Module) -> str | None:
    if bypass.has_hooks(module):
        return "has hooks"
    for parameter in module._parameters.values():
        if type(parameter) not in _TRACEABLE:
            return f"holds a {type(parameter).__name__}"
    return why_linear_attention(module)


def why_linear_attention(module: nn.Module) -> str | None:
    """Its kernels are flash-linear-attention's, and PyTorch's form of it loops over the sequence."""
    if not (module._modules and structure.calls_any(module, _LINEAR_ATTENTION)):
        return None
    return "is linear attention" + (
        "" if _has_fla() else ", and slow until flash-linear-attention is installed"
    )


@functools.cache
def _has_fla() -> bool:
    return importlib.util.find_spec("fla") is not None


def _format_of(module: nn.Module) -> type[Frozen] | None:
    return None if bypass.why_watched(module) else format_of(module)


def _learns(module: nn.Module) -> bool:
    parameters = module.parameters() if module._modules else module._parameters.values()
    return any(x is not None and x.requires_grad for x in parameters)
