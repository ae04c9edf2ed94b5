"""What rewritten code calls. It records the ops that we know, and runs any other as written.

It looks at the model as it is now, so it runs just what the original code ran wherever it finds a
hook, a replaced activation or a function of the user's. Each method releases the values that it is
given, and returns a new reference.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from types import BuiltinMethodType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._core import checks
from .._native import stages
from .._native.geometry import is_ambiguous_slice
from .._stages import convolution, planning
from ..layout import PLAIN_TYPES, BlockedTensor
from ..modules import Layer, Norm
from . import concatenation, derived, executor, nodes, ops, originals, reasons, recording
from .nodes import Node
from .ordering import Ordering
from .planner import ANYTHING, KNOWN_OP, LOOKS
from .surroundings import Surroundings
from .tape import Lazy, force, peek, pending

__all__ = ["FusionContext", "force", "operator", "peek"]

Function = Callable[..., Any]
Arguments = tuple[object, ...]
Keywords = dict[str, object]
_TENSORS = (*PLAIN_TYPES, BlockedTensor)
_VALUES = (Lazy, *_TENSORS)
_PRODUCT = reasons.goes_to("a product")


def sequential_forward(self, input):  # type: ignore[no-untyped-def]
    # Without annotations, as TorchScript wants Sequential's own forward.
    if not torch.jit.is_scripting():
        context = FusionContext()
        return context.finish(context.chain(self, input))
    for module in self:
        input = module(input)
    return input


sequential_forward.__name__ = "forward"  # by which a pickle finds the bound method again


class FusionContext(Ordering):
    """For one call of a rewritten method, and of the modules that it enters."""

    _snapshots: concatenation.Snapshots | None = None

    def call(self, function: Any, value: object, /, *args: object, **kwargs: object) -> object:
        """`function(value, ...)`"""
        surroundings = self._surroundings or self._look_around()
        is_list = type(value) in (list, tuple) and surroundings.runs_stages
        if not surroundings.fuses or not (type(value) in _VALUES or is_list):
            return self._run(function, value, args, kwargs, reasons.WATCHED)
        if type(function) not in surroundings.roles and not isinstance(function, nn.Module):
            if isinstance(function, MethodType) and (lazy := derived.lazy_form(function.__func__)):
                return self._enter(lazy, function.__self__, value, args, kwargs)
            if is_list:
                return self._concatenate(function, value, args, kwargs, surroundings)
            op = ops.of_function(function, args, kwargs)
        elif (role := surroundings.role(function)).rewritten is not None:
            return self._enter(role.rewritten, function, value, args, kwargs)
        elif role.is_hooked:
            return self._run(function, value, args, kwargs, reasons.HOOKED)
        elif args or kwargs or is_list:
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

        if op is None or (op.ranks and peek(value).dim() not in op.ranks):
            return self._run(function, value, args, kwargs)
        if op.kind == ops.DROP:
            return self._run(function, value, args, kwargs, reasons.DROPPED)
        if op.module is not None:
            return self._produce(op.module, value, surroundings)
        if op.kind == ops.PASS:
            return value
        return self._activate(function, op, value, args, kwargs)

    def _enter(
        self, method: Function, owner: object, value: object, args: Arguments, kwargs: Keywords
    ) -> object:
        """A rewritten method. Whatever its variables still refer to is released as it returns."""
        tape = self.tape
        tape.release(value)
        held = list(tape.held)
        result = method(owner, tape.share(value), *args, **kwargs, _mkldnn_bn_context=self)
        tape.held = held
        return tape.share(result)

    def callee(self, owner: object, name: str) -> object:
        """`owner.name`, for `call`. Dynamo cannot tell the type of a built-in method."""
        function = self.attribute(owner, name)
        hidden = torch.compiler.is_compiling() and isinstance(owner, (Tensor, list, dict, set))
        return (lambda *args, **kwargs: function(*args, **kwargs)) if hidden else function

    def chain(self, modules: Iterable[nn.Module], value: object) -> object:
        for module in modules:
            value = self.call(module, value)
        return value

    # The ops that we know.

    def layer(self, layer: Norm, value: object) -> object:
        """`layer.forward(value)`"""
        surroundings, tape = self._surroundings or self._look_around(), self.tape
        value = surroundings.as_it_first_lay(value)
        source = tape.node_of(value)
        if source.norm is not None:
            tape.compute(value, reasons.goes_to("another layer"))
        if not isinstance(layer, Layer) and not layer._accepts(source.like):
            reasons.note(getattr(layer, "stock_layer", layer), reasons.UNUSUAL_INPUT)
            return self._run(layer, value, (), {})  # type: ignore[arg-type]
        if not surroundings.fuses or type(source.like) not in _TENSORS:
            tape.before(ANYTHING)
            value = layer._normalize(self.barrier(force(value)))
        elif layer._fusion is None or is_ambiguous_slice(source.like):
            operands, options = layer._call(tape.compute(value).tensor)
            tape.keep_order_of(operands.running_mean)
            tape.before(ANYTHING if layer._communicates() else KNOWN_OP)
            value = self._result(layer._run(operands, options), value)
        else:
            value = tape.record(self._norm(layer, value, source, surroundings), value)
        followers = layer._followers()
        return self.chain(followers, value) if followers else value

    def _norm(self, layer: Norm, value: object, source: Node, surroundings: Surroundings) -> Node:
        tape, input = self.tape, source.like
        call = recording.norm_call(layer, input, surroundings)
        operands = call.operands
        vector = operands.running_mean if operands.weight is None else operands.weight
        if isinstance(vector, Tensor) and vector.shape != input.shape[1:2]:
            checks.call(operands, call.options)  # so that the traceback shows this line
        if operands.input is not input:  # the layer has cast it
            call = recording.norm_call(layer, tape.compute(value).tensor, surroundings)
            source = nodes.given(call.operands.input)
        elif call.is_planar and not (input.is_contiguous() or tape.is_private(value)):
            # torch saves a copy in NCHW, so later code may change the input.
            copy, moments = executor.planar_copy(tape.compute(value).tensor, call)
            call, source = call._replace(operands=operands._replace(input=copy)), nodes.given(copy)
            source.moments = moments
        node = recording.norm(call, source)
        tape.keep_order_of(operands.running_mean)
        if not node.facts.splits:
            tape.will_update(operands.running_mean, operands.running_var)
        if surroundings.explains:
            node.line = reasons.line()
        return node

    def _produce(self, module: nn.Module, value: object, surroundings: Surroundings) -> object:
        """An op that only makes a new tensor, such as a convolution or a pool."""
        tape, value = self.tape, surroundings.as_it_first_lay(value)
        if type(module) in planning.READERS:
            stage: Node | str = reasons.NO_STAGES
            if surroundings.runs_stages:
                stage = recording.stage(tape.node_of(value), module, module, surroundings.autocast)
            if stage is convolution.CAST and peek(value).dtype in stages.DTYPES:
                cast = tape.compute(value, stage).tensor.to(surroundings.autocast)
                return self._produce(module, self._result(cast, value), surroundings)
            if type(stage) is Node:
                return tape.record(stage, value)
            if surroundings.explains:
                reasons.note(module, str(stage))
        reason = reasons.goes_to(type(module).__name__) if surroundings.explains else ""
        source = tape.compute(value, reason)
        output = module(source.tensor)
        if source.rebuild is not None and tape.is_private(value):
            executor.was_read(source, output)
        return self._result(output, value)

    def _result(self, output: object, operand: object) -> object:
        """Of an op that has run at once. No other code has seen it."""
        self.tape.release(operand)
        return self.tape.hold(nodes.given(output)) if type(output) in _TENSORS else output

    def _activate(
        self, function: Function, op: ops.OpInfo, value: Any, args: Arguments, kwargs: Keywords
    ) -> object:
        tape, node = self.tape, ""
        if (source := pending(value)) is not None:
            written = (lambda x: function(x, *args, **kwargs)) if args or kwargs else function
            if type(node := recording.activation(source, op, written)) is Node:  # type: ignore[assignment]
                return tape.record(node, value)
        source = tape.compute(value, node)
        if not op.in_place:
            return self._result(function(source.tensor, *args, **kwargs), value)
        if source.escaped or tape.reads(source):
            return self._run(function, value, args, kwargs)
        function(source.tensor, *args, **kwargs)
        return value

    def method(self, value: object, name: str) -> object:
        """`value.name()`, where that is an activation."""
        function = getattr(Tensor, name)
        if pending(value) is not None and ops.of_function(function, (), {}) is not None:
            return self.call(function, value)
        return self._run_method(value, name, (), {})

    def add(self, function: Function | str, left: object, right: object) -> object:
        """`function(left, right)`, for a function, or the name of a method, that may be a sum."""
        if isinstance(function, str) and type(peek(left)) is not Tensor:
            return self._run_method(left, function, (force(right),), {})
        add: Function = getattr(Tensor, function) if isinstance(function, str) else function
        surroundings, tape = self._surroundings or self._look_around(), self.tape
        if isinstance(add, nn.Module) and surroundings.fuses and surroundings.role(add).adds:
            add = Tensor.add if type(peek(left)) is Tensor else add
        known = originals.is_among(add, ops.ADDS)
        if not (known and surroundings.fuses and originals.intact(ops.ADD_OPERATORS)):
            reason = reasons.HOOKED if known else reasons.goes_to_callee(add)
            return self._run(add, left, (force(right, reason),), {}, reason)
        in_place, node = ops.ADDS[add], reasons.ADDED_IN_PLACE
        if add is operator.add or add is operator.iadd:  # `sum` starts with 0
            for value, other in ((left, right), (right, left)):
                if type(other) is int and other == 0 and self._is_new_norm(value):
                    return value
        if (pending(left) or pending(right)) and (not in_place or tape.may_overwrite(left)):
            left, right = surroundings.as_it_first_lay(left), surroundings.as_it_first_lay(right)
            terms = (tape.node_of(left), tape.node_of(right))
            if type(node := recording.add(*terms, add, in_place)) is Node:  # type: ignore[assignment]
                return tape.record(node, left, right)
        left, right = force(left, node), force(right, node)
        if in_place and type(left) in _TENSORS:
            self.barrier()
        return self.compute(add, left, right)

    def _is_new_norm(self, value: object) -> bool:
        """Nothing else has read it or can, and no backward needs it, so it may stand for a copy."""
        node = pending(value)
        is_bare = node is not None and recording.is_bare_norm(node) and not self.tape.reads(node)
        return is_bare and self.tape.is_private(value)

    def multiply(self, left: object, right: object) -> object:
        """`left * right`, which may be the gate of a squeeze-and-excite block."""
        for value, factor in ((left, right), (right, left)):
            if (source := pending(value)) is None or source.norm is None:
                continue
            surroundings, tape = self._surroundings or self._look_around(), self.tape
            if surroundings.fuses and surroundings.runs_stages and originals.intact(ops.MULTIPLY):
                if not tape.is_private(factor):
                    force(factor, _PRODUCT)
                elif pending(factor):
                    tape.compute(factor, _PRODUCT)
                node = recording.gate(tape.node_of(left), tape.node_of(right), operator.mul)
                if node is not None:
                    tape.reaches_product(value)
                    return tape.record(node, left, right)
        return self.compute(operator.mul, force(left, _PRODUCT), force(right, _PRODUCT))

    def mean(self, value: object, /, *args: object, **kwargs: object) -> object:
        """`value.mean(...)`, which may be a global pool."""
        surroundings, tape = self._surroundings or self._look_around(), self.tape
        source, keepdim = pending(value), None
        if source is not None and surroundings.fuses and surroundings.runs_stages:
            keepdim = ops.keepdim_of_spatial_mean(args, kwargs)
        if source is not None and keepdim is not None and recording.is_plain_chain(source):
            stage = recording.stage(source, ops.GLOBAL_POOL, _spatial_mean, surroundings.autocast)
            if type(stage) is Node:
                mean = tape.compute(pooled := tape.record(stage, value)).tensor
                flat = mean.flatten(1)
                return self._result((flat.view(mean.shape) if keepdim else flat).clone(), pooled)
        return self._run_method(value, "mean", args, kwargs)

    def _concatenate(
        self, callee: Any, parts: Any, args: Arguments, kwargs: Keywords, surroundings: Surroundings
    ) -> object:
        dim = None
        if concatenation.is_cat(callee):
            parts = [surroundings.as_it_first_lay(part) for part in parts]
            dim = concatenation.plain_dim(parts, args, kwargs)
        if dim is None:
            return self._run(callee, parts, args, kwargs)
        if not (layout := concatenation.layout_of(parts, dim)):
            self.tape.before(LOOKS)  # it runs none of the user's code, so the surroundings hold
            return callee(parts, dim)
        self._snapshots = self._snapshots or concatenation.Snapshots()
        whole = concatenation.Concatenation(tuple(parts), layout, self._snapshots, surroundings)
        return self.tape.record(recording.cat(whole))

    # Unknown code.

    def _run(
        self, function: Function, value: object, args: Arguments, kwargs: Keywords, reason: str = ""
    ) -> object:
        tensor = self._hand_over(
            value, reason or (pending(value) and reasons.goes_to_callee(function))
        )
        if self._snapshots is not None and _is_append(function):  # which leaves them valid
            return function(tensor, *args, **kwargs)
        return function(self.barrier(tensor), *args, **kwargs)

    def _run_method(self, value: object, name: str, args: Arguments, kwargs: Keywords) -> object:
        tensor = self._hand_over(value, reasons.goes_to(f"`.{name}`"))
        return getattr(self.barrier(tensor), name)(*args, **kwargs)

    def _hand_over(self, value: object, reason: Any) -> Any:
        is_shared = pending(value) is not None and not self.tape.is_private(value)
        return force(value, reasons.USED_ELSEWHERE if is_shared else reason)


def _spatial_mean(image: Tensor) -> Tensor:
    return image.mean((2, 3), keepdim=True)


def _is_append(function: Any) -> bool:
    builtin = type(function) is BuiltinMethodType
    return builtin and type(function.__self__) is list and function.__name__ == "append"
