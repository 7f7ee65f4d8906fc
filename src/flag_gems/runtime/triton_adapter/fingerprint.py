"""Tells whether a kernel is the one that was measured. Triton's own key changes with every line number."""

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

import triton.language as tl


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
