"""The built-in backends file, with the user's own laid over it."""

import functools
import os
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from flag_gems.backends.backend import (
    COMPILERS,
    DEFAULT_INDEX,
    VERIFICATION,
    Backend,
    Package,
    Signs,
    Target,
    is_blackwell,
)
from flag_gems.backends.files import Section, UnknownNameError, not_among, read_versioned

# The keys of a backends file, checked and turned into records.

_UPSTREAM_COMPILER = ("broadcasts_addresses", "compiles_edge_loops")
_TILES = {
    "hopper": ("has_async_copy", "has_warpgroups", *_UPSTREAM_COMPILER),
    "ampere": ("has_async_copy", *_UPSTREAM_COMPILER),
    "compact": _UPSTREAM_COMPILER,
    "cube": ("has_vector_buffer",),
    "interpreter": ("sizes_tiles_per_call", *_UPSTREAM_COMPILER),
}
"""Each tile table, with the capabilities that a target which names it has unless it says otherwise."""
_CAPABILITIES = sorted({name for names in _TILES.values() for name in names})
_RESET_BY = {"tiles": (*_CAPABILITIES, "has_tensor_memory"), "arch": ("has_tensor_memory",)}
"""An entry that gives one of these keys does not inherit the capabilities whose defaults follow from it."""
_DISPATCH_KEYS = ("CPU", "CUDA", "XPU", "MTIA", "HPU", "MUSA", "PrivateUse1", "PrivateUse2", "PrivateUse3")
_DTYPES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
)
_TARGET_KEYS = (
    "extends",
    "matches",
    *(f.name for f in fields(Target) if f.name not in ("name", "device_name", "needs_evidence")),
)
_BACKEND_KEYS = ("extends", "detect", *(f.name for f in fields(Backend) if f.name not in ("name", "signs")))


def parse_target(name: str, entry: Section) -> Target:
    entry.allow_only(_TARGET_KEYS)
    written, tiles = _optional_name(entry, "arch"), entry.text("tiles", _TILES)
    arch = int(written) if written and written.isdecimal() else written
    capabilities = {key: entry.flag(key, key in _TILES[tiles]) for key in _CAPABILITIES}
    return Target(
        name=name,
        compiler=_optional_name(entry, "compiler"),
        arch=arch,
        warp_size=_power_of_two(entry, "warp_size"),
        processors=entry.count("processors"),
        shared_memory=entry.count("shared_memory"),
        max_programs=entry.count("max_programs"),
        max_block=_power_of_two(entry, "max_block"),
        dtypes=frozenset(entry.texts("dtypes", _DTYPES, required=True)),
        dot_precisions=frozenset(_words(entry, "dot_precisions", r"\w+", "a name such as ieee", True)),
        descriptors=entry.flag("descriptors", False),
        tiles=tiles,
        has_tensor_memory=entry.flag(
            "has_tensor_memory", capabilities["has_warpgroups"] and is_blackwell(arch)
        ),
        math_library=_name(entry, "math_library"),
        **capabilities,  # type: ignore[arg-type]
    )


def parse_backend(name: str, entry: Section, targets: Collection[str]) -> Backend:
    entry.allow_only(_BACKEND_KEYS)
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]*", name):
        raise entry.error(None, "a backend's name holds only lower-case letters, digits, '.', '_' and '-'")
    urls = entry.section("indexes")
    indexes = {index: urls.text(index) for index in urls}
    packages = _packages(entry.section("packages"), indexes)
    if not any(package.name == "torch" for package in packages):
        raise entry.error("packages", "must name torch")
    variables = _by_variable(entry, "variables")
    return Backend(
        name=name,
        vendor=_name(entry, "vendor").lower(),
        hardware=entry.prose("hardware"),
        verified=entry.optional_text("verified", VERIFICATION) or "configuration",
        device=_name(entry, "device"),
        dispatch_key=entry.text("dispatch_key", _DISPATCH_KEYS),
        plugin=_optional_name(entry, "plugin"),
        light_ops=entry.flag("light_ops", True),
        needs_evidence=entry.flag("needs_evidence", False),
        stock_triton=entry.flag("stock_triton", False),
        targets=entry.texts("targets", targets) or ("cautious",),
        signs=_signs(entry.section("detect")),
        sdk_version=entry.pattern("sdk_version"),
        visible_devices=_words(entry, "visible_devices", r"\w+", "a variable's name", False),
        python=_words(entry, "python", r"3\.[1-9][0-9]", "a version such as 3.12, from 3.10 on", True),
        cmake_backend=_optional_name(entry, "cmake_backend"),
        indexes=indexes,
        packages=packages,
        compilers=_compilers(entry.section("compilers"), indexes),
        source=entry.texts("source"),
        variables={key: variables.optional_text(key) or "" for key in variables},
        prepend=_search_paths(_by_variable(entry, "prepend")),
    )


def _name(entry: Section, key: str) -> str:
    name = entry.text(key)
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise entry.error(key, f"expected a name of letters, digits, '.', '_' and '-', found {name!r}")
    return name


def _optional_name(entry: Section, key: str) -> str | None:
    return _name(entry, key) if entry.optional_text(key) else None


def _power_of_two(entry: Section, key: str) -> int:
    value = entry.count(key)
    if value.bit_count() != 1:
        raise entry.error(key, f"expected a power of two, found {value}")
    return value


def _words(entry: Section, key: str, form: str, expected: str, required: bool) -> tuple[str, ...]:
    words = entry.texts(key, required=required)
    for word in words:
        if not re.fullmatch(form, word):
            raise entry.error(key, f"expected {expected}, found {word!r}; write several as [a, b]")
    return words


def _signs(entry: Section) -> Signs:
    entry.allow_only([field.name for field in fields(Signs)])
    command = entry.optional_text("command") or ""
    try:
        words = tuple(shlex.split(command))
    except ValueError as error:
        raise entry.error("command", f"{command!r} is not a command line: {error}") from None
    return Signs(
        torch_attribute=_optional_name(entry, "torch_attribute"),
        torch_version=entry.pattern("torch_version"),
        distribution=_optional_name(entry, "distribution"),
        command=words,
        device_name=entry.pattern("device_name"),
    )


def _packages(entry: Section, indexes: Collection[str]) -> tuple[Package, ...]:
    packages: dict[str, Package] = {}
    for text in entry:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            raise entry.error(text, "is not a requirement such as torch==2.10.0") from None
        if requirement.url or requirement.marker or requirement.extras:
            raise entry.error(text, "takes a name and a version only: no URL, marker or extra")
        package = Package(str(requirement), entry.text(text, [DEFAULT_INDEX, *indexes]))
        if packages.setdefault(package.name, package) is not package:
            raise entry.error(text, f"{package.name} is listed twice")
    return tuple(packages.values())


def _compilers(entry: Section, indexes: Collection[str]) -> dict[str, tuple[Package, ...]]:
    entry.allow_only(COMPILERS)
    compilers = {name: _packages(entry.section(name), indexes) for name in COMPILERS if name in entry.values}
    if not compilers or not all(compilers.values()):
        raise entry.error(None, "must list the packages of triton, of flagtree or of both")
    return compilers


def _by_variable(entry: Section, key: str) -> Section:
    section = entry.section(key)
    for name in section:
        # The name goes into a shell script, where it cannot be quoted.
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise section.error(name, "is not the name of an environment variable")
        if re.search(rf"\$\{{?{name}\b", " ".join(section.texts(name))):
            raise section.error(name, f"${name} is not expanded; list only the new folders, under `prepend`")
    return section


def _search_paths(section: Section) -> dict[str, tuple[str, ...]]:
    # An empty element of a search path would mean the current folder.
    return {
        name: tuple(folder for item in section.texts(name) for folder in item.split(":") if folder)
        for name in section
    }


FILE_VARIABLE = "FLAGGEMS_BACKENDS_FILE"
INTERPRETER = "cpu-interpreter"
_FORMAT = 1
_BUILT_IN = Path(__file__).parent.parent / "backends.yaml"


@dataclass(frozen=True)
class Catalog:
    backends: Mapping[str, Backend]
    """The user's entries first, so that they win a tie in detection."""
    targets: Mapping[str, Target]
    device_patterns: Mapping[str, str | None]
    """Each target's `matches`."""

    def backend(self, name: str) -> Backend:
        if name not in self.backends:
            raise UnknownNameError(f"unknown backend {name!r}; {not_among(name, self.backends)}")
        return self.backends[name]

    def of_vendor(self, vendor: str) -> list[Backend]:
        return [backend for backend in self.backends.values() if backend.vendor == vendor]


def catalog() -> Catalog:
    own = os.environ.get(FILE_VARIABLE)
    return load_catalog(os.path.abspath(os.path.expanduser(own)) if own else None)


@functools.cache
def load_catalog(own_file: str | None = None) -> Catalog:
    targets: dict[str, Section] = {}
    backends: dict[str, Section] = {}
    for file in filter(None, (str(_BUILT_IN), own_file)):
        document = _document(file)
        targets = _laid_over(targets, document.section("targets"))
        backends = _laid_over(backends, document.section("backends"))
    return Catalog(
        targets={name: parse_target(name, entry) for name, entry in targets.items()},
        device_patterns={name: entry.pattern("matches") for name, entry in targets.items()},
        backends={name: parse_backend(name, entry, targets) for name, entry in backends.items()},
    )


def named_target(name: str) -> Target:
    targets = catalog().targets
    if name not in targets:
        raise UnknownNameError(f"unknown target {name!r}; {not_among(name, targets)}")
    return targets[name]


def target_names() -> tuple[str, ...]:
    return tuple(catalog().targets)


def _document(file: str) -> Section:
    document = read_versioned(file, _FORMAT)
    document.allow_only(("format", "targets", "backends"))
    return document


def _laid_over(earlier: dict[str, Section], entries: Section) -> dict[str, Section]:
    """The entries, each completed from the one that it extends, then the earlier ones that they leave."""
    added: dict[str, Section] = {}
    for name in entries:
        entry = entries.section(name)
        known = earlier | added
        if parent := entry.optional_text("extends", known):
            # These describe one stack or one chip, not whatever builds on it.
            own = ["verified"] if parent == name else ["verified", "matches"]
            own += [key for given in entry for key in _RESET_BY.get(given, ())]
            inherited = {key: value for key, value in known[parent].values.items() if key not in own}
            entry = Section(inherited | entry.values, entry.file, entry.path)
        added[name] = entry
    return added | {name: entry for name, entry in earlier.items() if name not in added}
