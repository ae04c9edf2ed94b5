"""Which reads of a method's variables are the last, on every path. Such a read hands the variable's
reference on, and any other makes a new one."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)
# Their code runs later, or in a scope of its own.
NESTED = (ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.GeneratorExp)

Live = frozenset[str]


def names_in(nodes: Iterable[ast.AST]) -> Live:
    return frozenset(n.id for node in nodes for n in ast.walk(node) if isinstance(n, ast.Name))


def last_reads(definition: ast.FunctionDef, ignored: Collection[ast.AST] = ()) -> set[ast.Name]:
    walk = _Walk(ignored)
    walk.block(definition.body, frozenset())
    return walk.reads - walk.earlier


class _Walk:
    """Goes backwards. Each method takes the variables that are live after a node, and returns
    those that are live before it."""

    def __init__(self, ignored: Collection[ast.AST]) -> None:
        self._ignored = ignored
        self.reads: set[ast.Name] = set()
        self.earlier: set[ast.Name] = set()  # reads that another may follow
        self._jumps: list[tuple[Live, Live]] = []  # what is live after `break` and `continue`
        # A `with` block may swallow an exception from any of its statements.
        self._after_context: Live = frozenset()

    def block(self, statements: list[ast.stmt], live: Live) -> Live:
        for statement in reversed(statements):
            live = self._statement(statement, live | self._after_context)
        return live

    def _statement(self, node: ast.stmt, live: Live) -> Live:
        match node:
            case ast.Return() | ast.Raise():
                return self._parts(node, self._after_context)
            case ast.Break() | ast.Continue():
                return self._jumps[-1][isinstance(node, ast.Continue)]
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                return self._expression(value, live - {name})
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
                return self._expression(value, live - {name})
            case ast.AugAssign(target=ast.Name(id=name) as target, value=value):
                return self._read(target, self._expression(value, live - {name}))
            case ast.Expr(value=value):
                return self._expression(value, live)
            case ast.If():
                branches = self.block(node.body, live) | self.block(node.orelse, live)
                return self._expression(node.test, branches)
            case ast.For() | ast.While():
                return self._loop(node, live)
            case ast.With():
                outer, self._after_context = self._after_context, live
                body = self.block(node.body, live)
                self._after_context = outer
                return self._whole(node.items, body | live)
        jumps = [each for jump in self._jumps[-1:] for each in jump]
        return self._whole([node], live.union(*jumps))

    def _loop(self, node: ast.For | ast.While, live: Live) -> Live:
        head, before = self.block(node.orelse, live), None
        while head != before:
            before = head
            entry = self._expression(node.test, head) if isinstance(node, ast.While) else head
            self._jumps.append((live, entry))
            body = self.block(node.body, entry)
            self._jumps.pop()
            if isinstance(node, ast.For):
                simple = isinstance(node.target, ast.Name)
                body = (
                    body - names_in([node.target]) if simple else self._whole([node.target], body)
                )
            head |= body
        return self._expression(node.iter if isinstance(node, ast.For) else node.test, head)

    def _expression(self, node: ast.AST, live: Live) -> Live:
        if isinstance(node, ast.Name):
            return self._read(node, live)
        if isinstance(node, ast.IfExp):
            branches = self._expression(node.body, live) | self._expression(node.orelse, live)
            return self._expression(node.test, branches)
        if isinstance(node, (*NESTED, *COMPREHENSIONS, ast.Dict, ast.NamedExpr)):
            return self._whole([node], live)
        return self._parts(node, live)

    def _parts(self, node: ast.AST, live: Live) -> Live:
        """For a node whose parts are evaluated in the order of its fields."""
        for child in reversed(list(ast.iter_child_nodes(node))):
            live = self._expression(child, live)
        return live

    def _read(self, node: ast.Name, live: Live) -> Live:
        if node in self._ignored:
            return live
        (self.earlier if node.id in live else self.reads).add(node)
        return live | {node.id}

    @staticmethod
    def _whole(nodes: Iterable[ast.AST], live: Live) -> Live:
        """For code that is not followed: no read in it is the last, and it may read any name."""
        return live | names_in(nodes)
