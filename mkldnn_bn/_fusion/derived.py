"""Subclasses made at run time, which keep the name and `isinstance` of the class they extend."""

from __future__ import annotations

import copyreg
from abc import ABCMeta
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

_LAZY = "_mkldnn_bn_lazy"  # a rewritten method's other form, which shares its caller's context
_BASE = "_mkldnn_bn_base"
_DISPLACED = "_mkldnn_bn_displaced"


class _Transparent(type):
    """What is assigned to a derived class, as by a class method, lands on the user's own.

    A mock undoes its patch by assigning back what it found in the derived class, or by deleting its
    own where it found nothing. Either restores the method that the patch displaced.
    """

    def __setattr__(cls, name: str, value: Any) -> None:
        base, found = vars(cls).get(_BASE), vars(cls).get(name)
        if base is None or (name.startswith("_mkldnn_bn_") and name not in vars(cls)):
            type.__setattr__(cls, name, value)
        elif isinstance(value, InPlaceOf):
            # cloudpickle assigns a copy of every member when it loads a class that the process has.
            if value is found:
                cls._restore(name)
            elif found is None:
                type.__setattr__(cls, name, value)
        elif name not in vars(cls) or isinstance(found, InPlaceOf):
            if isinstance(getattr(base, name, None), FunctionType) or found is not None:
                vars(cls)[_DISPLACED].setdefault(name, []).append(vars(base).get(name))
            setattr(base, name, value)

    def __delattr__(cls, name: str) -> None:
        if (base := vars(cls).get(_BASE)) is None:
            type.__delattr__(cls, name)
        elif not cls._restore(name):
            delattr(base, name)

    def _restore(cls, name: str) -> bool:
        if not (displaced := vars(cls)[_DISPLACED].get(name)):
            return False
        base, method = vars(cls)[_BASE], displaced.pop()
        delattr(base, name) if method is None else setattr(base, name, method)
        return True


class _AbstractTransparent(_Transparent, ABCMeta):
    pass


@cache
def _metaclass(of_base: type) -> Any:
    if of_base in (type, ABCMeta):  # a subclass may mix an abstract class into a plain one too
        return _AbstractTransparent
    return type(of_base.__name__, (_Transparent, of_base), {})


class _Unannounced(nn.Module):
    """The first parent of a derived class, so that no registry of subclasses hears of it."""

    def __init_subclass__(cls) -> None:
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
    members = {**names, "__doc__": base.__doc__, **namespace, "__reduce_ex__": __reduce_ex__}
    # The user's metaclass made the base already, and must not do its work a second time.
    of_base: Any = type(base)
    make: Any = ABCMeta.__new__ if of_base is type or isinstance(base, ABCMeta) else type.__new__
    result: Any = make(_metaclass(of_base), base.__name__, (_Unannounced, *parents), members)
    result._mkldnn_bn_displaced = {}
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


def forward_of(module: nn.Module, fused: bool = True) -> Any:
    """`type(module).forward`, in a form that Dynamo can trace. Or what it is without fusion."""
    cls: Any = type(module)
    if isinstance(cls, _Transparent) and cls._mkldnn_bn_forward[0] is cls:  # type: ignore[attr-defined]
        return cls._mkldnn_bn_forward[1].method() if fused else cls._mkldnn_bn_base.forward  # type: ignore[attr-defined]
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


_COPYING = ("__reduce__", "__reduce_ex__", "__deepcopy__", "__copy__")


def _needs_its_exact_class(member: object) -> bool:
    """`super(type(self), self)` would find the class itself, from a subclass."""
    if not isinstance(member, FunctionType) or str(member.__module__).startswith("torch."):
        return False
    names = set(member.__code__.co_names)
    return (
        member.__name__ != "__init__" and "super" in names and bool(names & {"type", "__class__"})
    )


def obstacle(base: type[nn.Module]) -> str | None:
    """Why modules of this class cannot be given a subclass of it."""
    if base.__module__.startswith(("torch.nn.utils", "torch.distributed", "torch.jit")):
        return "torch makes its class as it runs"
    if base in copyreg.dispatch_table:
        return "copyreg has a way of its own to copy its class"
    for parent in (each for each in base.__mro__ if each is not object):
        for name, member in vars(parent).items():
            if name in _COPYING:
                return f"{parent.__name__}.{name} copies it in a way of its own"
            if _needs_its_exact_class(member):
                return f"{parent.__name__}.{name} calls super() with its own type"
    return None
