"""Fusion at run time: a layer's output is not computed until the code shows what it is for.

Rewritten code does everything through a `FusionContext`, which looks at the model as it is now. It runs
just what the original code ran wherever it finds something that it does not know: a hook, a
replaced activation, a function of the user's.
"""

from __future__ import annotations

import operator
import weakref
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .._compat import checkpointing
from .._norm import recompute
from .._stages import depthwise
from ..layout import PLAIN_TYPES, BlockedTensor
from ..modules import Fusable, Layer
from . import derived, ops, originals, reasons, squeeze
from .lazy import (
    Convolution,
    Expansion,
    LazyValue,
    PendingNorm,
    force,
    is_pending,
    is_rearranged,
)
from .ordering import Ordering
from .patterns import ADD, Step

__all__ = ["FusionContext", "force", "operator"]

_TENSORS = (*PLAIN_TYPES, BlockedTensor)
_MODULE = originals.of(nn.Module, "__call__", "_call_impl", "__getattr__")
_SEQUENTIAL = originals.of(nn.Sequential, "forward")


def has_no_hooks(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's `forward` and nothing else."""
    return type(module).__call__ is nn.Module.__call__ and not _compat.has_hooks(module)


def is_sequential(module: Any) -> bool:
    """Whether it calls its children in order, as `nn.Sequential` does."""
    if not isinstance(module, nn.Sequential) or not originals.intact(_SEQUENTIAL):
        return False
    forward = derived.forward_of(module)
    return forward is nn.Sequential.forward or forward is sequential_forward


def sequential_forward(self, input):  # type: ignore[no-untyped-def]
    # Without annotations, as TorchScript wants Sequential's own forward.
    if not torch.jit.is_scripting():
        context = FusionContext()
        return context.close(context.chain(self, input))
    for module in self:
        input = module(input)
    return input


class FusionContext(Ordering):
    """The pending values of one call of a rewritten method, and of the modules that it enters."""

    def __init__(self) -> None:
        super().__init__()
        self._decisions = checkpointing.decisions()
        watched = _compat.ops_are_watched() or _compat.has_global_hooks()
        self._active = self._decide(None, not watched and originals.intact(_MODULE))
        self._factor: weakref.ref[Tensor] | None = None
        self._sum: squeeze.Sum | None = None

    def _decide(self, subject: object, verdict: bool) -> bool:
        """A checkpoint's second run must fuse as its first did, whichever hooks have gone since."""
        if self._decisions is None:
            return verdict
        return self._decisions.setdefault(id(subject), verdict)

    # The consumers. Each is handed the only reference to a value that is held.

    def call(self, function: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`function(value, ...)`"""
        if not self._active or not (isinstance(value, LazyValue) or type(value) in _TENSORS):
            return self._run(function, value, args, kwargs)
        if isinstance(function, MethodType) and (lazy := derived.lazy_form(function.__func__)):
            return lazy(function.__self__, value, *args, **kwargs, _mkldnn_bn_context=self)
        if not isinstance(function, nn.Module):
            meaning = ops.of_function(function, args, kwargs)
        elif not self._decide(function, has_no_hooks(function)):
            self._note(value, reasons.HOOKED)
            meaning = None
        elif (lazy := derived.lazy_form(derived.forward_of(function))) is not None:
            return lazy(function, value, *args, **kwargs, _mkldnn_bn_context=self)
        elif args or kwargs:
            meaning = None
        elif isinstance(function, Fusable):
            accepts = isinstance(function, Layer) or function._accepts(
                self.peek(value, convolved=True)
            )
            if accepts and function._has_own_forward():
                return self.layer(function, value)
            meaning = None
        elif is_sequential(function):
            return self.chain(function, value)
        else:
            meaning = ops.of_module(function)

        if meaning is not None and meaning.ranks and self.peek(value).dim() not in meaning.ranks:
            meaning = None
        if meaning is None or meaning.kind == ops.DROP:
            if meaning is not None:
                self._note(value, reasons.DROPPED)
            return self._run(function, value, args, kwargs)
        if meaning.kind == ops.PASS:
            return value
        if meaning.kind == ops.PRODUCER:
            return self._produce(function, value)
        name = meaning.activation.name
        if isinstance(value, PendingNorm) and value.takes(name) and value.can_apply(meaning.slope):
            self.flush_ordered(value, value.meanings()[0])
            value.steps.append(Step(name, meaning))
            if not value.layer._fusion.convolved:
                value.compute()
            return value
        input, private = self._take(value)
        if meaning.in_place and not private:
            return self._run(function, value, args, kwargs)
        self.flush_ordered()
        return LazyValue(function(input, *args, **kwargs))

    def callee(self, owner: Any, name: str) -> Any:
        """`owner.name`, for `call`. Dynamo cannot tell the type of a tensor's method."""
        function = self.attribute(owner, name)
        hidden = torch.compiler.is_compiling() and isinstance(owner, Tensor)
        return (lambda *args, **kwargs: function(*args, **kwargs)) if hidden else function

    def method(self, value: Any, name: str) -> Any:
        """`value.name()`, where that is an activation."""
        function = getattr(Tensor, name)
        if is_pending(value) and ops.of_function(function, (), {}) is not None:
            return self.call(function, value)
        return self._run_method(value, name, ())

    def statement(self, function: Any, value: Any, /, *args: Any, **kwargs: Any) -> None:
        """`function(value, ...)` for its effect on `value`, which is used again."""
        if isinstance(function, str) and not is_pending(value):
            self._run_method(value, function, args)
            return
        function = getattr(Tensor, function) if isinstance(function, str) else function
        if isinstance(value, PendingNorm) and value.value is None and self._active:
            if not isinstance(function, nn.Module):
                meaning = ops.of_function(function, args, kwargs)
            else:
                plain = self._decide(function, has_no_hooks(function)) and not args and not kwargs
                meaning = ops.of_module(function) if plain else None
            if meaning is not None and meaning.in_place:
                self.call(function, value, *args, **kwargs)
                return
            if function is Tensor.add_ and len(args) == 1 and not kwargs:
                self.add(function, value, args[0])
                return
        self._run(function, value, args, kwargs)

    def add(self, function: Any, left: Any, right: Any) -> Any:
        """`function(left, right)`, for a function, or the name of a method, that may be a sum."""
        if isinstance(function, str):
            if type(self.peek(left)) is not Tensor:
                return self._run_method(left, function, (force(right),))
            function = getattr(Tensor, function)
        known = isinstance(function, originals.FUNCTION_TYPES) and function in ops.ADDS
        if not (known and self._active and originals.intact(ops.ADD_OPERATORS)):
            return self._run(function, left, (force(right),), {})
        if function in (operator.add, operator.iadd):
            for zero, other in ((left, right), (right, left)):
                if (
                    type(zero) is int
                    and zero == 0
                    and isinstance(other, PendingNorm)
                    and is_pending(other)
                ):
                    return other

        shared = ops.ADDS[function] and not (isinstance(left, LazyValue) and not left.escaped)
        for value, other in ((left, right), (right, left)):
            if not (isinstance(value, PendingNorm) and value.takes(ADD)):
                continue
            if shared:
                self._note(value, reasons.ADDED_IN_PLACE)
                break
            is_branch = isinstance(other, PendingNorm) and other.takes(ADD) and not other.steps
            term = other if is_branch else self._take(other)[0]
            if not value.takes(ADD) or not value.can_add(term, leads=value is left):
                self._note(value, reasons.MISFIT)
                break
            self.flush_ordered(value, other)
            value.steps.append(Step(ADD, other))
            value.private = value.private and isinstance(other, LazyValue) and not other.escaped
            return value
        left, right = force(left), force(right)
        if shared:
            self.barrier()
        return self.compute(function, left, right)

    def factor(self, value: Any) -> Any:
        """Reads a variable that the code will multiply later, and whose mean it may take first."""
        value = force(value)
        self._factor = weakref.ref(value) if self._active and squeeze.suits(value) else None
        return value

    def averaging(self, function: Any) -> Any:
        """`function`, which may be about to take that mean."""
        factor = None if self._factor is None else self._factor()
        return function if factor is None else partial(self._average, factor, function)

    def _average(self, factor: Tensor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        hooked = isinstance(function, nn.Module) and not self._decide(
            function, has_no_hooks(function)
        )
        found = None if hooked else squeeze.mean(factor, function, args, kwargs)
        if found is None:
            return function(*args, **kwargs)
        result, self._sum = found
        return result

    def compute(self, function: Any, left: Any, right: Any) -> Any:
        result = super().compute(function, left, right)
        if function is operator.mul and self._sum and self._sum.follow(result, left, right):
            self._factor = self._sum = None
        return result

    def chain(self, modules: Any, value: Any) -> Any:
        for module in modules:
            value = self.call(module, value)
        return value

    def layer(self, layer: Any, value: Any) -> Any:
        """`layer.forward(value)`"""
        fused = self._active and layer._fusion is not None
        measured = None
        if fused and isinstance(value, (Convolution, Expansion)) and value.value is None:
            value.compute(reader=layer)
            measured = value.moments
        input, private = self._take(value, any_layout=fused)
        rearranged = is_rearranged(value)
        self.flush_ordered()
        statistics = layer._statistics()
        for held in self._pending:
            if layer._communicates() or (held.value is None and held.statistics is statistics):
                held.compute()
        if fused and type(input) in _TENSORS:
            value = PendingNorm(layer, input, private, measured)
            value.rearranged = rearranged
            self._pending.append(value)
        elif self._active and type(input) in _TENSORS:
            value = LazyValue(layer._normalize(input))
        else:
            value = layer._normalize(self.barrier(input))
        return self.chain(layer._followers(), value)

    def _produce(self, module: nn.Module, value: Any) -> Any:
        if Convolution.fits(module, value):
            self.flush_ordered(value)
            self._pending = [held for held in self._pending if held is not value]
            self._pending.append(result := Convolution(module, value))  # type: ignore[arg-type]
            return result
        any_layout = is_rearranged(value) and depthwise.is_pointwise(module)
        input, private = self._take(value, any_layout=any_layout)
        self.flush_ordered()
        rebuild = value.rebuild if private else None
        if rebuild is None and depthwise.can_rearrange(module, input):
            self._pending.append(expansion := Expansion(module, input))
            return expansion
        output = module(input)
        if rebuild is not None:
            recompute.forget(output, input, rebuild)
        if any_layout:
            output = output.contiguous()
        return LazyValue(output) if type(output) is Tensor else output

    def _run(self, function: Any, value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.averaging(function)(self.barrier(force(value)), *args, **kwargs)

    def _run_method(self, value: Any, name: str, args: tuple[Any, ...]) -> Any:
        return getattr(self.barrier(force(value)), name)(*args)

    @staticmethod
    def _note(value: Any, reason: str) -> None:
        if isinstance(value, PendingNorm):
            reasons.note(value.layer, reason)
