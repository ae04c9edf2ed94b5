"""What fusion may take for granted, for as long as only code that we know runs."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from .. import _compat
from .._compat import checkpointing
from .._core import settings
from ..modules import Fusable
from . import derived, ops, originals, stock_norms
from .tape import Lazy

_MODULE = originals.of(nn.Module, "__call__", "_call_impl", "__getattr__")
_SEQUENTIAL = originals.of(nn.Sequential, "forward")


class Role(NamedTuple):
    """What calling a module of some class does. At most one field is set."""

    describe: ops.Describe | None = None  # reads its op, which we know, from the module
    produces: bool = False  # it only makes a new tensor, as a convolution or a pool does
    rewritten: Callable[..., object] | None = None  # its `forward`, sharing the caller's context
    is_norm: bool = False
    adapter: type[stock_norms.StockNorm] | None = None  # it is one of torch's own norms
    is_sequential: bool = False
    adds: bool = False  # it returns the sum of its two arguments
    is_hooked: bool = False  # more than its class's `forward` runs


HOOKED = Role(is_hooked=True)


def role_of(module: nn.Module) -> Role:
    cls = type(module)
    if cls.__call__ is not nn.Module.__call__ or issubclass(cls, torch.jit.ScriptModule):
        return HOOKED
    if describe := ops.describer(cls):
        return Role(produces=True) if describe is ops.produces else Role(describe=describe)
    if adapter := stock_norms.adapter(cls):
        return Role(adapter=adapter)
    if ops.is_add_module(cls):
        return Role(adds=True)
    if isinstance(module, Fusable):
        return Role(is_norm=module._has_own_forward())
    stock = nn.Sequential
    if issubclass(cls, stock) and derived.forward_of(module, fused=False) is stock.forward:
        return Role(is_sequential=originals.intact(_SEQUENTIAL))
    return Role(rewritten=derived.lazy_form(derived.forward_of(module)))


def _is_debugged() -> bool:
    """Whether someone may be stepping through the model's code, and looking at its variables. Or
    `detect_anomaly` is on, which must find the line of each op."""
    if is_dynamo_compiling():
        return False
    if torch.is_anomaly_enabled():
        return True
    if sys.version_info >= (3, 12) and sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID):
        return True
    tracer = sys.gettrace()
    return tracer is not None and not str(getattr(tracer, "__module__", "")).startswith("coverage")


class Surroundings:
    """torch's modes, and the roles of the classes met so far."""

    def __init__(self) -> None:
        self._decisions = checkpointing.decisions()
        watched = _compat.ops_are_watched() or _compat.has_global_hooks() or _is_debugged()
        self.fuses = self._decide(None, not watched and originals.intact(_MODULE))
        self.mode = _compat.mode() if self._decisions is None else checkpointing.mode()
        self.runs_stages = self.mode == "eager" and settings.current.engine != "onednn"
        self.autocast = _compat.autocast_dtype() if self.runs_stages else None
        self.explains = not is_dynamo_compiling() and settings.current.obstacles is not None
        self.plain_attributes: dict[tuple[type, str], None] = {}  # looking one up runs no code
        self.roles: dict[type, Role] = {}

    def _decide(self, subject: object, verdict: bool) -> bool:
        """A checkpoint's second run must fuse as its first did, whichever hooks have gone since."""
        if self._decisions is None:
            return verdict
        return self._decisions.setdefault(id(subject), verdict)

    def as_it_first_lay(self, value: Any) -> Any:
        """An operand, in the layout that it had in a checkpoint's first run."""
        if self._decisions is None or (type(value) is Lazy and not value.node.escaped):
            return value
        tensor = value.node.tensor if type(value) is Lazy else value
        return value if (relaid := checkpointing.relaid(tensor)) is tensor else relaid

    def role(self, module: nn.Module) -> Role:
        hooked = _compat.has_hooks(module)
        if hooked if self._decisions is None else self._decide(module, hooked):
            return HOOKED
        if type(module) not in self.roles:
            self.roles[type(module)] = role_of(module)
        return self.roles[type(module)]
