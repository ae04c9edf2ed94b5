"""Where a method's values may stay pending. It follows from the syntax alone."""

from __future__ import annotations

import ast

from .. import concatenation, ops, reasons
from . import liveness
from .source import Source

PEEKS = ("shape", "ndim", "dtype", "device", "dim", "size")
ACTIVATION_METHODS = ("relu", "relu_")
ADD_METHODS = ("add", "add_")


def _factors(definition: ast.FunctionDef) -> set[ast.AST]:
    """The reads that leave a reference which can only go to a product.

    Those are a product's own operands, and a variable's last read apart from them. A look at its
    shape or its maximum does not count, since that hands it to nobody.
    """
    operands: set[ast.AST] = set()
    looks: set[ast.AST] = set()
    for node in ast.walk(definition):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            operands |= {node.left, node.right}
        elif isinstance(node, ast.Attribute) and node.attr in (*PEEKS, "amax"):
            looks.add(node.value)
    return operands | liveness.last_reads(definition, operands | looks)


class Flow:
    def __init__(self, source: Source) -> None:
        self.definition = definition = source.definition
        code = source.code
        self.self_name = code.co_varnames[0]
        loops = [n.target for n in ast.walk(definition) if isinstance(n, ast.comprehension)]
        self._locals = {*code.co_varnames, *code.co_cellvars, *liveness.names_in(loops)}
        nested = (*liveness.NESTED, *liveness.COMPREHENSIONS)
        inner = [n for n in ast.walk(definition) if isinstance(n, nested) and n is not definition]
        # The variables that may hold a pending value: no other scope can see them.
        self.variables = (
            set(code.co_varnames[1:]) - set(code.co_cellvars) - liveness.names_in(inner)
        )
        self.last_reads = liveness.last_reads(definition)
        self.factors = _factors(definition)
        positional = [*definition.args.posonlyargs, *definition.args.args]
        self.input_name = positional[1].arg if len(positional) > 1 else None
        self._parents = {c: n for n in ast.walk(definition) for c in ast.iter_child_nodes(n)}

    def fate(self, node: ast.expr) -> str:
        """Why a value that must be computed here has nothing fused, for `explain`."""
        if isinstance(node, ast.Name) and node not in self.last_reads:
            return reasons.USED_ELSEWHERE
        user = self._parents.get(node, node)
        if isinstance(user, (ast.List, ast.Tuple, ast.ListComp, ast.Dict)):
            return reasons.goes_to("a list, tuple or dict")
        if isinstance(user, ast.Attribute):
            return reasons.goes_to(f"`.{user.attr}`")
        user = self._parents[user] if isinstance(user, ast.keyword) else user
        text = ast.unparse(user.func if isinstance(user, ast.Call) else user).splitlines()[0]
        return reasons.goes_to(f"`{text if len(text) <= 40 else text[:37] + '...'}`")

    def is_builtin(self, node: ast.AST, *names: str) -> bool:
        return isinstance(node, ast.Name) and node.id in names and node.id not in self._locals

    def consumer(self, call: ast.Call) -> str | None:
        """The method of `FusionContext` that makes this call, if it may take a pending value."""
        function, args = call.func, call.args
        if any(isinstance(arg, ast.Starred) for arg in args[:2]):
            return None
        name = getattr(function, "attr", None) or getattr(function, "id", None)
        on_value = isinstance(function, ast.Attribute) and self._may_be_value(function.value)
        if name in ADD_METHODS and not call.keywords and len(args) == 2 - on_value:
            return "add_method" if on_value else "add"
        if name in ACTIVATION_METHODS and not args and not call.keywords and on_value:
            return "method"
        if name == "mean" and on_value:
            return "mean"
        # Other calls stay as they are, since some look at their caller's frame.
        literal = not args or isinstance(args[0], (ast.Constant, ast.JoinedStr))
        known = name in ops.FUNCTION_NAMES or name in concatenation.NAMES
        if not literal and (known or self._may_be_module(function)):
            return "call"
        return None

    def _may_be_value(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id in self.variables
        return isinstance(node, ast.BinOp) or (
            isinstance(node, ast.Call) and self.consumer(node) is not None
        )

    def _may_be_module(self, node: ast.AST) -> bool:
        while isinstance(node, (ast.Attribute, ast.Subscript)):
            node = node.value
        if isinstance(node, ast.Call) and self.is_builtin(node.func, "getattr"):
            return True
        return isinstance(node, ast.Name) and node.id in self._locals
