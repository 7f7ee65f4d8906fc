"""Renders a project's files, and writes all of them or none."""

import contextlib
import json
import keyword
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2

from flag_gems import __version__
from flag_gems.install.environment import InstallError, RequestError
from flag_gems.runtime.packs.discovery import (
    BUILT_IN,
    ENTRY_POINTS,
    MANIFEST,
    NAME_RULE,
    Pack,
    is_name,
    manifest_text,
)
from flag_gems.runtime.packs.operator import overridable
from flag_gems.runtime.registry import aten_overload
from flag_gems.runtime.torch_adapter import schema_of

# What the templates need to know of an op: its parameters, and what it computes.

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
    has_backward: bool = False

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


def sketch_of(kind: str, aten: str | None, has_backward: bool = False) -> Sketch:
    """Raises ValueError for an overload that a pack of this kind cannot take over."""
    if aten is None:
        return replace(_STARTERS[kind], has_backward=has_backward)
    if has_backward:
        raise ValueError("an override keeps PyTorch's gradient, so --backward does not go with --aten")
    overload = overridable(aten)
    if fits := [other for other, known in FORMULAS.items() if overload in known and other != kind]:
        raise ValueError(f"{overload} is of the kind {fits[0]}, not {kind}")
    parameters = tuple(map(_parameter, schema_of(aten_overload(overload)).arguments))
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


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
# A JSON string of printable characters is also a TOML one.
_TEMPLATES.filters["quoted"] = lambda text: json.dumps(text, ensure_ascii=False)


def checked_name(name: str) -> str:
    if not is_name(name) or len(name) > 64:
        raise RequestError(f"{name!r} cannot be a name, which has at most 64 {NAME_RULE}")
    if keyword.iskeyword(name) or name == BUILT_IN:
        raise RequestError(f"the name {name!r} is reserved")
    return name


def checked_vendor(vendor: str) -> str:
    if not (vendor := " ".join(vendor.split())).isprintable():
        raise RequestError(f"the vendor's name {vendor!r} holds an invisible character")
    return vendor


def package_of(pack: str) -> str:
    return f"flaggems_{pack}"


def bare_project(pack: str, vendor: str = "", ops: tuple[str, ...] = ()) -> dict[str, str]:
    """By path, the text of the files that every pack has."""
    package = package_of(checked_name(pack))
    manifest = Pack(Path(package), pack, checked_vendor(vendor), f">={__version__}", ops)
    return {
        "pyproject.toml": _render("pyproject.toml", pack=pack, package=package, group=ENTRY_POINTS),
        f"{package}/{MANIFEST}": manifest_text(manifest),
        f"{package}/__init__.py": "",
    }


def op_project(name: str, sketch: Sketch, pack: str, vendor: str) -> dict[str, str]:
    files, package = bare_project(pack, vendor, (checked_name(name),)), package_of(pack)
    templates = {
        "README.md": "README.md",
        f"{package}/__init__.py": "declaration.py",
        f"{package}/kernels.py": f"{sketch.kind}_kernels.py",
        f"{package}/planner.py": f"{sketch.kind}_planner.py",
        f"{package}/reference.py": "reference.py",
        f"{package}/cases.py": "cases.py",
        f"tests/test_{name}.py": "tests.py",
    }
    if sketch.has_backward:
        templates[f"{package}/backward.py"] = f"{sketch.kind}_backward.py"
    served_as = _served_as(name, sketch.aten)
    facts = {"name": name, "op": sketch, "pack": pack, "package": package, "served_as": served_as}
    return files | {path: _render(template, **facts) for path, template in templates.items()}


def _served_as(name: str, overload: str | None) -> str:
    """The name under which the tools will list the op."""
    from flag_gems.ops.catalog import OPS  # It loads the packs, which `flaggems pack build` must not do yet.

    if host := next((op for op in OPS.values() if overload in op.aten), None):
        return host.name
    if name in OPS and (overload or OPS[name].aten or not OPS[name].providers[-1].from_pack):
        raise RequestError(
            f"there is already an op named {name}; choose another name, or override it by --aten"
        )
    return name


def _render(template: str, **facts: Any) -> str:
    return _TEMPLATES.get_template(f"{template}.jinja").render(facts)


def write_project(files: Mapping[str, str], folder: Path) -> None:
    for path in (folder / name for name in files):
        if path.exists() or path.is_symlink():
            raise RequestError(f"{path} exists already, so nothing was written")
    try:
        with contextlib.ExitStack() as undo:
            for name, text in files.items():
                for parent in reversed((folder / name).parents):
                    if not parent.is_dir():
                        parent.mkdir()
                        undo.callback(parent.rmdir)
                with (folder / name).open("x", encoding="utf-8") as file:
                    undo.callback((folder / name).unlink)
                    file.write(text)
            undo.pop_all()
    except OSError as error:
        raise InstallError(f"{error.filename or folder}: {error.strerror}, so nothing was written") from None
