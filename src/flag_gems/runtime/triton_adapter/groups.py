"""Kernel parameters in named groups, for Tritons with tuples and without: the compiler sees them flat."""

import ast
import functools
import inspect
import linecache
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import triton
import triton.language as tl


def flat_name(group: str, field: str) -> str:
    return group if field == "base" else f"{group}_{field}"


def flattened(arguments: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in arguments.items():
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            flat |= {flat_name(name, field): x for field, x in zip(value._fields, value, strict=True)}
        else:
            flat[name] = value
    return flat


def jit_with_groups(function: Any = None, *, do_not_specialize: Sequence[str] = ()) -> Any:
    """`triton.jit`, where a parameter annotated with a NamedTuple stands for that tuple's fields.

    The body may read and assign `q.row`, and pass `q` to another such function. Flat, those are `q_row` and
    all of q's fields; `q.base` is `q`. Lines keep their numbers.
    """
    if function is None:
        return functools.partial(jit_with_groups, do_not_specialize=do_not_specialize)
    lines, first = inspect.getsourcelines(function)
    source = "\n" * (first - 1) + "".join(_flat_lines(function, lines))
    # Triton reads a kernel's source back through `inspect`, which asks this cache.
    path = f"{function.__code__.co_filename}:{function.__name__}"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    defined: dict[str, Any] = {}
    exec(compile(source, path, "exec"), function.__globals__, defined)
    return triton.jit(defined[function.__name__], do_not_specialize=list(do_not_specialize))


def _flat_lines(function: Callable[..., Any], lines: list[str]) -> list[str]:
    groups = {name: kind for name, kind in function.__annotations__.items() if hasattr(kind, "_fields")}
    tree: Any = ast.parse("".join(lines)).body[0]

    def spread(name: str, annotated: bool) -> str:
        fields = groups[name].__annotations__.items()
        suffixes = {tl.constexpr: ": tl.constexpr"} if annotated else {}
        return ", ".join(flat_name(name, field) + suffixes.get(kind, "") for field, kind in fields)

    def is_group(node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id in groups

    edits: list[tuple[Any, str]] = [(x, spread(x.arg, True)) for x in tree.args.args if x.arg in groups]
    for parent in ast.walk(tree):
        for node in filter(is_group, ast.iter_child_nodes(parent)):
            name = node.id  # type: ignore[attr-defined]
            if isinstance(parent, ast.Attribute) and parent.attr in groups[name]._fields:
                edits.append((parent, flat_name(name, parent.attr)))
            elif isinstance(parent, ast.Call) and node in parent.args:
                edits.append((node, spread(name, False)))
            else:
                raise TypeError(f"{function.__name__} may only pass the group {name} on, or use its fields")
    encoded = [line.encode() for line in lines]  # Columns count bytes.
    for node, text in sorted(edits, key=lambda edit: -edit[0].col_offset):
        line = encoded[node.lineno - 1]
        encoded[node.lineno - 1] = line[: node.col_offset] + text.encode() + line[node.end_col_offset :]
    decorators = tree.lineno - 1
    return ["\n"] * decorators + [line.decode() for line in encoded[decorators:]]
