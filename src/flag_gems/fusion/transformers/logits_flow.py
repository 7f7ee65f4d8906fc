"""Reads a `forward` to make sure that its logits go only to code that we know."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

_STEPS = ("float", "tanh", "view")
"""The methods whose result may still be postponed."""


class Flow:
    """Follows the result of one child through a method, by the names that it is given."""

    def __init__(self, method: Callable[..., Any], child: str) -> None:
        self.escapes, self.calls_loss_function = False, False
        self._globals, self._child = method.__globals__, child
        try:
            tree: Any = ast.parse(textwrap.dedent(inspect.getsource(method.__code__))).body[0]
            self._self = tree.args.args[0].arg
        except (OSError, SyntaxError, AttributeError, IndexError):
            self.escapes = True
            return
        self._nodes = list(ast.walk(tree))
        self._parents = {inner: outer for outer in self._nodes for inner in ast.iter_child_nodes(outer)}
        self._followed: set[ast.AST] = set()
        calls = [x for x in self._nodes if isinstance(x, ast.Call) and self._is_own(x.func, child)]
        self.escapes = not (calls and all(map(self._stays_known, calls)))

    def _is_own(self, node: ast.AST, name: str) -> bool:
        return isinstance(node, ast.Attribute) and ast.unparse(node) == f"{self._self}.{name}"

    def _stays_known(self, node: Any) -> bool:
        if node in self._followed:
            return True
        self._followed.add(node)
        if not self._is_in_plain_block(node):
            return False
        match user := self._parents[node]:
            case ast.Return() | ast.Compare() | ast.Subscript(ctx=ast.Load()):
                return not isinstance(node, ast.Tuple) or isinstance(user, ast.Return)
            case ast.Assign(targets=[ast.Name(name)]):
                return all(map(self._stays_known, self._reads_after(name, user)))
            case ast.BinOp() | ast.Tuple() | ast.IfExp():
                return self._stays_known(user)
            case ast.Attribute(attr=name, ctx=ast.Load()):
                return name not in _STEPS or self._stays_known(self._parents[user])
            case ast.keyword():
                return self._takes_it(self._parents[user], user.arg)
            case ast.Call():
                return self._takes_it(user, user.args.index(node) if node in user.args else None)
        return False

    def _is_in_plain_block(self, node: ast.AST) -> bool:
        """Not in a loop, a closure or a `with`, which may turn gradients off."""
        outer = self._parents[node]
        if outer not in self._parents:
            return True
        nested = ast.Lambda | ast.GeneratorExp | ast.ListComp | ast.DictComp | ast.SetComp
        is_block = isinstance(outer, ast.stmt) and hasattr(outer, "body") and not isinstance(outer, ast.If)
        return not (is_block or isinstance(outer, nested)) and self._is_in_plain_block(outer)

    def _reads_after(self, name: str, statement: Any) -> list[ast.Name]:
        named = (x for x in self._nodes if isinstance(x, ast.Name) and x.id == name)
        return [x for x in named if isinstance(x.ctx, ast.Load) and x.lineno > statement.end_lineno]

    def _takes_it(self, call: Any, place: int | str | None) -> bool:
        if self._is_own(call.func, "loss_function"):
            self.calls_loss_function = True
            return place in (0, "logits")
        callee = self._resolved(call.func)
        if callee is torch.tanh:
            return self._stays_known(call)
        if callee is F.cross_entropy or self._is_criterion(call.func):
            return place == 0
        is_output = isinstance(callee, type) and any(x.__name__ == "ModelOutput" for x in callee.__mro__)
        return is_output and callee.__module__.startswith("transformers.") and self._stays_known(call)

    def _resolved(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(self._resolved(node.value), node.attr, None)
        return self._globals.get(node.id) if isinstance(node, ast.Name) else None

    def _is_criterion(self, node: ast.AST) -> bool:
        """`CrossEntropyLoss()`, or a name that is only ever given one."""
        if not isinstance(node, ast.Name):
            return isinstance(node, ast.Call) and self._resolved(node.func) is nn.CrossEntropyLoss
        stores = [x for x in self._nodes if isinstance(x, ast.Name) and x.id == node.id and x is not node]
        values = [getattr(self._parents[x], "value", None) for x in stores if isinstance(x.ctx, ast.Store)]
        return bool(values) and all(isinstance(x, ast.Call) and self._is_criterion(x) for x in values)


flow_of = functools.cache(Flow)
