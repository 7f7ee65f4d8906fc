"""What the templates need to know of an op: its parameters, and what it computes."""

import keyword
from dataclasses import dataclass
from typing import Any

from flag_gems.runtime.packs.overloads import overridable
from flag_gems.runtime.registry import aten_overload

# By kind, the overloads whose kernel comes written: an element's value, or a row's from its `total`.
FORMULAS = {
    "pointwise": {
        "abs": "tl.abs(x)",
        "add.Tensor": "x + alpha * other",
        "div.Tensor": "x / other",
        "exp": "tl.exp(x)",
        "gelu": "0.5 * x * (1 + tl.erf(x * 0.7071067811865476))",
        "leaky_relu": "tl.where(x > 0, x, x * negative_slope)",
        "mul.Tensor": "x * other",
        "neg": "x * -1.0",
        "relu": "tl.where(x < 0, 0.0, x)",
        "sigmoid": "1 / (1 + tl.exp(-x))",
        "silu": "x / (1 + tl.exp(-x))",
        "sub.Tensor": "x - alpha * other",
    },
    "reduction": {"mean.dim": "total / cols", "sum.dim_IntList": "total"},
    "gemm": {"mm": "total"},
}
_TENSORS_NEEDED = {"pointwise": 1, "reduction": 1, "gemm": 2}
_NAMES_IN_TEMPLATES = ("ctx", "out", "numel", "tile", "offsets", "inside", "torch")
_ANNOTATIONS = {"Tensor": "TensorSpec", "number": "float", "float": "float", "bool": "bool", "int": "int"}
_EXAMPLES = {"number": "0.5", "float": "0.5", "bool": "False", "int": "-1", "List[int]": "[-1]"}


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: str
    """Its type, as a schema spells it."""
    default: str | None = None
    by_keyword: bool = False

    @property
    def annotation(self) -> str:
        return _ANNOTATIONS.get(self.kind, "object")

    @property
    def example(self) -> str:
        """A value for it in a call, if it is not a tensor."""
        if self.name == "dim":
            return "[-1]" if "List" in self.kind else "-1"
        return self.default or _EXAMPLES.get(self.kind, "None")


@dataclass(frozen=True)
class Sketch:
    kind: str
    parameters: tuple[Parameter, ...]
    formula: str | None
    """None where the author has yet to write it."""
    reference: str
    aten: str | None = None

    @property
    def tensors(self) -> list[str]:
        return [x.name for x in self.parameters if x.kind == "Tensor"]

    @property
    def scalars(self) -> list[str]:
        """The numbers that the kernel takes."""
        return [x.name for x in self.parameters if x.annotation == "float" and self.kind == "pointwise"]

    @property
    def unhandled(self) -> list[Parameter]:
        """The options that the planner takes only at their defaults."""
        handled = [*self.tensors, *self.scalars, *(("dim", "keepdim") if self.kind == "reduction" else ())]
        return [x for x in self.parameters if x.name not in handled and x.default]

    def spelled(self, form: str) -> str:
        """The parameter list of the "planner" or the "reference", or the arguments of a "call" from it."""
        words: list[str] = []
        for x in self.parameters:
            if x.by_keyword and form != "call" and "*" not in words:
                words.append("*")
            words.append(
                {
                    "planner": f"{x.name}: {x.annotation}",
                    "reference": f"{x.name}={x.default}" if x.default else x.name,
                    "call": f"{x.name}={x.name}" if x.by_keyword else x.name,
                }[form]
            )
        return ", ".join(words)

    def example(self, *tensors: str) -> str:
        """The arguments of a call. The last of `tensors` stands for any further ones."""
        values = dict(zip(self.tensors, tensors, strict=False))
        return ", ".join(
            values.get(x.name, tensors[-1]) if x.kind == "Tensor" else x.example
            for x in self.parameters
            if not x.by_keyword
        )


def _tensors(*names: str) -> tuple[Parameter, ...]:
    return tuple(Parameter(name, "Tensor") for name in names)


_STARTERS = {
    "pointwise": Sketch("pointwise", _tensors("x", "y"), "x * x + y", "x * x + y"),
    "reduction": Sketch("reduction", _tensors("x"), "total", "x.sum(-1)"),
    "gemm": Sketch("gemm", _tensors("a", "b"), "total", "a @ b"),
}


def sketch_of(kind: str, aten: str | None) -> Sketch:
    """Raises ValueError for an overload that a pack of this kind cannot take over."""
    if aten is None:
        return _STARTERS[kind]
    overload = overridable(aten)
    if fits := [other for other, known in FORMULAS.items() if overload in known and other != kind]:
        raise ValueError(f"{overload} is of the kind {fits[0]}, not {kind}")
    parameters = tuple(map(_parameter, aten_overload(overload)._schema.arguments))
    draft = Sketch(kind, parameters, None, "")
    if len(draft.tensors) < _TENSORS_NEEDED[kind]:
        raise ValueError(f"{overload} takes too few tensors for the kind {kind}")
    function = f"torch.ops.aten.{overload}{'' if '.' in overload else '.default'}"
    reference = f"{function}({draft.spelled('call')})"
    return Sketch(kind, parameters, FORMULAS[kind].get(overload), reference, overload)


def _parameter(argument: Any) -> Parameter:
    name = "x" if argument.name == "self" else argument.name
    if keyword.iskeyword(name) or name in _NAMES_IN_TEMPLATES or argument.name == "x":
        name += "_"
    default = repr(argument.default_value).replace("'", '"') if argument.has_default_value() else None
    return Parameter(name, str(argument.type), default, argument.kwarg_only)
