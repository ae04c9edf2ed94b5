"""Subclasses made at run time, which keep the name and `isinstance` of the class they extend."""

from __future__ import annotations

import copyreg
from abc import ABCMeta
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Generic

import torch
from torch import nn

_LAZY = "_mkldnn_bn_lazy"  # a rewritten method's other form, which shares its caller's context
_BASE = "_mkldnn_bn_base"


class _Transparent(type):
    """What is assigned to a derived class, as by a class method, lands on the user's own."""

    def __setattr__(cls, name: str, value: Any) -> None:
        base = vars(cls).get(_BASE)
        # cloudpickle assigns every member again when it loads a class that the process has.
        plain = name in vars(cls) and not isinstance(vars(cls)[name], InPlaceOf)
        own = plain or name.startswith("_mkldnn_bn_") or isinstance(value, InPlaceOf)
        if base is None or (own and name not in vars(cls)):
            super().__setattr__(name, value)
        elif not own:
            setattr(base, name, value)

    def __delattr__(cls, name: str) -> None:
        base = vars(cls).get(_BASE)
        super().__delattr__(name) if base is None else delattr(base, name)


class _AbstractTransparent(_Transparent, ABCMeta):
    pass


class InPlaceOf:
    """A method of a derived class, for as long as the method that it was made from is unchanged.

    IPython's `%autoreload` swaps a function's code, and patches replace the function. cloudpickle
    replaces it with a copy, from which `rewrite` makes ours again.
    """

    def __init__(self, base: type, name: str, rewrite: Callable[[Any], Any]) -> None:
        self._base, self._name, self._rewrite = base, name, rewrite
        self._follow(getattr(base, name))

    def _follow(self, method: Any) -> None:
        self._function = self._rewrite(method)
        self._original, self._code = method, method.__code__

    def method(self) -> Any:
        method = getattr(self._base, self._name)
        if method is self._original and method.__code__ is self._code:
            return self._function
        if torch.compiler.is_dynamo_compiling() or type(method) is not FunctionType:
            return method
        if method.__code__ != self._code:
            return method
        self._follow(method)
        return self._function

    def __get__(self, module: Any, cls: type | None = None) -> Any:
        method = self.method()
        if module is None:
            return method
        # Dynamo cannot make a bound method.
        return (partial if torch.compiler.is_dynamo_compiling() else MethodType)(method, module)


def derive(
    base: type[nn.Module],
    mixins: tuple[type, ...],
    namespace: dict[str, Any],
    rebuild: Callable[..., nn.Module],
    *rebuild_args: Any,
) -> type[nn.Module]:
    """A subclass of `base` whose instances pickle and copy as `rebuild(base, *rebuild_args)`."""
    return stand_in(base, (*mixins, base), rebuild, *rebuild_args, **namespace)


def stand_in(
    base: type[nn.Module],
    parents: tuple[type, ...],
    rebuild: Callable[..., nn.Module],
    /,
    *rebuild_args: Any,
    **namespace: Any,
) -> type[nn.Module]:
    """The same, with any parents."""

    def __reduce_ex__(self: nn.Module, protocol: Any) -> tuple[Any, ...]:
        state = object.__reduce_ex__(self, 2)[2:]
        return (rebuild, (base, *rebuild_args), *state)

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    metaclass = _AbstractTransparent if isinstance(base, ABCMeta) else _Transparent
    members = {**names, "__doc__": base.__doc__, **namespace, "__reduce_ex__": __reduce_ex__}
    result: Any = metaclass(base.__name__, parents, members)
    forward = namespace.get("forward")
    result._mkldnn_bn_forward = (result if isinstance(forward, InPlaceOf) else None, forward)
    result._mkldnn_bn_methods = tuple(n for n, m in namespace.items() if isinstance(m, InPlaceOf))
    result._mkldnn_bn_base = base  # last, since later assignments go to the base
    return result  # type: ignore[no-any-return]


def base_class(module: nn.Module) -> type[nn.Module]:
    """The class that `module` had before it was given a derived one."""
    result: type[nn.Module] = vars(type(module)).get(_BASE, type(module))
    return result


def original_class(module: nn.Module) -> type[nn.Module]:
    """The same, also where something else has derived a class from ours."""
    return type(module)._mkldnn_bn_base  # type: ignore[attr-defined,no-any-return]


def forward_of(module: nn.Module) -> Any:
    """`type(module).forward`, in a form that Dynamo can trace."""
    cls: Any = type(module)
    if isinstance(cls, _Transparent) and cls._mkldnn_bn_forward[0] is cls:  # type: ignore[attr-defined]
        return cls._mkldnn_bn_forward[1].method()  # type: ignore[attr-defined]
    return cls.forward


def unfused_forward(module: nn.Module) -> Any:
    """The `forward` that it would have without fusion."""
    cls: Any = type(module)
    if isinstance(cls, _Transparent) and cls._mkldnn_bn_forward[0] is cls:  # type: ignore[attr-defined]
        return cls._mkldnn_bn_base.forward  # type: ignore[attr-defined]
    return cls.forward


def set_lazy_form(function: Any, lazy: Callable[..., object]) -> None:
    vars(function)[_LAZY] = (function.__code__, lazy)


def lazy_form(function: Any) -> Any:
    """None unless this very function was rewritten: `functools.wraps` copies attributes."""
    forms = getattr(function, _LAZY, None)
    return forms[1] if forms is not None and forms[0] is function.__code__ else None


def is_patched(cls: type[nn.Module]) -> bool:
    """Whether its `forward` was put on one of torch's classes from outside."""
    home = next(each for each in cls.__mro__ if "forward" in vars(each))
    origin = getattr(home.forward, "__globals__", {}).get("__name__", "")  # type: ignore[attr-defined]
    return home.__module__.startswith("torch.nn.modules.") and not origin.startswith("torch.")


def is_derived(module: nn.Module) -> bool:
    return hasattr(type(module), _BASE)


_SPECIAL = (
    "__new__",
    "__init_subclass__",
    "__reduce__",
    "__reduce_ex__",
    "__deepcopy__",
    "__copy__",
)


def _needs_its_exact_class(member: object) -> bool:
    """`super(type(self), self)` would find the class itself, from a subclass."""
    if not isinstance(member, FunctionType) or str(member.__module__).startswith("torch."):
        return False
    names = set(member.__code__.co_names)
    return (
        member.__name__ != "__init__" and "super" in names and bool(names & {"type", "__class__"})
    )


def can_derive(base: type[nn.Module]) -> bool:
    """False for classes that would notice a subclass, control copying, or are made on the fly."""
    members = [vars(parent) for parent in base.__mro__ if parent not in (object, Generic)]
    return not (
        type(base) not in (type, ABCMeta)
        or base in copyreg.dispatch_table
        or base.__module__.startswith(("torch.nn.utils", "torch.distributed", "torch.jit"))
        or any(name in namespace for namespace in members for name in _SPECIAL)
        or any(_needs_its_exact_class(m) for namespace in members for m in namespace.values())
    )
