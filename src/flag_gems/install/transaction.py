"""What an install changes, and how those changes all take effect or are all undone."""

import contextlib
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from flag_gems.backends.backend import Backend, Package
from flag_gems.backends.catalog import catalog
from flag_gems.install.choice import Receipt, entry
from flag_gems.install.environment import Distribution, UndoError, are_intact, are_met, distributions

# Changes to files that all take effect or are all undone.


class Transaction:
    """Every change is a move, so undoing one needs neither the network nor free space."""

    def __init__(self, folder: Path, root: Path) -> None:
        """`folder` takes what is set aside. Folders left empty are removed, up to `root`."""
        self._folder, self._root = folder, root
        self._moves: list[tuple[Path, Path]] = []

    def __enter__(self) -> "Transaction":
        self._folder.mkdir(parents=True)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            return
        filled = {destination.parent for _, destination in self._moves}
        try:
            while self._moves:
                with contextlib.suppress(KeyboardInterrupt):  # Stopping here would leave a mixture.
                    self._undo_last()
        except OSError as failure:
            kept = self._folder.rename(tempfile.mkdtemp(prefix="flaggems-backup-", dir=self._root.parent))
            raise UndoError(
                f"{error}\nUndoing the install failed too: {failure}. Mend that and run this again. "
                f"The replaced files are in {kept}."
            ) from failure
        self._prune(filled)

    def remove(self, paths: Iterable[Path]) -> None:
        emptied = set()
        for path in paths:
            self._set_aside(path)
            emptied.add(path.parent)
        self._prune(emptied)

    def place(self, source: Path, destination: Path) -> None:
        self._set_aside(destination)
        self._move(source, destination)

    def write(self, path: Path, text: str) -> None:
        new = self._folder / f"new-{len(self._moves)}"
        new.write_bytes(os.fsencode(text))
        if path.exists():
            shutil.copymode(path, new)
        self.place(new, path.resolve())

    def _set_aside(self, path: Path) -> None:
        if os.path.lexists(path):
            self._move(path, self._folder / f"{len(self._moves)}-{path.name}"[:200])

    def _move(self, source: Path, destination: Path) -> None:
        # Noted first, so that an interrupt between the two lines loses nothing.
        self._moves.append((source, destination))
        _move(source, destination)

    def _undo_last(self) -> None:
        source, destination = self._moves[-1]
        if os.path.lexists(destination):
            if source.is_dir() and self._root in source.parents:
                # All that is left of what took its place.
                _remove_empty_tree(source)
            _move(destination, source)
        self._moves.pop()

    def _prune(self, folders: Iterable[Path]) -> None:
        """An empty folder would still import, as a namespace package."""
        for folder in sorted(folders, reverse=True):
            with contextlib.suppress(OSError):
                while self._root in folder.parents:
                    if os.listdir(folder) == ["__pycache__"]:
                        shutil.rmtree(folder / "__pycache__")
                    folder.rmdir()
                    folder = folder.parent


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    if destination.suffix == ".py":
        # Bytecode is trusted by its source's size and time, which two builds of a file can share.
        Path(importlib.util.cache_from_source(str(destination))).unlink(missing_ok=True)
    shutil.move(source, destination)


def _remove_empty_tree(folder: Path) -> None:
    for child in folder.iterdir():
        if child.name == "__pycache__":
            shutil.rmtree(child)
        else:
            _remove_empty_tree(child)
    folder.rmdir()


# What must be fetched and removed to get from an environment's state to a backend's stack.


@dataclass(frozen=True)
class Plan:
    backend: Backend
    compiler: str
    stack: tuple[Package, ...]
    """torch, the vendor's packages and the compiler: each is fetched by itself from its own index."""
    libraries: tuple[Package, ...]
    """The backend's ordinary packages, resolved with the stack's dependencies."""
    fetch: tuple[Package, ...]
    """The part of the stack that is missing, damaged or another build."""
    remove: tuple[Distribution, ...]
    """Other compilers and other vendors' packages, and what `fetch` replaces."""
    resolve: bool
    compiler_names: frozenset[str]
    """Every name that a compiler goes by. A dependency on one is met by the chosen compiler."""

    @property
    def replaces_compiler(self) -> bool:
        return self.backend.compilers[self.compiler][0] in self.fetch


def make_plan(
    backend: Backend, compiler: str, installed: Mapping[str, Distribution], receipt: Receipt | None
) -> Plan:
    recorded = receipt.packages if receipt else {}
    layers = backend.compilers[compiler]
    libraries = tuple(p for p in backend.packages if p.is_library)
    frameworks = tuple(p for p in backend.packages if p not in libraries)
    stack = (*frameworks, *layers)
    wanted = {package.name for package in (*stack, *libraries)}

    def are_current(*packages: Package) -> bool:
        return all(
            p.name in installed and recorded.get(p.name) == entry(p, backend.vendor, installed[p.name])
            for p in packages
        ) and are_intact(installed[p.name] for p in packages)

    compiler_names = known_compilers() | {d.name for d in installed.values() if d.is_compiler}
    rivals = (compiler_names & installed.keys()) - wanted
    fetch = tuple(package for package in frameworks if not are_current(package))
    # Compilers share files, so removing or replacing one damages the rest.
    if rivals or not are_current(*layers):
        fetch += layers
    # torch loads any plugin that it finds, and fails with one that was built for another torch.
    plugins = {canonicalize_name(b.plugin) for b in catalog().backends.values() if b.plugin}
    ours = {
        name for name, was in recorded.items() if name in installed and _is_unchanged(was, installed[name])
    }
    leaving = ((rivals | plugins | ours) - wanted) | {package.name for package in fetch}
    requirements = [Requirement(package.requirement) for package in (*frameworks, *libraries)]
    if not fetch:
        requirements += [requirement for p in layers for requirement in installed[p.name].needs()]
    return Plan(
        backend=backend,
        compiler=compiler,
        stack=stack,
        libraries=libraries,
        fetch=fetch,
        remove=tuple(distribution for name, distribution in installed.items() if name in leaving),
        resolve=bool(fetch) or not are_met(requirements, installed, compiler_names),
        compiler_names=frozenset(compiler_names),
    )


def known_compilers() -> set[str]:
    backends = catalog().backends.values()
    names = {package.name for b in backends for packages in b.compilers.values() for package in packages}
    return names | {
        "pytorch-triton",
        "pytorch-triton-rocm",
    }  # What torch's nightly and older ROCm builds use.


def _is_unchanged(was: Mapping[str, str], distribution: Distribution) -> bool:
    return was["fingerprint"] == distribution.fingerprint


# Moves old distributions out of site-packages and fetched ones in.


def swap(transaction: Transaction, site: Path, plan: Plan, incoming: Sequence[Distribution]) -> None:
    installed = distributions(site)
    names = {distribution.name for distribution in (*plan.remove, *incoming)}
    # nvidia-cudnn-cu12 and -cu13 install the same library. Left behind, the overwritten one would
    # pass for installed after a switch back.
    libraries = {path for new in incoming for path in new.files if ".so" in Path(path).suffixes}
    stack = {package.name for package in plan.stack}
    names |= {name for name, old in installed.items() if name not in stack and libraries & old.files.keys()}
    shared = {path for name, other in installed.items() if name not in names for path in other.files}

    # Metadata leaves first and arrives last, so that what a killed run leaves half done counts as absent.
    for old in (installed[name] for name in installed if name in names):
        transaction.remove([old.info, *(_under(site, path) for path in old.files.keys() - shared)])
    if plan.replaces_compiler:
        # Triton loads every backend folder that it finds, whether or not a package still owns it.
        transaction.remove([site / "triton"])
    for new in incoming:
        for path in _metadata_last(new.files):
            source = _under(new.site, path)
            # Two dependencies can share a file, which has then moved with the first.
            if os.path.lexists(source):
                transaction.place(source, _under(site, path))


def _under(site: Path, path: str) -> Path:
    return Path(os.path.normpath(site / path))


def _metadata_last(paths: Iterable[str]) -> list[str]:
    return sorted(paths, key=lambda path: path.endswith(".dist-info/METADATA"))
