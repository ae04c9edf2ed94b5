"""The fused form of a class. It follows from the class alone, so all its modules share it."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from .. import context, derived, originals
from . import edits
from .flow import Flow
from .source import Source, source_of, with_code


@lru_cache(maxsize=1024)
def flow_of(source: Source) -> Flow:
    return Flow(source)


@lru_cache(maxsize=1024)
def _rewritten(source: Source, lazy: bool) -> CodeType | None:
    try:
        return source.compile(edits.rewrite(flow_of(source), lazy))
    except (RecursionError, SyntaxError, ValueError):
        return None


def methods(cls: type[nn.Module]) -> Iterator[tuple[str, FunctionType, Source]]:
    """`forward`, and the methods that it reaches through attributes, as far as they can be read."""
    names = ["forward"]
    for name in names:
        function = inspect.getattr_static(cls, name, None)
        if not isinstance(function, FunctionType) or originals.comes_from(function, "torch"):
            continue
        if source := source_of(function):
            yield name, function, source
        # A decorator's wrapper is left as it is, but the methods that it leads to need not be.
        reached = getattr(inspect.unwrap(function), "__code__", function.__code__).co_names
        names += [other for other in reached if other not in names]


def _asks_for_class(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id == "type"
    return isinstance(node, ast.Attribute) and node.attr == "__class__"


def compared_by_type(cls: type[nn.Module]) -> set[str]:
    """The names in methods that could hold a test such as `type(child) is Block`."""
    sources = [source for _, _, source in methods(cls)]
    tests = [s for s in sources if any(map(_asks_for_class, ast.walk(s.definition)))]
    return {name for source in tests for name in source.code.co_names}


def _uses_own_class(cls: type[nn.Module], source: Source) -> bool:
    """Whether a method does more with its class than use attributes, and so needs that class."""
    code = source.code
    if any(isinstance(inspect.getattr_static(cls, n, None), classmethod) for n in code.co_names):
        return True
    nodes = list(ast.walk(source.definition))
    owners = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    forms = [form for me in code.co_varnames[:1] for form in (f"type({me})", f"{me}.__class__")]
    return any(_asks_for_class(n) and n not in owners and ast.unparse(n) in forms for n in nodes)


def obstacle(cls: type[nn.Module]) -> str | None:
    """Why modules of this class cannot be given a fused one."""
    if why := derived.obstacle(cls):
        return why
    if derived.is_patched(cls):
        return "its forward is patched"
    for name, _, source in methods(cls):
        if _uses_own_class(cls, source):
            return f"{cls.__name__}.{name} uses its own class, or calls a class method"
    if cls.forward is not nn.Sequential.forward and not any(methods(cls)):
        return "its forward is decorated, or its source cannot be read from a file"
    return None


def _fused_method(code: CodeType, lazy: CodeType | None, function: FunctionType) -> FunctionType:
    method = with_code(function, code, context)
    if lazy is not None:
        derived.set_lazy_form(method, with_code(function, lazy, context))
    return method


def members(cls: type[nn.Module]) -> dict[str, Any]:
    """What the fused class has in place of the methods of `cls`."""
    if cls.forward is nn.Sequential.forward:
        return {"forward": derived.InPlaceOf(cls, "forward", lambda _: context.sequential_forward)}
    result: dict[str, Any] = {}
    for name, _, source in methods(cls):
        if code := _rewritten(source, False):
            lazy = _rewritten(source, True) if flow_of(source).input_name else None
            result[name] = derived.InPlaceOf(cls, name, partial(_fused_method, code, lazy))
    return result
