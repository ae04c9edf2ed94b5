"""Works out, without running anything, which objects a method's expressions refer to.

The answers are predictions: fused code checks the objects again on every call.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch import nn

from ... import _compat
from .source import Source

LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_OPERATIONS = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Subscript)
_UNKNOWN = object()


def start_of(node: ast.expr) -> tuple[int, int]:
    return node.lineno, node.col_offset


def mentions(node: ast.AST, name: str) -> list[ast.Name]:
    return [n for n in ast.walk(node) if isinstance(n, ast.Name) and n.id == name]


def calls(node: ast.AST) -> list[ast.Call]:
    return [n for n in ast.walk(node) if isinstance(n, ast.Call)]


class Scope:
    """One method of one module."""

    def __init__(self, source: Source, module: nn.Module) -> None:
        self.source = source
        self.definition = source.definition
        self.parents = {
            child: node
            for node in ast.walk(self.definition)
            for child in ast.iter_child_nodes(node)
        }
        code = source.function.__code__
        self.self_name = code.co_varnames[0]
        self._module = module
        self._parameters = set(inspect.signature(source.function, follow_wrapped=False).parameters)
        self._locals = {*code.co_varnames, *code.co_cellvars}
        self._resolving: set[str] = set()

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(n for n in (node, *self.ancestors(node)) if isinstance(n, ast.stmt))

    def neighbours(self, statement: ast.stmt) -> tuple[list[ast.stmt], list[ast.stmt]]:
        """The statements before and after this one in its block."""
        for _, block in ast.iter_fields(self.parents[statement]):
            if isinstance(block, list) and statement in block:
                index = block.index(statement)
                return block[:index], block[index + 1 :]
        return [], []

    def in_loop(self, node: ast.AST) -> bool:
        return any(isinstance(n, LOOPS) for n in self.ancestors(node))

    def operations(self, node: ast.AST) -> list[ast.expr]:
        """The parts of `node` that may compute a tensor, rather than look an object up."""
        return [n for n in ast.walk(node) if isinstance(n, _OPERATIONS) and not self.resolve(n)]

    def is_private_variable(self, name: str) -> bool:
        """A local variable that no nested function can see."""
        code = self.source.function.__code__
        return name in code.co_varnames and name not in code.co_cellvars

    def resolve(self, node: ast.AST) -> list[Any]:
        """Every object that `node` may stand for; empty if unknown."""
        values = self._resolve(node)
        return [] if any(value is _UNKNOWN for value in values) else values

    def _resolve(self, node: ast.AST) -> list[Any]:
        if isinstance(node, ast.Name):
            return self._variable(node.id)
        if isinstance(node, ast.Attribute):
            return [_attribute(owner, node.attr) for owner in self.resolve(node.value)]
        if isinstance(node, ast.Subscript):
            return [
                item for owner in self.resolve(node.value) for item in _items(owner, node.slice)
            ]
        return []

    def _variable(self, name: str) -> list[Any]:
        function = self.source.function
        stores = [n for n in mentions(self.definition, name) if not isinstance(n.ctx, ast.Load)]
        if name in self._parameters:
            return [self._module] if name == self.self_name and not stores else []
        if name in function.__code__.co_freevars:
            return [inspect.getclosurevars(function).nonlocals[name]]
        if name not in self._locals and not stores:
            return [function.__globals__.get(name, _UNKNOWN)]
        if len(stores) != 1 or name in self._resolving:
            return []
        self._resolving.add(name)
        values = self._bound_to(stores[0])
        self._resolving.remove(name)
        return values

    def _bound_to(self, target: ast.AST) -> list[Any]:
        parent = self.parents[target]
        if isinstance(parent, ast.Assign):
            return self.resolve(parent.value)
        iterable = self._iterated_by(target)
        owners = [] if iterable is None else self.resolve(iterable)
        return [item for owner in owners for item in _items(owner, None)]

    def _iterated_by(self, target: ast.AST) -> ast.AST | None:
        """The expression whose items a loop target takes, seen through zip and enumerate."""
        parent = self.parents[target]
        if isinstance(parent, (ast.For, ast.comprehension)):
            return parent.iter
        if not isinstance(parent, ast.Tuple):
            return None
        call, index = self._iterated_by(parent), parent.elts.index(target)  # type: ignore[arg-type]
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.args):
            return None
        if call.func.id == "zip" and index < len(call.args):
            return call.args[index]
        return call.args[0] if call.func.id == "enumerate" and index == 1 else None


def _attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, nn.Module) and name in _compat.children(owner):
        return _compat.children(owner)[name]
    if isinstance(owner, (nn.Module, ModuleType)):
        return vars(owner).get(name, _UNKNOWN)
    return _UNKNOWN


def _items(owner: Any, index: ast.AST | None) -> list[Any]:
    if not isinstance(owner, _CONTAINERS) or isinstance(index, ast.Slice):
        return [_UNKNOWN]
    children = _compat.children(owner)
    try:
        key = ast.literal_eval(index)  # type: ignore[arg-type]
    except (ValueError, TypeError):
        return list(children.values())
    if isinstance(key, int) and -len(children) <= key < len(children):
        return [list(children.values())[key]]
    return [children.get(key, _UNKNOWN) if isinstance(key, str) else _UNKNOWN]
