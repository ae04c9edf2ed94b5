"""Finds a function's syntax tree, and compiles an edited copy of it."""

from __future__ import annotations
import __future__

import ast
import copy
import inspect
import linecache
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

RUNTIME = "_mkldnn_bn_runtime"  # the free variable through which rewritten code reaches us
# These can read a local variable without naming it.
_INTROSPECTION = {"locals", "vars", "eval", "exec", "_getframe", "currentframe"}
_INTROSPECTION |= {"breakpoint", "set_trace", "embed"}
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(frozen=True, eq=False)
class Source:
    """It refers to no function, so that a cache of these keeps no class or closure alive."""

    code: CodeType
    definition: ast.FunctionDef
    outermost: ast.stmt  # the top-level statement around the definition

    def compile(self, definition: ast.FunctionDef) -> CodeType:
        """The code of another definition in this one's place. Its file and line numbers stay, so
        tracebacks show the user's code and TorchScript compiles that."""
        # Inside a function whose parameter is RUNTIME, and under a name that hides no other.
        renamed, like = copy.copy(definition), self.code.replace(co_name="_mkldnn_bn_method")
        renamed.name = like.co_name
        scope: Any = ast.parse(f"def _mkldnn_bn_scope({RUNTIME}): pass").body[0]
        scope.body = [renamed]
        code = _compile([_replaced(self.outermost, self.definition, scope)], like)
        assert code is not None
        return code.replace(co_name=self.code.co_name)


def with_code(old: FunctionType, code: CodeType, runtime: ModuleType) -> FunctionType:
    cells = dict(zip(old.__code__.co_freevars, old.__closure__ or (), strict=True))
    cells[RUNTIME] = CellType(runtime)
    closure = tuple(cells[name] for name in code.co_freevars)
    new = FunctionType(code, old.__globals__, old.__name__, old.__defaults__, closure)
    # Since Python 3.14, reading `__annotations__` evaluates them, which may fail.
    annotations = "__annotate__" if getattr(old, "__annotate__", None) else "__annotations__"
    for name in ("__kwdefaults__", "__qualname__", "__doc__", annotations):
        setattr(new, name, getattr(old, name))
    vars(new).update(vars(old))
    return new


def _replaced(node: Any, old: ast.AST, new: ast.AST) -> Any:
    if isinstance(node, list):
        return [_replaced(item, old, new) for item in node]
    if node is old or not isinstance(node, ast.AST) or isinstance(node, ast.expr):
        return new if node is old else node
    result = copy.copy(node)
    vars(result).update({name: _replaced(value, old, new) for name, value in ast.iter_fields(node)})
    return result


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_code(constant)


def _compile_all(statements: list[ast.stmt], filename: str, flags: int) -> CodeType:
    module = ast.fix_missing_locations(ast.Module(statements, []))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the user saw them on import
        code: CodeType = compile(module, filename, "exec", flags, dont_inherit=True)
    return code


def _flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


def _counterpart(whole: CodeType, like: CodeType) -> CodeType | None:
    place = (like.co_name, like.co_firstlineno)
    return next((c for c in _nested_code(whole) if (c.co_name, c.co_firstlineno) == place), None)


def _compile(statements: list[ast.stmt], like: CodeType) -> CodeType | None:
    """Compiles without running anything, and picks out the counterpart of `like`."""
    return _counterpart(_compile_all(statements, like.co_filename, _flags(like)), like)


@lru_cache(maxsize=16)
def _parsed(text: str, filename: str, flags: int) -> tuple[list[ast.stmt], CodeType]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        statements = ast.parse(text).body
    return statements, _compile_all(statements, filename, flags)


def source_of(function: Any) -> Source | None:
    """None unless source is at hand that compiles to the very code that `function` runs."""
    if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
        return None
    code = function.__code__
    if code.co_flags & _RESUMABLE or _INTROSPECTION & set(code.co_names) or not code.co_argcount:
        return None
    if not linecache.getlines(code.co_filename, function.__globals__):  # cloudpickle renames it
        code = code.replace(co_filename=str(function.__globals__.get("__file__", "")))
    if (code, code.co_filename) not in _sources:
        linecache.checkcache(code.co_filename)  # the module may have been reloaded
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        if len(_sources) >= _MAX_SOURCES:
            _sources.clear()
        _sources[code, code.co_filename] = _find(code, text)
    return _sources[code, code.co_filename]


_MAX_SOURCES = 1024
_sources: dict[tuple[CodeType, str], Source | None] = {}


def _find(code: CodeType, text: str) -> Source | None:
    try:
        statements, whole = _parsed(text, code.co_filename, _flags(code))
        for outermost in statements:
            for node in (
                ast.walk(outermost) if (outermost.end_lineno or 0) >= code.co_firstlineno else ()
            ):
                if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
                    continue
                first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
                # Notebooks compile each statement alone, which can give other bytecode.
                if first == code.co_firstlineno and (
                    _counterpart(whole, code) == code or _compile([outermost], code) == code
                ):
                    return Source(code, node, outermost)
    except (SyntaxError, ValueError, RecursionError):
        pass
    return None
