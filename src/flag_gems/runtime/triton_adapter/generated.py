"""Makes kernels from source text. The portable tier has no tuples, so a kernel's arity is in its source."""

import functools
import hashlib
import linecache
import types
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

_kernels: dict[Any, Any] = {}


def kernel_from_source(source: str, do_not_specialize: Sequence[str] = (), **names: Any) -> Any:
    """`source` is one undecorated function. It sees `tl`, and the `@triton.jit` functions in `names`."""
    key = (source, *do_not_specialize, *((name, helper.fn) for name, helper in names.items()))
    if key not in _kernels:
        namespace = {"__name__": __name__, "tl": tl, "triton": triton, **names}
        defined: dict[str, Any] = {}
        exec(_compiled(source), namespace, defined)
        (function,) = defined.values()
        _kernels[key] = triton.jit(function, do_not_specialize=list(do_not_specialize))
    return _kernels[key]


@functools.cache
def _compiled(source: str) -> types.CodeType:
    # Triton reads a kernel's source back through `inspect`, which asks this cache.
    path = f"flag_gems-generated-{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    return compile(source, path, "exec")
