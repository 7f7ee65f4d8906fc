"""Runs one launch in Triton's interpreter, whatever TRITON_INTERPRET was when Triton was imported."""

import contextlib
import functools
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, mangle_type

from flag_gems.runtime.triton_adapter import language_lock
from flag_gems.runtime.triton_adapter.interpreter_repairs import Patch, RepairedBuilder, repairs

_ABSENT = object()
_PATCHED_BY_TRITON = (tl, tl.core, tl.math, *filter(inspect.isclass, vars(tl.core).values()))


def interpret(
    kernel: Any,
    programs: int,
    arguments: Mapping[str, Any],
    *,
    asserts: bool,
    bounds: list[range] | None,
    is_hopper: bool = False,
) -> None:
    """With `bounds`, touching an address outside all of them is an error."""
    builder = interpreter.interpreter_builder
    with language_lock, _patched(_patches()), np.errstate(all="ignore"):
        RepairedBuilder.configure(asserts=asserts, bounds=bounds, is_hopper=is_hopper)
        constants = _constexprs(kernel.fn)
        values = {name: value if name in constants else _runtime(value) for name, value in arguments.items()}
        body = _rewritten(kernel.fn)
        builder.set_grid_dim(programs, 1, 1)
        for program in range(programs):
            builder.set_grid_idx(program, 0, 0)
            body(**values)


@contextlib.contextmanager
def noting_writes() -> Iterator[list[tuple[int, np.ndarray]]]:
    """Collects each store of the launches that have `bounds`, as its program and its addresses."""
    writes: list[tuple[int, np.ndarray]] = []
    RepairedBuilder.write_watchers.append(lambda *write: writes.append(write))
    try:
        yield writes
    finally:
        RepairedBuilder.write_watchers.pop()


def _runtime(value: Any) -> Any:
    if isinstance(value, bool | float):  # Triton would leave a float as a Python number, in fp64.
        return tl.full((), value, tl.int1 if isinstance(value, bool) else tl.float32)
    return interpreter._implicit_cvt(value)


@functools.cache
def _constexprs(function: types.FunctionType) -> set[str]:
    return {name for name, kind in function.__annotations__.items() if "constexpr" in str(kind)}


@functools.cache
def _rewritten(function: types.FunctionType) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _call_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(helper.fn)(*args, **kwargs)


@functools.cache
def _patches() -> list[Patch]:
    """Triton works its patches out again at every helper call, and leaks some. This is them, noted once."""
    mangle_type(0)  # Its first call imports Gluon, which must not copy the patched language.
    before = {owner: dict(vars(owner)) for owner in _PATCHED_BY_TRITON}
    interpreter._patch_lang(types.SimpleNamespace(__globals__={"core": tl.core, "tl": tl}))
    patches = [
        (owner, name, value)
        for owner, original in before.items()
        for name, value in vars(owner).items()
        if value is not original.get(name, _ABSENT)
    ]
    _apply([(owner, name, before[owner].get(name, _ABSENT)) for owner, name, _ in patches])
    methods = {name: method for name, method in vars(tl.tensor).items() if isinstance(method, JITFunction)}
    return [
        *patches,
        *((tl.tensor, name, _as_method(method)) for name, method in methods.items()),
        (JITFunction, "__call__", _call_helper),
        (interpreter.InterpretedFunction, "__call__", _call_helper),
        *repairs(),
    ]


def _as_method(helper: JITFunction) -> Any:
    return lambda *args, **kwargs: helper(*args, **kwargs)


@contextlib.contextmanager
def _patched(patches: list[Patch]) -> Iterator[None]:
    undo = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in patches]
    builder = interpreter.interpreter_builder
    _apply(patches)
    builder.__class__ = RepairedBuilder
    try:
        yield
    finally:
        builder.__class__ = interpreter.InterpreterBuilder
        _apply(undo)


def _apply(patches: list[Patch]) -> None:
    for owner, name, value in patches:
        if value is not _ABSENT:
            setattr(owner, name, value)
        elif name in vars(owner):
            delattr(owner, name)
