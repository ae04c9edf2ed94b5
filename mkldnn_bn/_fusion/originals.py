"""torch's functions as torch wrote them. A kernel must not stand in for one that was replaced."""

from __future__ import annotations

from collections.abc import Collection
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

from torch.compiler import is_dynamo_compiling

Original = tuple[Any, str, Any]  # an attribute's owner, its name, and its value
_FUNCTION_TYPES = (FunctionType, BuiltinFunctionType, MethodDescriptorType)


def comes_from(function: Any, package: str) -> bool:
    """By where its code lives, since `functools.wraps` copies every name."""
    if isinstance(function, FunctionType):
        return bool(function.__globals__.get("__name__", "").split(".")[0] == package)
    return isinstance(function, (BuiltinFunctionType, MethodDescriptorType))


def is_among(function: object, known: Collection[object]) -> bool:
    """Any callable may be asked about, also one that cannot be hashed."""
    if isinstance(function, FunctionType) and is_dynamo_compiling():
        # In torch 2.10 that includes a function that the traced code has made.
        return any(each is function for each in known if isinstance(each, FunctionType))
    return isinstance(function, _FUNCTION_TYPES) and function in known


def of(owner: Any, *names: str, package: str | None = "torch") -> tuple[Original, ...]:
    """Those of these attributes that exist. One that is replaced already will never be intact."""
    values = {name: getattr(owner, name) for name in names if hasattr(owner, name)}
    return tuple(
        (owner, name, value if package is None or comes_from(value, package) else None)
        for name, value in values.items()
    )


def intact(originals: tuple[Original, ...]) -> bool:
    for owner, name, value in originals:  # noqa: SIM110  # quicker than a generator
        if getattr(owner, name) is not value:
            return False
    return True
