"""Changes to files that all take effect or are all undone."""

import contextlib
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import TracebackType

from flag_gems.install.errors import UndoError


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
