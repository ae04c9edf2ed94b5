"""The rewrites that send a chain through `deferred`."""

from __future__ import annotations

import ast

from .source import Edit

_DEFERRED = "_mkldnn_bn_deferred"


def _helper(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(_DEFERRED, ast.Load()), name, ast.Load())


def _invoke(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(_helper(name), list(args), [])


def _store(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def import_helpers(definition: ast.FunctionDef) -> ast.AST:
    """The method imports `deferred` itself. That leaves the user's globals alone, and works for a
    bound method that outlives the fused class."""
    statement = ast.ImportFrom("mkldnn_bn._fusion", [ast.alias("runtime", _DEFERRED)], 0)
    definition.body.insert(ast.get_docstring(definition) is not None, statement)
    return definition


def defer(producer: ast.expr | None, exposed: bool, interrupted: bool) -> Edit:
    """`layer(x)`"""
    extra = (producer or ast.Constant(None), ast.Constant(exposed))

    def edit(node: ast.Call) -> ast.AST:
        result = _invoke("defer", node.func, node.args[0], *extra)
        return _invoke("keep_order", result) if interrupted else result

    return edit


def call(*, last: bool, in_place: bool = False) -> Edit:
    """`function(v, ...)`. After the last call of a chain nothing is pending."""

    def edit(node: ast.Call) -> ast.AST:
        result = _invoke("call_in_place" if in_place else "call", node.func, *node.args)
        result.keywords = node.keywords
        return _invoke("force", result) if last else result

    return edit


def method(node: ast.Call) -> ast.AST:
    """`v.relu()`, `v.add(other)` and their in-place forms"""
    assert isinstance(node.func, ast.Attribute)
    runner = "combine" if node.args else "call"
    return _invoke(runner, _helper(node.func.attr), node.func.value, *node.args)


def plus(node: ast.BinOp) -> ast.AST:
    """`a + b`"""
    return _invoke("combine", _helper("plus"), node.left, node.right)


def plus_in_place(node: ast.AugAssign) -> ast.AST:
    """`v += other`"""
    assert isinstance(node.target, ast.Name)
    old = ast.Name(node.target.id, ast.Load())
    return _store(node.target.id, _invoke("combine", _helper("plus_in_place"), old, node.value))


def combine(node: ast.Call) -> ast.AST:
    """`torch.add(a, b)`"""
    return _invoke("combine", node.func, *node.args)


def assign(name: str) -> Edit:
    """An expression statement, whose value the variable `name` now takes."""
    return lambda node: _store(name, node.value)


def apply_in(helper: str, name: str, *branches: str) -> Edit:
    """An `if`, some of whose branches must first pass the variable `name` through `helper`."""

    def edit(node: ast.If) -> ast.AST:
        for branch in branches:
            value = _invoke(helper, ast.Name(name, ast.Load()))
            getattr(node, branch).insert(0, _store(name, value))
        return node

    return edit
