"""Follows a layer's output through a method, to prove that it reaches an activation and nothing
else. The proof is local: it leaves all other code, control flow included, as it was written.
"""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ... import _compat
from .. import derived, patterns, runtime
from . import edits
from .scope import LOOPS, Scope, calls, mentions, start_of
from .source import Edit

NO_ACTIVATION = "no activation that can be fused follows it"
USED_ELSEWHERE = "its output is used elsewhere too"
CONTROL_FLOW = "control flow lies between it and what follows"
HOOKED = "a hook would see other values"
EXPOSED = "code that runs before the activation could modify its input"
STALE = "code that runs before the activation could read its running statistics"

_STATE = {
    "running_mean",
    "running_var",
    "num_batches_tracked",
    "buffers",
    "named_buffers",
    "_buffers",
    "get_buffer",
    "state_dict",
}
# Their contents may run later, repeatedly or not at all.
_LAZY = (ast.IfExp, ast.BoolOp, ast.Compare, ast.Lambda, *LOOPS)
_SIMPLE = (ast.Assign, ast.AugAssign, ast.Return, ast.Expr)
_OUT_OF_REACH = (ast.Try, getattr(ast, "TryStar", ast.Try), ast.Lambda, ast.ClassDef)


class Unfusable(Exception):
    """Its message is the reason."""


@dataclass
class Chain:
    """From a layer's call to its activation."""

    activation: str = ""
    residual: bool = False
    exposed: bool = False  # other code is called while the layer's call is pending
    interrupted: bool = False  # something is computed meanwhile, whichever branches are taken
    edits: dict[ast.AST, Edit] = field(default_factory=dict)


def is_hooked(module: Any) -> bool:
    """Whether calling it runs other code than its class came with."""
    return isinstance(module, nn.Module) and (
        _compat.has_hooks(module) or derived.is_patched(module)
    )


def check_unhooked(modules: list[Any]) -> None:
    if any(map(is_hooked, modules)):
        raise Unfusable(HOOKED)


def follow(scope: Scope, start: ast.Call) -> Chain:
    """Raises `Unfusable` unless the value of the call `start` can stay pending."""
    around = list(scope.ancestors(start))[:-1]
    if any(isinstance(n, (*_OUT_OF_REACH, ast.FunctionDef)) for n in around):
        raise Unfusable("it is called in a try block or a nested function")
    if len(start.args) != 1 or start.keywords or isinstance(start.args[0], ast.Starred):
        raise Unfusable("it is called with other arguments than its input")
    if not scope.resolve(ast.Name(scope.self_name)):
        raise Unfusable("the method reassigns self")

    chain = Chain()
    node: ast.AST = start
    while not chain.activation:
        step = _take_step(scope, chain, node)
        node = step if step is not None else _next_use(scope, chain, node)
    if _may_read_statistics(scope, start, node):
        raise Unfusable(STALE)

    producer = _producer(scope, start) if chain.exposed else None
    if chain.exposed and producer is None:
        callees = scope.resolve(start.func)
        if not all(runtime.is_sequential(m) and _ends_privately(m) for m in callees):
            raise Unfusable(EXPOSED)
    chain.edits[start] = edits.defer(producer, chain.exposed, chain.interrupted)
    return chain


def _may_read_statistics(scope: Scope, start: ast.Call, end: ast.AST) -> bool:
    """They are updated only when the activation is reached."""
    if scope.parents[start] is end:
        return False
    lines = range(start.lineno, (scope.statement(end).end_lineno or 0) + 1)
    for node in ast.walk(scope.definition):
        if isinstance(node, ast.Attribute):
            owners = scope.resolve(node.value) if node.lineno in lines else []
            members = [getattr(type(owner), node.attr, None) for owner in owners]
            if node.attr in _STATE or any(isinstance(member, property) for member in members):
                return True
        elif isinstance(node, ast.Constant) and node.value in _STATE:
            return True
    return False


def _take_step(scope: Scope, chain: Chain, node: ast.AST) -> ast.AST | None:
    """If `node` goes straight into an identity, an add or an activation, returns that."""
    parent = scope.parents[node]
    if isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Add):
        _add(scope, chain, parent.right if node is parent.left else None)
        chain.edits[parent] = edits.plus
        return parent
    if isinstance(parent, ast.AugAssign) and isinstance(parent.op, ast.Add):
        if node is not parent.target:
            raise Unfusable("it is added in place to another tensor")
        _add(scope, chain, parent.value)
        chain.edits[parent] = edits.plus_in_place
        return parent
    if isinstance(parent, ast.Attribute):
        return _take_method(scope, chain, parent)
    if not isinstance(parent, ast.Call) or node not in parent.args:
        return None

    callees = scope.resolve(parent.func)
    extra = [*parent.args[1:], *parent.keywords]
    if calls(parent.func) or any(isinstance(arg, ast.Starred) for arg in parent.args):
        return None
    if callees and callees[0] is torch.add and len(parent.args) == 2 and not parent.keywords:
        _add(scope, chain, parent.args[1] if node is parent.args[0] else None)
        chain.edits[parent] = edits.combine
        return parent
    if not callees or node is not parent.args[0] or any(calls(arg) for arg in extra):
        return None
    if all(type(callee) is nn.Identity for callee in callees) and not extra:
        check_unhooked(callees)
        chain.edits[parent] = edits.call(last=False)
        return parent
    names = {runtime.activation_of(callee) for callee in callees}
    name = names.pop()
    if name is None or names:
        return None
    check_unhooked(callees)
    discarded = _activate(scope, chain, name, parent, node)
    if discarded and not _works_in_place(callees[0], parent):
        raise Unfusable(NO_ACTIVATION)
    chain.edits[parent] = edits.call(last=True, in_place=discarded)
    return parent


def _take_method(scope: Scope, chain: Chain, method: ast.Attribute) -> ast.AST | None:
    call = scope.parents[method]
    if not isinstance(call, ast.Call) or call.func is not method or call.keywords:
        return None
    discarded = isinstance(scope.parents[call], ast.Expr)
    if discarded and not method.attr.endswith("_"):
        return None
    if method.attr in ("relu", "relu_") and not call.args:
        _activate(scope, chain, "relu", call, method.value)
    elif method.attr in ("add", "add_") and len(call.args) == 1:
        if isinstance(call.args[0], ast.Starred):
            return None
        _add(scope, chain, call.args[0])
        if discarded:
            _keep_result(scope, chain, call, method.value)
    else:
        return None
    chain.edits[call] = edits.method
    return call


def _works_in_place(callee: Any, call: ast.Call) -> bool:
    named = getattr(callee, "__name__", "").endswith("_")
    return named or getattr(callee, "inplace", False) or len(call.args) + len(call.keywords) > 1


def _add(scope: Scope, chain: Chain, later_operand: ast.AST | None) -> None:
    if chain.residual:
        raise Unfusable("more than one tensor is added to it")
    if later_operand is not None:
        _pass_over(scope, chain, calls(later_operand))
        chain.interrupted |= bool(scope.operations(later_operand))
    chain.residual = True


def _activate(scope: Scope, chain: Chain, name: str, call: ast.Call, value: ast.AST) -> bool:
    """Ends the chain. Returns whether the call is a statement of its own."""
    if not patterns.accepts(["add"] * chain.residual + [name]):
        raise Unfusable("a residual is fused only before ReLU")
    chain.activation = name
    discarded = isinstance(scope.parents[call], ast.Expr)
    if discarded:
        _keep_result(scope, chain, call, value)
    return discarded


def _keep_result(scope: Scope, chain: Chain, call: ast.Call, value: ast.AST) -> None:
    """Turns the statement `v.op_()` into `v = v.op_()`."""
    if not isinstance(value, ast.Name):
        raise Unfusable(NO_ACTIVATION)
    chain.edits[scope.parents[call]] = edits.assign(value.id)


def _pass_over(scope: Scope, chain: Chain, others: list[ast.Call]) -> None:
    """Lets these calls run while the layer's is pending."""
    for call in others:
        # A method of the module, or code that is handed the module, might change the layer.
        root = call.func
        own = isinstance(root, ast.Attribute) and bool(mentions(root, scope.self_name))
        callees = scope.resolve(root)
        handed = any(
            isinstance(value, nn.Module)
            for arg in (*call.args, *(keyword.value for keyword in call.keywords))
            for value in scope.resolve(arg)
        )
        is_submodule = all(c is None or isinstance(c, nn.Module) for c in callees) and callees
        if chain.residual or handed or (own and not is_submodule):
            raise Unfusable(EXPOSED)
        chain.exposed = True


def _variable_holding(scope: Scope, chain: Chain, node: ast.AST) -> str:
    parent = scope.parents[node]
    target: ast.AST | None = None
    if isinstance(node, ast.AugAssign):
        target = node.target
    elif isinstance(parent, ast.Assign) and len(parent.targets) == 1:
        target = parent.targets[0]
    elif isinstance(parent, ast.Expr) and parent in chain.edits:
        target = node.func.value  # type: ignore[attr-defined]
    if not isinstance(target, ast.Name) or node is target:
        raise Unfusable(NO_ACTIVATION)
    if not scope.is_private_variable(target.id):
        raise Unfusable(USED_ELSEWHERE)
    return target.id


def _next_use(scope: Scope, chain: Chain, node: ast.AST) -> ast.Name:
    """The one place that reads the variable that `node` is stored in."""
    if isinstance(node, ast.Name):
        raise Unfusable(NO_ACTIVATION)
    name = _variable_holding(scope, chain, node)
    for statement in _following(scope, scope.statement(node)):
        if not mentions(statement, name):
            if not _only_binds_names(statement):
                raise Unfusable(CONTROL_FLOW)
            _pass_over(scope, chain, calls(statement))
            _interrupt(scope, chain, statement, name)
        elif any(value is None for value in _option(scope, statement)):
            chain.edits[statement] = edits.apply_in("force", name, "body")
        elif isinstance(statement, ast.If) and _is_present_option(scope, statement):
            chain.edits[statement] = edits.apply_in("force", name, "orelse")
            return _only_use(scope, chain, statement.body[0], name)
        else:
            return _only_use(scope, chain, statement, name)
    raise Unfusable(CONTROL_FLOW)


def _interrupt(scope: Scope, chain: Chain, statement: ast.stmt, name: str) -> None:
    """Notes what a statement computes while the variable `name` is pending."""
    if chain.interrupted or not scope.operations(statement):
        return
    if isinstance(statement, ast.If) and not scope.operations(statement.test):
        blocks = {"body": statement.body, "orelse": statement.orelse}
        busy = [branch for branch, block in blocks.items() if any(map(scope.operations, block))]
        chain.edits[statement] = edits.apply_in("keep_order", name, *busy)
    else:
        chain.interrupted = True


def _only_binds_names(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return all(_only_binds_names(s) for s in (*statement.body, *statement.orelse))
    if not isinstance(statement, ast.Assign):
        return isinstance(statement, ast.Pass)
    return all(isinstance(target, ast.Name) for target in statement.targets)


def _option(scope: Scope, statement: ast.AST) -> list[Any]:
    """For `if self.option is not None: ...`, a list of the option's value; otherwise empty."""
    if not isinstance(statement, ast.If) or statement.orelse:
        return []
    test = statement.test
    if isinstance(test, ast.Compare):
        if ast.unparse(test) != f"{ast.unparse(test.left)} is not None":
            return []
        test = test.left
    values = scope.resolve(test)
    return values if isinstance(test, ast.Attribute) and len(values) == 1 else []


def _is_present_option(scope: Scope, statement: ast.AST) -> bool:
    present = any(isinstance(value, nn.Module) for value in _option(scope, statement))
    return present and isinstance(statement, ast.If) and len(statement.body) == 1


def _following(scope: Scope, statement: ast.stmt) -> list[ast.stmt]:
    parent = scope.parents[statement]
    if isinstance(parent, ast.If) and _is_present_option(scope, parent):
        statement = parent
    return scope.neighbours(statement)[1]


def _only_use(scope: Scope, chain: Chain, statement: ast.stmt, name: str) -> ast.Name:
    if not isinstance(statement, _SIMPLE):
        raise Unfusable(CONTROL_FLOW)
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    uses = [use for use in mentions(statement, name) if use not in targets]
    if len(uses) != 1:
        raise Unfusable(USED_ELSEWHERE if uses else NO_ACTIVATION)
    (use,) = uses
    around = [n for n in scope.ancestors(use) if scope.statement(n) is statement]
    if any(isinstance(n, _LAZY) for n in around):
        raise Unfusable(CONTROL_FLOW)

    updated = isinstance(statement, ast.AugAssign) and use is statement.target
    if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
        updated = use in call.args[:1] or use is getattr(call.func, "value", None)
    rebound = len(mentions(statement, name)) > 1
    if not (updated or rebound or _is_dead_after(scope, statement, name)):
        raise Unfusable(USED_ELSEWHERE)
    _pass_over(scope, chain, [call for call in calls(statement) if call not in around])
    others = [node for node in scope.operations(statement) if node not in around]
    chain.interrupted |= any(start_of(node) < start_of(use) for node in others)
    return use


def _is_dead_after(scope: Scope, statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.Return):
        return True
    uses = mentions(scope.definition, name)
    end = (statement.end_lineno or 0, statement.end_col_offset or 0)
    if scope.in_loop(statement):
        return sum(isinstance(use.ctx, ast.Load) for use in uses) == 1 and len(uses) == 2
    return not any(start_of(use) >= end for use in uses)


def _producer(scope: Scope, start: ast.Call) -> ast.expr | None:
    """The convolution or linear layer whose output only `start` receives."""
    made = start.args[0]
    if isinstance(made, ast.Name):
        statement, name = scope.statement(start), made.id
        before = scope.neighbours(statement)[0]
        if not (before and isinstance(before[-1], ast.Assign) and scope.is_private_variable(name)):
            return None
        stored = [ast.unparse(target) for target in before[-1].targets]
        uses = mentions(statement, name)
        reads = sum(isinstance(use.ctx, ast.Load) for use in uses)
        gone = len(uses) > 1 or _is_dead_after(scope, statement, name)
        if stored != [name] or reads != 1 or not gone:
            return None
        made = before[-1].value
        # Fused code looks the producer up again, by which time the variable has a new value.
        if isinstance(made, ast.Call) and mentions(made.func, name):
            return None
    if not isinstance(made, ast.Call) or calls(made.func):
        return None
    callees = scope.resolve(made.func)
    if callees and all(type(callee) in runtime.PRODUCERS for callee in callees):
        check_unhooked(callees)
        return made.func
    return None


def _ends_privately(sequential: nn.Sequential) -> bool:
    steps = [child for child in sequential if type(child) is not nn.Identity]
    if isinstance(steps[-1], nn.Sequential):
        return _ends_privately(steps[-1])
    return len(steps) > 1 and type(steps[-2]) in runtime.PRODUCERS
