"""Rewrites a method so that it works through a `FusionContext`.

Calls, sums and products become the context's consumers, which take lazy values. Every other use of
a value forces it, and everything else that could run code tells the context first.
"""

from __future__ import annotations

import ast
import copy
from typing import Any, TypeVar

from .. import reasons
from . import liveness
from .flow import PEEKS, Flow
from .source import RUNTIME

Node = TypeVar("Node", bound=ast.AST)
_OPERATORS = {
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
}
# These run none of the user's code, given arguments that run none when they are iterated or read.
_ITERATORS = ("zip", "enumerate", "reversed")
_QUERIES = ("len", "range", "isinstance", "type", "super")


def _path(root: str, *names: str) -> ast.expr:
    node: ast.expr = ast.Name(root, ast.Load())
    for name in names:
        node = ast.Attribute(node, name, ast.Load())
    return node


def _at(new: Node, old: ast.AST) -> Node:
    """A new node takes the place of `old`, so that tracebacks show the user's line."""
    return new if hasattr(new, "lineno") else ast.copy_location(new, old)


def _context(method: str, *args: ast.expr) -> ast.Call:
    return ast.Call(_path(reasons.CONTEXT, method), list(args), [])


def _tape(method: str, value: ast.expr) -> ast.Call:
    return ast.Call(_path(reasons.CONTEXT, "tape", method), [value], [])


def _force(value: ast.expr, reason: str = reasons.GUARDED) -> ast.expr:
    return ast.Call(_path(RUNTIME, "force"), [value, ast.Constant(reason)], [])


def _store(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _changed(node: Node, **fields: Any) -> Node:
    result = copy.copy(node)
    vars(result).update(fields)
    return result


def rewrite(flow: Flow, lazy: bool) -> ast.FunctionDef:
    """The `lazy` form shares its caller's context, and may take and return a pending value."""
    definition = flow.definition
    start: list[ast.stmt] = []
    arguments = definition.args
    end: list[ast.stmt] = []
    if not lazy:
        start.append(_store(reasons.CONTEXT, ast.Call(_path(RUNTIME, "FusionContext"), [], [])))
        end.append(ast.Expr(_context("finish")))
    else:
        arguments = _changed(
            arguments,
            kwonlyargs=[*arguments.kwonlyargs, _at(ast.arg(reasons.CONTEXT), definition)],
            kw_defaults=[*arguments.kw_defaults, None],
        )
        if flow.input_name and flow.input_name not in flow.variables:
            start.append(_store(flow.input_name, _force(ast.Name(flow.input_name, ast.Load()))))
    body = _Editor(flow, lazy).block(definition.body)
    documented = int(ast.get_docstring(definition) is not None)
    start, end = (
        [_at(node, definition.body[i]) for node in nodes] for nodes, i in ((start, 0), (end, -1))
    )
    body = [*body[:documented], *start, *body[documented:], *end]
    return _changed(definition, args=arguments, body=body)


class _Editor:
    def __init__(self, flow: Flow, lazy: bool) -> None:
        self._flow = flow
        self._returns_lazy = lazy
        self._in_context = False

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [_at(new, old) for old in statements for new in self._statement(old)]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        variables = self._flow.variables
        match node:
            case ast.Return():
                value = self._lazy(node.value) if node.value else ast.Constant(None)
                if self._in_context or not self._returns_lazy:
                    value = _context("close" if self._in_context else "finish", value)
                return [_changed(node, value=value)]
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ):
                return [
                    _changed(node, value=(self._lazy if name in variables else self._value)(value))
                ]
            case ast.AugAssign(target=ast.Name(id=name), op=ast.Add()) if name in variables:
                old = self._read(ast.Name(name, ast.Load()), node.target in self._flow.last_reads)
                add = _context(
                    "add", _path(RUNTIME, "operator", "iadd"), old, self._lazy(node.value)
                )
                return [_store(name, add)]
            case ast.Expr(value=ast.Call() as call) if self._flow.consumer(call):
                return [_changed(node, value=_tape("release", self._lazy(call)))]
            case ast.Expr():
                return [_changed(node, value=self._value(node.value))]
            case ast.If() | ast.While():
                blocks = {"body": self.block(node.body), "orelse": self.block(node.orelse)}
                return [_changed(node, test=self._test(node.test), **blocks)]
            case ast.Assert():
                test = ast.BoolOp(ast.Or(), [self._test(node.test), _context("close")])
                return [_changed(node, test=test, msg=node.msg and self._value(node.msg))]
            case ast.For() if _binds_names(node.target):
                blocks = {"body": self.block(node.body), "orelse": self.block(node.orelse)}
                return [_changed(node, iter=self._iterable(node.iter), **blocks)]
            case ast.With():
                return self._with(node)
            case ast.Break() | ast.Continue() if self._in_context:
                return [ast.Expr(_context("close")), node]
            case ast.Pass() | ast.Break() | ast.Continue() | ast.Global() | ast.Nonlocal():
                return [node]
            case ast.Assign() | ast.AugAssign() if not variables & _targets(node):
                return [_changed(node, value=_context("barrier", self._value(node.value)))]
        return [ast.Expr(_context("close")), _Forcing(variables).visit(copy.deepcopy(node))]

    def _with(self, node: ast.With) -> list[ast.stmt]:
        """Nothing stays pending across the border, where the mode may change."""
        outer, self._in_context = self._in_context, True
        body = [*self.block(node.body), _at(ast.Expr(_context("close")), node)]
        self._in_context = outer
        items = [_Forcing(self._flow.variables).visit(copy.deepcopy(item)) for item in node.items]
        return [ast.Expr(_context("close")), _changed(node, items=items, body=body)]

    def _read(self, node: ast.Name, last: bool) -> ast.expr:
        if last or node.id not in self._flow.variables:
            return node
        return _tape("share_as_factor" if node in self._flow.factors else "share", node)

    def _lazy(self, node: ast.expr) -> ast.expr:
        """An expression for a consumer that takes a pending value."""
        result: ast.expr
        match node:
            case ast.Name():
                result = self._read(node, node in self._flow.last_reads)
            case ast.IfExp():
                result = ast.IfExp(
                    self._test(node.test), self._lazy(node.body), self._lazy(node.orelse)
                )
            case ast.BinOp(op=ast.Add()):
                function = _path(RUNTIME, "operator", "add")
                result = _context("add", function, self._lazy(node.left), self._lazy(node.right))
            case ast.BinOp(op=ast.Mult()) if self._has_factor(node):
                result = _context("multiply", self._lazy(node.left), self._lazy(node.right))
            case ast.Call() if kind := self._flow.consumer(node):
                result = self._consumer(kind, node)
            case _:
                return self._value(node)
        return _at(result, node)

    def _has_factor(self, product: ast.BinOp) -> bool:
        operands = (product.left, product.right)
        return any(isinstance(n, ast.Name) and n.id in self._flow.variables for n in operands)

    def _consumer(self, kind: str, call: ast.Call) -> ast.expr:
        function: Any = call.func
        if kind == "call":
            first = [self._callee(function), self._lazy(call.args[0])]
            return self._consume(kind, call, first, call.args[1:])
        if kind == "mean":
            return self._consume(kind, call, [self._lazy(function.value)], call.args)
        if kind == "add":
            return _context("add", self._value(function), *map(self._lazy, call.args))
        value, name = self._lazy(function.value), ast.Constant(function.attr)
        if kind == "method":
            return _context("method", value, name)
        return _context("add", name, value, self._lazy(call.args[0]))

    def _callee(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Attribute(value=ast.Name(id=name)) if name not in self._flow.variables:
                pass
            # A name that starts with two underscores is mangled, and a peek must not force.
            case ast.Attribute() if not node.attr.startswith("__") and node.attr not in PEEKS:
                return _at(
                    _context("callee", self._value(node.value), ast.Constant(node.attr)), node
                )
        return self._value(node)

    def _consume(
        self, method: str, call: ast.Call, first: list[ast.expr], rest: list[ast.expr]
    ) -> ast.Call:
        keywords = [
            _changed(keyword, value=self._value(keyword.value)) for keyword in call.keywords
        ]
        return ast.Call(_path(reasons.CONTEXT, method), [*first, *map(self._value, rest)], keywords)

    def _value(self, node: ast.expr) -> ast.expr:
        """An expression for a consumer that needs the real thing."""
        return _at(self._computed(node), node)

    def _computed(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Name():
                is_variable = node.id in self._flow.variables
                return _force(node, self._flow.fate(node)) if is_variable else node
            case ast.Constant():
                return node
            case ast.IfExp() | ast.BinOp(op=ast.Add()):
                return _force(self._lazy(node), self._flow.fate(node))
            case ast.BinOp(op=ast.Mult()) if self._has_factor(node):
                return _force(self._lazy(node), self._flow.fate(node))
            case ast.Call() if self._flow.consumer(node):
                return _force(self._lazy(node), self._flow.fate(node))
            case ast.Call():
                return self._call(node)
            case ast.Attribute(value=ast.Name(id=name) as owner) if (
                node.attr in PEEKS and name in self._flow.variables
            ):
                like = ast.Call(_path(RUNTIME, "peek"), [owner], [])
                return _changed(node, value=_context("owner", like, ast.Constant(node.attr)))
            case ast.Attribute():
                owned = _context("owner", self._value(node.value), ast.Constant(node.attr))
                return _changed(node, value=owned)
            case ast.BinOp() if type(node.op) in _OPERATORS:
                function = _path(RUNTIME, "operator", _OPERATORS[type(node.op)])
                return _context(
                    "compute", function, self._value(node.left), self._value(node.right)
                )
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                return self._parts(node, self._value)
            case ast.Compare() | ast.BinOp() | ast.UnaryOp() | ast.BoolOp():
                return self._parts(node, self._test)
            case ast.Subscript():
                return _changed(node, value=self._test(node.value), slice=self._value(node.slice))
            case ast.Tuple() | ast.List() | ast.Slice() | ast.Dict() | ast.Set():
                return self._parts(node, self._value)
            case ast.Starred():
                return _changed(node, value=self._iterable(node.value))
            case ast.ListComp(generators=[ast.comprehension(ifs=[], is_async=0) as loop]):
                loop = _changed(loop, iter=self._iterable(loop.iter))
                return _changed(node, elt=self._value(node.elt), generators=[loop])
        unfollowed = _Forcing(self._flow.variables).visit(copy.deepcopy(node))
        return ast.BoolOp(ast.Or(), [_context("close"), unfollowed])

    def _call(self, node: ast.Call) -> ast.expr:
        """A call that the context does not make. It hears of it once the arguments are ready."""
        simple = not node.keywords and ast.Starred not in map(type, node.args)
        if simple and self._flow.is_builtin(node.func, *_QUERIES):
            inspected = self._flow.is_builtin(node.func, "isinstance", "type", "super")
            return _changed(
                node, args=list(map(self._value if inspected else self._test, node.args))
            )
        function, args = self._value(node.func), list(map(self._value, node.args))
        keywords = [
            _changed(keyword, value=self._value(keyword.value)) for keyword in node.keywords
        ]
        if self._flow.is_builtin(node.func, "getattr") and len(args) > 1 and simple:
            return _context("attribute", *args)
        if keywords:
            keywords[-1].value = _context("barrier", keywords[-1].value)
        elif args and not isinstance(args[-1], ast.Starred):
            args[-1] = _context("barrier", args[-1])
        elif args:
            args.append(ast.Starred(_context("barrier", ast.Tuple([], ast.Load())), ast.Load()))
        else:
            function = _context("barrier", function)
        return ast.Call(function, args, keywords)

    def _parts(self, node: ast.expr, edit: Any) -> ast.expr:
        def edited(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(edited, value))
            return edit(value) if isinstance(value, ast.expr) else value

        return _changed(node, **{name: edited(value) for name, value in ast.iter_fields(node)})

    def _test(self, node: ast.expr) -> ast.expr:
        value = self._value(node)
        return value if isinstance(node, ast.Constant) else _at(_context("read", value), node)

    def _iterable(self, node: ast.expr) -> ast.expr:
        wraps = isinstance(node, ast.Call) and self._flow.is_builtin(node.func, *_ITERATORS)
        if wraps and isinstance(node, ast.Call) and ast.Starred not in map(type, node.args):
            count = len(node.args) if self._flow.is_builtin(node.func, "zip") else 1
            wrap = self._test if self._flow.is_builtin(node.func, "reversed") else self._iterable
            args = [*map(wrap, node.args[:count]), *map(self._value, node.args[count:])]
            keywords = [_changed(k, value=self._value(k.value)) for k in node.keywords]
            return _changed(node, args=args, keywords=keywords)
        return _at(_context("iterate", self._value(node)), node)


def _binds_names(target: ast.expr) -> bool:
    return all(isinstance(n, (ast.Name, ast.Tuple, ast.expr_context)) for n in ast.walk(target))


def _targets(node: ast.Assign | ast.AugAssign) -> frozenset[str]:
    """The variables that the targets read."""
    if isinstance(node, ast.AugAssign):
        return liveness.names_in([node.target])
    return liveness.names_in(target for target in node.targets if not _binds_names(target))


class _Forcing(ast.NodeTransformer):
    """For code that is not followed, and runs with nothing pending."""

    def __init__(self, variables: set[str]) -> None:
        self._variables = variables

    def visit_Name(self, node: ast.Name) -> ast.AST:
        read = isinstance(node.ctx, ast.Load) and node.id in self._variables
        return _at(_force(node), node) if read else node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name) or node.target.id not in self._variables:
            return node
        name = node.target.id
        both = [_store(name, _force(ast.Name(name, ast.Load()))), node]
        return _at(ast.If(ast.Constant(True), both, []), node)
