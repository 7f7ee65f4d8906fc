"""Takes compiled kernels out of Triton's disk cache, and offers it others that were taken out elsewhere."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from flag_gems.runtime.triton_adapter import language_lock


@contextlib.contextmanager
def looking_first(find: Callable[[str], dict[str, str] | None]) -> Iterator[None]:
    """`find` goes from Triton's key for a kernel to its files. What it finds is loaded, not compiled."""
    compiler: Any = importlib.import_module("triton.compiler.compiler")

    def cache_for(key: str) -> Any:
        cache = own(key)
        if files := find(key):
            cache.get_group = lambda name: files
        return cache

    with language_lock:
        own, compiler.get_cache_manager = compiler.get_cache_manager, cache_for
        try:
            yield
        finally:
            compiler.get_cache_manager = own


def cached_files(compiled: Any) -> tuple[str, list[Path], list[Path]]:
    """Its key, the files that loading it takes, and the compiler's intermediate ones."""
    files = [Path(file) for file in compiled.metadata_group.values()]
    needed = [x for x in files if x.suffix == ".json" or compiled.asm.get(x.suffix[1:]) is compiled.kernel]
    return compiled.hash, needed, [file for file in files if file not in needed]
