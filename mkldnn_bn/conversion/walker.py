"""Steps through one method for the forecast, with sets of possible values in place of values."""

from __future__ import annotations

import ast
import builtins
import inspect
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from .. import _compat
from .._fusion import derived, ops
from .._fusion.rewrite import liveness
from .._fusion.rewrite.flow import PEEKS, Flow

UNKNOWN = object()
Values = set[Any]
_Variables = dict[str, Values]
_MAX_ITEMS = 1024  # of a loop that is followed item by item
_CONTAINERS = (nn.Sequential, nn.ModuleList, tuple, range)
_CONSTANTS = (bool, int, float, str, type(None))
_KNOWN = (*_CONSTANTS, nn.Module, ModuleType, type, Tensor)
_BUILTINS = (len, range, zip, enumerate, reversed, getattr, hasattr, isinstance)


def _known(value: Any) -> Any:
    """`value` in a form that a set can hold, and that no code of the user's can come from."""
    if type(value) in (list, tuple) and len(value) <= _MAX_ITEMS:
        return tuple(map(_known, value))
    known = isinstance(value, _KNOWN) or inspect.isroutine(value)
    return value if known and type(value).__hash__ is not None else UNKNOWN


def _only(values: Values) -> Any:
    return next(iter(values)) if len(values) == 1 else UNKNOWN


def _truth(values: Values) -> bool | None:
    value = _only(values)
    if isinstance(value, (*_CONSTANTS, *_CONTAINERS)):
        return bool(value)
    return True if isinstance(value, nn.Module) and not hasattr(value, "__len__") else None


class Walker:
    def __init__(self, seer: Any, module: nn.Module, function: FunctionType, flow: Flow) -> None:
        self._seer, self._function, self._flow = seer, function, flow
        self._variables: _Variables = {flow.self_name: {module}}
        self._returned: Values = set()

    def run(self, args: list[Values], kwargs: dict[str, Values]) -> Values:
        code = self._function.__code__
        for name, values in (
            *zip(code.co_varnames[1 : code.co_argcount], args, strict=False),
            *kwargs.items(),
        ):
            self._bind(name, values)
        self._block(self._flow.definition.body)
        return self._returned or {None}

    def _bind(self, name: str, values: Values) -> None:
        held = name in self._flow.variables
        self._variables[name] = values if held else self._seer.force(values)

    def _block(self, statements: list[ast.stmt]) -> bool:
        """Returns whether the code after it can be reached."""
        return all(map(self._statement, statements))

    def _either(self, *blocks: list[ast.stmt]) -> bool:
        start, ends = self._variables, []
        for block in blocks:
            self._variables = dict(start)
            if self._block(block):
                ends.append(self._variables)
        names = {name for end in ends for name in end}
        self._variables = {n: set().union(*(end.get(n, ()) for end in ends)) for n in names}
        return bool(ends)

    def _statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Return():
                self._returned |= self._lazy(node.value) if node.value else {None}
                return False
            case ast.Raise():
                return False
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ):
                self._bind(name, self._lazy(value))
            case ast.AugAssign(target=ast.Name(id=name) as target, op=ast.Add()):
                self._bind(name, self._seer.add(self._lazy(target), self._lazy(node.value), True))
            case ast.Expr(value=ast.Call() as call) if subject := self._flow.statement_subject(
                node
            ):
                self._in_place(call, subject)
            case ast.If():
                truth = _truth(self._value(node.test))
                blocks = [
                    b
                    for b, taken in ((node.body, True), (node.orelse, False))
                    if truth in (taken, None)
                ]
                return self._either(*blocks)
            case ast.For():
                items = _only(self._value(node.iter))
                for item in items if isinstance(items, _CONTAINERS) else ():
                    self._unpack(node.target, item)
                    self._either(node.body) or self._variables.update(
                        {self._flow.self_name: {UNKNOWN}}
                    )
                if not isinstance(items, _CONTAINERS):
                    self._unpack(node.target, UNKNOWN)
                    self._either(node.body, [])
            case ast.While():
                self._either(node.body, [])
            case ast.With():
                return self._block(node.body)
            case ast.Assert() | ast.Expr() | ast.Assign() | ast.AugAssign():
                value = node.test if isinstance(node, ast.Assert) else node.value
                self._value(value)
                for other in getattr(node, "targets", [getattr(node, "target", None)]):
                    if other is not None:
                        self._unpack(other, UNKNOWN)
            case _:
                for name in liveness.names_in([node]) & self._variables.keys():
                    self._variables[name] = self._seer.force(self._variables[name])
        return True

    def _in_place(self, call: ast.Call, subject: ast.Name) -> None:
        callee = _only(self._value(call.func)) if subject in call.args else None
        name = getattr(call.func, "attr", "")
        given = len(call.args) + len(call.keywords) > 1 and "False" not in ast.unparse(call)
        if name.endswith("_") or getattr(callee, "inplace", False) or given:
            self._variables[subject.id] = self._call(call, subject)
        else:
            self._call(call)

    def _unpack(self, target: ast.AST, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._variables[target.id] = {value}
        elif isinstance(target, ast.Tuple):
            fits = isinstance(value, tuple) and len(value) == len(target.elts)
            for index, part in enumerate(target.elts):
                self._unpack(part, value[index] if fits else UNKNOWN)

    def _value(self, node: ast.AST) -> Values:
        return self._seer.force(self._lazy(node))  # type: ignore[no-any-return]

    def _lazy(self, node: ast.AST, taken: ast.AST | None = None) -> Values:
        match node:
            case ast.Constant():
                return {_known(node.value)}
            case ast.Name(id=name) if name in self._variables:
                if node is not taken and node not in self._flow.last_reads:
                    self._variables[name] = self._seer.force(self._variables[name])
                return self._variables[name]
            case ast.Name():
                return {self._global(node.id)}
            case ast.Attribute(value=ast.Name(id=name)) if (
                node.attr in PEEKS and name in self._flow.variables
            ):
                return {UNKNOWN}
            case ast.Attribute():
                owners = self._value(node.value)
                return set().union(*(self._attribute(owner, node.attr) for owner in owners))
            case ast.IfExp():
                truth = _truth(self._value(node.test))
                arms = [
                    p
                    for p, when in ((node.body, True), (node.orelse, False))
                    if truth in (when, None)
                ]
                return set().union(*map(self._lazy, arms))
            case ast.BinOp(op=ast.Add()):
                left, right = self._lazy(node.left), self._lazy(node.right)
                if type(a := _only(left)) is type(b := _only(right)) in (int, str):
                    return {a + b}
                return self._seer.add(left, right, False)  # type: ignore[no-any-return]
            case ast.Call():
                return self._call(node)
            case ast.ListComp(generators=[loop]):
                self._statement(ast.For(loop.target, loop.iter, [ast.Expr(node.elt)], [], lineno=0))
                return {UNKNOWN}
            case ast.Lambda() | ast.GeneratorExp():
                return {UNKNOWN}
        parts = [
            self._value(part)
            for part in ast.iter_child_nodes(node)
            if isinstance(part, (ast.expr, ast.keyword))
        ]
        return self._evaluate(node, parts)

    @staticmethod
    def _evaluate(node: Any, parts: list[Values]) -> Values:
        """The few expressions that pick a module, or decide a branch."""
        known = list(map(_only, parts))
        if isinstance(node, ast.Subscript):
            return _items(known[0], known[1], node.slice)
        if isinstance(node, ast.BoolOp):
            truths, decisive = list(map(_truth, parts)), isinstance(node.op, ast.Or)
            return {decisive if decisive in truths else UNKNOWN if None in truths else not decisive}
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            truth = _truth(parts[0])
            return {UNKNOWN if truth is None else not truth}
        if any(value is UNKNOWN for value in known):
            return {UNKNOWN}
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            return {(known[0] is known[1]) == isinstance(node.ops[0], ast.Is)}
        if isinstance(node, (ast.FormattedValue, ast.keyword)):
            return parts[0]
        if isinstance(node, (ast.Tuple, ast.List)):
            return {tuple(known)}
        if not all(isinstance(value, _CONSTANTS) for value in known):
            return {UNKNOWN}
        if isinstance(node, ast.JoinedStr):
            return {"".join(map(str, known))}
        operation = _ARITHMETIC.get(
            type(getattr(node, "op", None) or getattr(node, "ops", [None])[0])
        )
        numbers = all(isinstance(value, (int, float)) for value in known) and len(known) <= 2
        return {operation(*known) if operation and numbers else UNKNOWN}

    def _global(self, name: str) -> Any:
        function = self._function
        code = function.__code__
        if name in code.co_freevars:
            try:
                return _known(function.__closure__[code.co_freevars.index(name)].cell_contents)  # type: ignore[index]
            except ValueError:  # it is assigned later
                return UNKNOWN
        if name in (*code.co_varnames, *code.co_cellvars):
            return UNKNOWN
        return _known(function.__globals__.get(name, vars(builtins).get(name, UNKNOWN)))

    def _attribute(self, owner: Any, name: str) -> Values:
        if isinstance(owner, ModuleType):
            return {_known(vars(owner).get(name, UNKNOWN))}
        if not isinstance(owner, nn.Module) or name == "training":
            return {UNKNOWN}
        member = inspect.getattr_static(derived.base_class(owner), name, UNKNOWN)
        if isinstance(member, property):
            return self._seer.force(self._seer.walk(owner, member.fget, [], {}))  # type: ignore[no-any-return]
        for members in (vars(owner), *_compat.members(owner)):
            if name in members:
                return {_known(members[name])}
        return {MethodType(member, owner) if isinstance(member, FunctionType) else _known(member)}

    def _call(self, node: ast.Call, taken: ast.AST | None = None) -> Values:
        kind, function, seer = self._flow.consumer(node), node.func, self._seer
        if kind in ("method", "add_method"):
            assert isinstance(function, ast.Attribute)
            value = self._lazy(function.value, taken)
            if kind == "method":
                return seer.call({getattr(Tensor, function.attr)}, value, [], {})  # type: ignore[no-any-return]
            return seer.add(value, self._lazy(node.args[0]), function.attr == "add_")  # type: ignore[no-any-return]
        functions = self._value(function)
        if kind == "add" and _only(functions) in ops.ADDS:
            return seer.add(*map(self._lazy, node.args), False)  # type: ignore[no-any-return]
        first = [self._lazy(node.args[0], taken)] if kind == "call" else []
        args = first + [self._value(arg) for arg in node.args[len(first) :]]
        kwargs = {k.arg or "": self._value(k.value) for k in node.keywords}
        if any(_only(functions) is builtin for builtin in _BUILTINS):
            return self._builtin(_only(functions), list(map(_only, args)))
        view = getattr(function, "attr", None) if not args else None
        if view in ("children", "values", "items"):
            owner = _only(self._value(function.value))  # type: ignore[attr-defined]
            if isinstance(owner, nn.Module):
                pairs = tuple(_compat.children(owner).items())
                return {pairs if view == "items" else tuple(child for _, child in pairs)}
        result: Values = seer.call(functions, args[0] if args else {UNKNOWN}, args[1:], kwargs)
        return result if kind == "call" else seer.force(result)

    def _builtin(self, function: Any, args: list[Any]) -> Values:
        if function in (getattr, hasattr):
            if len(args) < 2 or not (isinstance(args[0], nn.Module) and isinstance(args[1], str)):
                return {UNKNOWN}
            found = self._attribute(*args[:2])
            return found if function is getattr else {UNKNOWN if UNKNOWN in found else True}
        if function is isinstance or not all(isinstance(arg, (int, *_CONTAINERS)) for arg in args):
            return {UNKNOWN}
        try:
            result = function(*args)
            small = (
                isinstance(result, int)
                or not isinstance(result, range)
                or len(result) <= _MAX_ITEMS
            )
            return {result if isinstance(result, int) else tuple(result) if small else UNKNOWN}
        except (TypeError, ValueError, OverflowError):
            return {UNKNOWN}


_ARITHMETIC: dict[type, Any] = {
    ast.USub: lambda a: -a,
    ast.Sub: lambda a, b: a - b,
    ast.Mult: lambda a, b: a * b,
    ast.Eq: lambda a, b: a == b,
    ast.NotEq: lambda a, b: a != b,
    ast.Lt: lambda a, b: a < b,
    ast.Gt: lambda a, b: a > b,
}


def _items(owner: Any, key: Any, index: ast.AST) -> Values:
    if isinstance(owner, nn.ModuleDict):
        children = _compat.children(owner)
        return (
            {children[key]}
            if isinstance(key, str) and key in children
            else set(children.values()) or {UNKNOWN}
        )
    if not isinstance(owner, _CONTAINERS) or not len(owner):
        return {UNKNOWN}
    items = tuple(owner)
    if isinstance(index, ast.Slice):
        try:
            bounds: list[Any] = [
                part and ast.literal_eval(part) for part in (index.lower, index.upper, index.step)
            ]
            return {items[slice(*bounds)]}
        except (TypeError, ValueError):
            return {items}
    return {items[key]} if isinstance(key, int) and -len(items) <= key < len(items) else set(items)
