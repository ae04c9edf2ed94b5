"""Finds a function's syntax tree, and compiles an edited copy of it."""

from __future__ import annotations
import __future__

import ast
import inspect
import linecache
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

# Takes the copy of a node, whose children are already edited, and returns its replacement.
Edit = Callable[[Any], ast.AST]

# These can read a local variable without naming it.
_INTROSPECTION = {"locals", "vars", "eval", "exec", "_getframe", "currentframe"}
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(frozen=True, eq=False)
class Source:
    function: FunctionType
    definition: ast.FunctionDef
    outermost: ast.stmt  # the top-level statement around the definition

    def recompile(self, edits: Mapping[ast.AST, Edit]) -> FunctionType:
        """The function with `edits` made. Its file and line numbers stay, so tracebacks show the
        user's code and TorchScript compiles that."""
        old = self.function
        code = _compile([_edited(self.outermost, edits)], old.__code__)
        assert code is not None
        cells = dict(zip(old.__code__.co_freevars, old.__closure__ or (), strict=True))
        closure = tuple(cells[name] for name in code.co_freevars)
        new = FunctionType(code, old.__globals__, old.__name__, old.__defaults__, closure)
        new.__kwdefaults__, new.__annotations__ = old.__kwdefaults__, old.__annotations__
        vars(new).update(vars(old))
        return new


def _edited(node: Any, edits: Mapping[ast.AST, Edit]) -> Any:
    if isinstance(node, list):
        return [_edited(item, edits) for item in node]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _edited(value, edits) for name, value in ast.iter_fields(node)}
    copy = ast.copy_location(type(node)(**fields), node)
    return ast.copy_location(edits[node](copy), node) if node in edits else copy


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_code(constant)


def _compile(statements: list[ast.stmt], like: CodeType) -> CodeType | None:
    """Compiles without running anything, and picks out the counterpart of `like`."""
    module = ast.fix_missing_locations(ast.Module(statements, []))
    flags = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the user saw them on import
        whole = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    place = (like.co_name, like.co_firstlineno)
    return next((c for c in _nested_code(whole) if (c.co_name, c.co_firstlineno) == place), None)


@lru_cache(maxsize=1024)
def source_of(function: FunctionType) -> Source | None:
    """None unless source is at hand that compiles to the very code that `function` runs."""
    code = function.__code__
    if code.co_flags & _RESUMABLE or _INTROSPECTION & set(code.co_names) or not code.co_argcount:
        return None
    try:
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            statements = ast.parse(text).body
        for outermost in statements:
            for node in ast.walk(outermost):
                if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
                    continue
                first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
                if first != code.co_firstlineno:
                    continue
                # Notebooks compile each statement alone, which can give other bytecode.
                if any(_compile(unit, code) == code for unit in (statements, [outermost])):
                    return Source(function, node, outermost)
    except (SyntaxError, ValueError):
        pass
    return None
