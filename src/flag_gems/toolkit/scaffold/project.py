"""Renders a project's files, and writes all of them or none."""

import contextlib
import json
import keyword
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from flag_gems import __version__
from flag_gems.install.errors import InstallError, RequestError
from flag_gems.runtime.packs.discovery import ENTRY_POINTS
from flag_gems.runtime.packs.manifest import BUILT_IN, MANIFEST, NAME_RULE, Pack, is_name, manifest_text
from flag_gems.toolkit.scaffold.sketch import Sketch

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
