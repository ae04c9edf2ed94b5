"""Fusion at run time: a layer's output is not computed until the code shows what it is for.

Rewritten code does everything through a `FusionContext`, which looks at the model as it is now.
It runs just what the original code ran wherever it finds something that it does not know: a hook,
a replaced activation, a function of the user's.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from types import BuiltinMethodType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._native.geometry import dense_geometry
from .._stages import planning
from .._stages.interface import StagePlan
from ..layout import PLAIN_TYPES, BlockedTensor, is_dense_cpu
from ..modules import Layer, Norm
from . import concatenation, derived, ops, originals, reasons
from .lazy import (
    LAZY_TYPES,
    LazyValue,
    Loan,
    PendingConcatenation,
    PendingNorm,
    PendingStage,
    force,
    take,
)
from .ordering import Ordering
from .surroundings import Surroundings

__all__ = ["FusionContext", "force", "operator"]

Function = Callable[..., Any]
_TENSORS = (*PLAIN_TYPES, BlockedTensor)
_VALUES = (*LAZY_TYPES, *_TENSORS)
_PRODUCT = reasons.goes_to("a product")


def sequential_forward(self, input):  # type: ignore[no-untyped-def]
    # Without annotations, as TorchScript wants Sequential's own forward.
    if not torch.jit.is_scripting():
        context = FusionContext()
        return context.close(context.chain(self, input))
    for module in self:
        input = module(input)
    return input


sequential_forward.__name__ = "forward"  # by which a pickle finds the bound method again


class FusionContext(Ordering):
    """The pending values of one call of a rewritten method, and of the modules that it enters."""

    _snapshots: concatenation.Snapshots | None = None

    # The consumers. Each is handed the only reference to a lazy value.

    def call(self, function: Any, value: object, /, *args: object, **kwargs: object) -> object:
        """`function(value, ...)`"""
        surroundings = self._surroundings or self._look_around()
        if not surroundings.fuses or type(value) not in _VALUES:
            if surroundings.fuses and surroundings.runs_stages and type(value) in (list, tuple):
                return self._call_on_list(function, value, args, kwargs, surroundings)
            return self._run(function, value, args, kwargs, reasons.WATCHED)
        if type(function) not in surroundings.roles and not isinstance(function, nn.Module):
            if isinstance(function, MethodType) and (lazy := derived.lazy_form(function.__func__)):
                return lazy(function.__self__, value, *args, **kwargs, _mkldnn_bn_context=self)
            op = ops.of_function(function, args, kwargs)
        elif (role := surroundings.role(function)).rewritten is not None:
            return role.rewritten(function, value, *args, **kwargs, _mkldnn_bn_context=self)
        elif role.is_hooked:
            return self._run(function, value, args, kwargs, reasons.HOOKED)
        elif args or kwargs:
            op = None
        elif role.produces:
            return self._produce(function, value, surroundings)
        elif role.is_norm:
            return self.layer(function, value)
        elif role.adapter is not None:
            return self.layer(role.adapter(function), value)
        elif role.is_sequential:
            return self.chain(function, value)
        else:
            op = role.describe(function) if role.describe else None

        if op is None or (op.ranks and self.peek(value).dim() not in op.ranks):
            return self._run(function, value, args, kwargs)
        if op.kind == ops.DROP:
            return self._run(function, value, args, kwargs, reasons.DROPPED)
        if op.module is not None:
            return self._produce(op.module, value, surroundings)
        if op.kind == ops.PASS:
            return value
        return self._activate(function, op, value, args, kwargs)

    def _call_on_list(
        self,
        function: Any,
        values: Any,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        surroundings: Surroundings,
    ) -> object:
        """Rewritten code shares this context, and so the snapshots of a concatenation's parts."""
        if isinstance(function, nn.Module):
            if rewritten := surroundings.role(function).rewritten:
                return rewritten(function, values, *args, **kwargs, _mkldnn_bn_context=self)
        elif isinstance(function, MethodType) and (lazy := derived.lazy_form(function.__func__)):
            return lazy(function.__self__, values, *args, **kwargs, _mkldnn_bn_context=self)
        elif layout := concatenation.layout_of(function, values, args, kwargs):
            self.flush_ordered()
            self._snapshots = self._snapshots or concatenation.Snapshots()
            whole = concatenation.Concatenation(
                tuple(values), layout, self._snapshots, surroundings
            )
            self._pending += [pending := PendingConcatenation(whole)]
            return pending
        return self._run(function, values, args, kwargs)

    def callee(self, owner: object, name: str) -> object:
        """`owner.name`, for `call`. Dynamo cannot tell the type of a built-in method."""
        function = self.attribute(owner, name)
        hidden = torch.compiler.is_compiling() and isinstance(owner, (Tensor, list, dict, set))
        return (lambda *args, **kwargs: function(*args, **kwargs)) if hidden else function

    def method(self, value: object, name: str) -> object:
        """`value.name()`, where that is an activation."""
        function = getattr(Tensor, name)
        if _is_pending(value) and ops.of_function(function, (), {}) is not None:
            return self.call(function, value)
        return self._run_method(value, name, ())

    def statement(
        self, function: Function | str, value: object, /, *args: object, **kwargs: object
    ) -> None:
        """`function(value, ...)` for its effect on `value`, which is used again."""
        pending = isinstance(value, PendingNorm) and value.value is None
        if isinstance(function, str) and not pending:
            self._run_method(value, function, args)
            return
        callee: Any = getattr(Tensor, function) if isinstance(function, str) else function
        surroundings, op = self._surroundings or self._look_around(), None
        if pending and not isinstance(callee, nn.Module):
            op = ops.of_function(callee, args, kwargs)
        elif pending and (describe := surroundings.role(callee).describe) and not (args or kwargs):
            op = describe(callee)
        if op is not None and op.in_place:
            self.call(callee, value, *args, **kwargs)
        elif pending and callee is Tensor.add_ and len(args) == 1 and not kwargs:
            self.add(callee, value, args[0])
        else:
            self._run(callee, value, args, kwargs, reasons.USED_ELSEWHERE)

    def add(self, function: Function | str, left: object, right: object) -> object:
        """`function(left, right)`, for a function, or the name of a method, that may be a sum."""
        if isinstance(function, str) and type(self.peek(left)) is not Tensor:
            return self._run_method(left, function, (force(right),))
        add: Function = getattr(Tensor, function) if isinstance(function, str) else function
        known = originals.is_among(add, ops.ADDS)
        surroundings = self._surroundings or self._look_around()
        if not (known and surroundings.fuses and originals.intact(ops.ADD_OPERATORS)):
            return self._run(add, left, (force(right, reasons.HOOKED),), {}, reasons.HOOKED)
        changes_other = ops.ADDS[add] and not (isinstance(left, LazyValue) and not left.escaped)
        reason = reasons.ADDED_IN_PLACE if changes_other else reasons.goes_to("a second sum")
        for value, other in ((left, right), (right, left)):
            if not isinstance(value, PendingNorm) or value.value is not None:
                continue
            if type(other) is int and other == 0 and add in (operator.add, operator.iadd):
                return value
            if changes_other or not value.takes_term():
                continue
            self.flush_ordered(value, other)
            is_branch = isinstance(other, PendingNorm) and other.takes_term()
            if misfit := value.misfit(other if is_branch else take(other)[0], value is left):
                reason = misfit
                break
            if value.takes_term():  # unless computing the other term computed this one
                value.add(other)
                return value
        left, right = force(left, reason), force(right, reason)
        if changes_other:
            self.barrier()
        return self.compute(add, left, right)

    def chain(self, modules: Iterable[nn.Module], value: object) -> object:
        for module in modules:
            value = self.call(module, value)
        return value

    def layer(self, layer: Norm, value: object) -> object:
        """`layer.forward(value)`"""
        surroundings = self._surroundings or self._look_around()
        fused, moments = surroundings.fuses and layer._fusion is not None, None
        whole = None
        if fused and type(value) is PendingStage and value.value is None:
            value.compute(reader=layer)
            moments = value.moments
        elif type(value) is PendingNorm:
            value.goes_on(reasons.goes_to("another layer"))
        elif fused and type(value) is PendingConcatenation and value.value is None:
            whole = value.concatenation if layer._reads_parts() else None
        input, private = take(value) if whole is None else (whole.stand_in(), True)
        if not isinstance(layer, Layer) and not layer._accepts(input):
            reasons.note(getattr(layer, "stock_layer", layer), reasons.UNUSUAL_INPUT)
            return self._run(layer, value, (), {})  # type: ignore[arg-type]
        if whole is not None:  # the layer sees to it from now on
            self._pending = [each for each in self._pending if each is not value]
        self.flush_ordered(input)
        if self._pending:
            self.flush_ordered(layer._statistics())
            for each in self._pending if layer._communicates() else ():
                each.compute()
        if not surroundings.fuses or type(input) not in _TENSORS:
            value = layer._normalize(self.barrier(input))
        elif fused:
            value = PendingNorm(layer, input, private, moments, surroundings.mode)
            self._pending += [value]
            if whole is not None:
                value.read_in_parts(whole)
        else:
            value = LazyValue(layer._normalize(input))
        followers = layer._followers()
        return self.chain(followers, value) if followers else value

    def _activate(
        self,
        function: Function,
        op: ops.OpInfo,
        value: object,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        if type(value) is PendingNorm and value.value is None:
            self.flush_ordered(value, value.term)
            if value.activate(op):
                return value
            value.goes_on(reasons.UNFIT_SLOPE)
        elif type(value) is PendingStage and value.activate(op):
            return value
        input, private = take(value)
        if op.in_place and not private:
            return self._run(function, value, args, kwargs)
        self.flush_ordered(input)
        return LazyValue(function(input, *args, **kwargs))

    def _produce(self, module: nn.Module, value: object, surroundings: Surroundings) -> object:
        """An op that only makes a new tensor, such as a convolution or a pool."""
        norm = value if type(value) is PendingNorm else None
        if surroundings.explains and norm is not None:
            norm.goes_on(reasons.goes_to(type(module).__name__))
        if type(value) is Loan and type(module) is nn.AdaptiveAvgPool2d:
            mean = self._squeeze(value.norm, module, surroundings)
            if mean is not None:
                return LazyValue(mean)
        if type(module) in planning.READERS:
            plan = _plan(module, value, norm, surroundings)
            if type(plan) is StagePlan:
                self.flush_ordered(value)
                if norm is not None and norm.value is None:  # the stage sees to it from now on
                    self._pending = [each for each in self._pending if each is not norm]
                self._pending += [stage := PendingStage(module, plan, value)]
                return stage
            if surroundings.explains:
                reasons.note(module, str(plan))
        input = take(value)[0]
        self.flush_ordered(input)
        output = module(input)
        if norm is not None:
            norm.was_read(output)
        return LazyValue(output) if type(output) is Tensor else output

    # Squeeze-and-excite, `x * gate(mean(x))`. These are given a variable that is multiplied later.

    def lend(self, function: Any, value: object, /, *args: object, **kwargs: object) -> object:
        """`function(value, ...)`"""
        if type(value) is not PendingNorm or not value.takes_gate():
            return self.call(function, force(value, reasons.USED_ELSEWHERE), *args, **kwargs)
        result = self.call(function, Loan(value), *args, **kwargs)
        return force(result) if type(result) is Loan else result

    def mean(self, value: object, /, *args: object, **kwargs: object) -> object:
        """`value.mean(...)`"""
        surroundings = self._surroundings or self._look_around()
        if type(value) is PendingNorm and surroundings.fuses and surroundings.runs_stages:
            keepdim = ops.keepdim_of_spatial_mean(args, kwargs)
            mean = None if keepdim is None else self._squeeze(value, ops.GLOBAL_POOL, surroundings)
            if mean is not None:
                flat = mean.flatten(1)
                return LazyValue((flat.view(mean.shape) if keepdim else flat).clone())  # no view
        return self.barrier(force(value, reasons.USED_ELSEWHERE)).mean(*args, **kwargs)

    def _squeeze(
        self, norm: PendingNorm, pool: nn.Module, surroundings: Surroundings
    ) -> Tensor | None:
        if not (surroundings.runs_stages and norm.takes_gate()):
            return None
        if type(plan := _plan_after(pool, norm, surroundings)) is not StagePlan:
            return None
        self.flush_ordered(norm)
        return norm.pooled(plan, pool) if norm.value is None else None

    def multiply(self, left: object, right: object) -> object:
        """`left * right`"""
        surroundings = self._surroundings or self._look_around()
        if surroundings.fuses and surroundings.runs_stages and originals.intact(ops.MULTIPLY):
            for value, gate in ((left, right), (right, left)):
                if type(value) is PendingNorm and value.value is None:
                    factor = force(gate, _PRODUCT)
                    self.flush_ordered(value, factor)
                    if value.scale(factor):
                        return value
        return self.compute(operator.mul, force(left, _PRODUCT), force(right, _PRODUCT))

    # Unknown code.

    def _run(
        self,
        function: Function,
        value: object,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        reason: str = "",
    ) -> object:
        if not reason and type(value) is PendingNorm:
            reason = reasons.goes_to_callee(function)
        if self._snapshots is not None and _is_append(function):  # which leaves them valid
            return function(force(value, reason), *args, **kwargs)
        return function(self.barrier(force(value, reason)), *args, **kwargs)

    def _run_method(self, value: object, name: str, args: tuple[object, ...]) -> object:
        return getattr(self.barrier(force(value, reasons.goes_to(f"`.{name}`"))), name)(*args)


def _is_append(function: Any) -> bool:
    builtin = type(function) is BuiltinMethodType
    return builtin and type(function.__self__) is list and function.__name__ == "append"


def _is_pending(value: object) -> bool:
    return isinstance(value, LazyValue) and value.value is None


def _plan(
    module: nn.Module, value: object, norm: PendingNorm | None, surroundings: Surroundings
) -> StagePlan | str:
    """Computes `value`, unless it can be the stage's prologue."""
    if not surroundings.runs_stages:
        return reasons.NO_STAGES
    if norm is not None and norm.can_be_prologue():
        return _plan_after(module, norm, surroundings)
    if not is_dense_cpu(input := take(value)[0]):
        return reasons.NOT_DENSE
    return planning.plan_for(module, input, input.stride(), surroundings.autocast)


def _plan_after(
    module: nn.Module, prologue: PendingNorm, surroundings: Surroundings
) -> StagePlan | str:
    input = prologue.operands.input
    strides = dense_geometry(input.shape, input.stride(), input.dtype).strides
    return planning.plan_for(module, input, strides, surroundings.autocast, prologue.is_planar)
