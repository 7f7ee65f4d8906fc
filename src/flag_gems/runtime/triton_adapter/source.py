"""Kernels as source text: generating them, binding their hooks, and telling when they have changed."""

import ast
import functools
import hashlib
import inspect
import linecache
import textwrap
import types
from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.language as tl

# Makes kernels from source text. The portable tier has no tuples, so a kernel's arity is in its source.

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


# Specialises a kernel with `@triton.jit` hooks. Forks cannot take a function as a kernel argument.

_bound: dict[Any, Any] = {}


def bind_hooks(kernel: Any, **hooks: Any) -> Any:
    """A copy of `kernel` in which it, and the helpers that it calls in its module, see `hooks` as globals."""
    key = (kernel.fn, *((name, hook.fn) for name, hook in hooks.items()))
    if key not in _bound:
        original = kernel.fn.__globals__
        namespace = {**original, **hooks}
        waiting = [kernel.fn.__name__]
        for name in waiting:
            value = namespace.get(name)
            if name not in hooks and isinstance(value, type(kernel)) and value.fn.__globals__ is original:
                namespace[name] = _clone(value, namespace)
                waiting += value.fn.__code__.co_names
        _bound[key] = namespace[kernel.fn.__name__]
    return _bound[key]


def _clone(function: Any, namespace: dict[str, Any]) -> Any:
    source = function.fn
    copy = types.FunctionType(source.__code__, namespace, source.__name__, source.__defaults__)
    copy.__annotations__ = source.__annotations__
    return triton.jit(copy, do_not_specialize=getattr(function, "do_not_specialize", None))


# Tells whether a kernel is the one that was measured. Triton's own key changes with every line number.


def fingerprint(kernel: Any) -> str:
    """Of its code and that of the functions that it calls, less comments, docstrings and layout."""
    return _fingerprint(kernel.fn)


@functools.cache
def _fingerprint(function: Callable[..., Any]) -> str:
    code, names = _parsed(function.__code__)
    digest = hashlib.sha256(code.encode())
    for name in names:
        value = function.__globals__.get(name)
        if isinstance(value, tl.constexpr):
            digest.update(str(value.value).encode())
        elif inspect.isfunction(called := getattr(value, "fn", None)) and called is not function:
            digest.update(_fingerprint(called).encode())
    return digest.hexdigest()[:8]


@functools.cache
def _parsed(code: Any) -> tuple[str, list[str]]:
    tree: Any = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    if ast.get_docstring(tree) is not None:
        del tree.body[0]
    return ast.unparse(tree), sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)})
