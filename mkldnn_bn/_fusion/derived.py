"""Subclasses made at run time, which keep the name and `isinstance` of the class they extend."""

from __future__ import annotations

import copyreg
from abc import ABCMeta
from collections.abc import Callable
from types import FunctionType
from typing import Any, Generic

from torch import nn


def derive(
    base: type[nn.Module],
    mixins: tuple[type, ...],
    namespace: dict[str, Any],
    rebuild: Callable[..., nn.Module],
    *rebuild_args: Any,
) -> type[nn.Module]:
    """A subclass of `base` whose instances pickle and copy as `rebuild(base, *rebuild_args)`."""

    def __reduce_ex__(self: nn.Module, protocol: Any) -> tuple[Any, ...]:
        state = object.__reduce_ex__(self, 2)[2:]
        return (rebuild, (base, *rebuild_args), *state)

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    members = {**names, **namespace, "__reduce_ex__": __reduce_ex__, "_mkldnn_bn_base": base}
    metaclass: Any = type(base)
    result: type[nn.Module] = metaclass(base.__name__, (*mixins, base), members)
    return result


def base_class(module: nn.Module) -> type[nn.Module]:
    """The class that `module` had before it was given a derived one."""
    result: type[nn.Module] = vars(type(module)).get("_mkldnn_bn_base", type(module))
    return result


def is_patched(module: nn.Module) -> bool:
    """Whether its `forward` was put on one of torch's classes from outside."""
    home = next(cls for cls in base_class(module).__mro__ if "forward" in vars(cls))
    origin = getattr(home.forward, "__globals__", {}).get("__name__", "")  # type: ignore[attr-defined]
    return home.__module__.startswith("torch.nn.modules.") and not origin.startswith("torch.")


def is_derived(module: nn.Module) -> bool:
    return hasattr(type(module), "_mkldnn_bn_base")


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
