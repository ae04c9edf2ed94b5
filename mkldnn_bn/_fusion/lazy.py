"""Values that fused code holds in place of tensors. Each has one consumer, or is computed first."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .. import _norm
from .._core import activations
from .._native.geometry import memory_format_of
from .._norm import recompute
from .._stages import depthwise
from ..layout import PLAIN_TYPES, is_eager_cpu
from ..modules import Fusable
from . import patterns, reasons
from .patterns import ADD, DEPTHWISE, Step


class LazyValue:
    """A value that no code but ours has seen, until `escape` hands it out."""

    def __init__(self, value: Any = None) -> None:
        self.value = value  # None while it is pending
        self.escaped = False
        self.rearranged = False  # it lies in channels-last, where the model has NCHW
        self.rebuild: Any = None  # writes it again, for `save_memory`

    def compute(self) -> Any:
        return self.value

    def escape(self) -> Any:
        self.escaped = True
        return take(self)[0]

    def is_urgent(self) -> bool:
        """Whether it must be computed before anything else is."""
        return True


def take(value: Any, *, any_layout: bool = False) -> tuple[Any, bool]:
    """The tensor for a value's one consumer, and whether no other code can reach that tensor."""
    if not isinstance(value, LazyValue):
        return value, False
    value.compute()
    if value.rearranged and not any_layout:
        value.value, value.rearranged, value.rebuild = value.value.contiguous(), False, None
    return value.value, not value.escaped


def force(value: Any) -> Any:
    """The tensor, for code that may do anything with it."""
    return value.escape() if isinstance(value, LazyValue) else value


def is_rearranged(value: Any) -> bool:
    return isinstance(value, LazyValue) and value.rearranged


def is_pending(value: Any) -> bool:
    return isinstance(value, LazyValue) and value.value is None


class PendingNorm(LazyValue):
    """`layer(input)` and then `steps`."""

    def __init__(self, layer: Fusable, input: Any, private: bool, measured: Any = None) -> None:
        super().__init__()
        self.layer: Any = layer
        self.private = private  # whether its tensors are out of other code's reach
        self._private_input = private
        self.steps: list[Step] = []
        self.communicates = layer._communicates()
        self.operands, options = layer._call(input)
        self.options = options if measured is None else options._replace(moments=measured)
        self.statistics = self.operands.running_mean

    def takes(self, kind: str) -> bool:
        if self.value is not None or not patterns.accepts([*(s.kind for s in self.steps), kind]):
            return False
        if (kind == DEPTHWISE and not self._may_save_input()) or (kind == ADD and self.rearranged):
            return False
        return self.options.prepared is None or self.options.prepared.has_current_mode()

    def _may_save_input(self) -> bool:
        """False if stock would let later code change it."""
        return (
            self._private_input
            or not torch.is_grad_enabled()
            or torch.compiler.is_compiling()  # whose graph keeps what it needs
            or self.layer._keeps_input(self.operands)
        )

    def shares_statistics_with(self, tensor: Any) -> bool:
        """Whether `tensor` is a running statistic that this call has yet to update."""
        if (
            self.value is not None
            or self.options.prepared is not None
            or type(tensor) is not Tensor
        ):
            return False
        buffers = [
            each for each in (self.statistics, self.operands.running_var) if each is not None
        ]
        if not is_eager_cpu(tensor) or tensor.layout != torch.strided:
            return any(tensor is each for each in buffers)
        return any(each.untyped_storage() is tensor.untyped_storage() for each in buffers)

    def is_urgent(self) -> bool:
        return self.communicates or any(step.kind != ADD for step in self.steps)

    def can_add(self, other: Any, leads: bool) -> bool:
        """Whether the sum would have the shape, dtype and strides of the layer's output."""
        input = self.operands.input
        other = other.operands.input if isinstance(other, PendingNorm) else other
        return (
            type(other) is type(input) is Tensor
            and (other.shape, other.dtype, other.layout) == (input.shape, input.dtype, input.layout)
            and other.device == input.device
            and (
                leads
                or input.layout != torch.strided
                or other.is_contiguous(memory_format=memory_format_of(input))
            )
        )

    def can_apply(self, slope: Tensor | None) -> bool:
        """Whether PReLU would take this slope, and keep the dtype."""
        if slope is None:
            return True
        input = self.operands.input
        cast = torch.is_autocast_enabled("cpu") and input.dtype != torch.float64
        dtype = torch.get_autocast_dtype("cpu") if cast else slope.dtype
        fits = slope.dim() < 2 and slope.numel() in (1, input.shape[1])
        return fits and type(input) is Tensor and not input.is_mkldnn and input.dtype == dtype

    def prepare(self) -> bool:
        """Does now all that other code could observe or disturb, if the route has a way to."""
        if self.options.prepared is None and _norm.can_prepare(self.operands, self.options):
            self.options = self.options._replace(
                prepared=_norm.prepare(self.operands, self.options)
            )
        return self.options.prepared is not None

    def meanings(self) -> tuple[Any, activations.Activation, Tensor | None]:
        """The term that is added, the activation and its slope."""
        term, activation, slope = None, activations.NONE, None
        for step in self.steps:
            if step.kind == ADD:
                term = step.operand
            else:
                activation, slope = step.operand.activation, step.operand.slope
        return term, activation, slope

    def compute(self) -> Any:
        if self.value is None:
            self.value = self._run()
            self.operands = self.options = None  # type: ignore[assignment]
            self.steps = []
        return self.value

    def _run(self) -> Any:
        term, activation, slope = self.meanings()
        branch = None
        unread = activation.name in patterns.WITHOUT_RESIDUAL
        if is_pending(term) and unread and term.prepare() and self.prepare():
            branch = term.options.prepared
            term.value = term.operands.input  # spent: nothing refers to it but the context
            residual = None
        else:
            if is_pending(term):
                reasons.note(term.layer, reasons.WRITTEN)
            residual, private = take(term)
            if residual is not None and not (unread or private) and torch.is_grad_enabled():
                residual = (
                    residual.clone()
                )  # backward reads it, and stock lets later code change it
        operands = self.operands
        if not (unread or self._may_save_input()) and type(operands.input) in PLAIN_TYPES:
            operands = operands._replace(input=operands.input.clone())
        if residual is not None or slope is not None:
            operands = operands._replace(residual=residual, slope=slope)
        output = self.layer._run(
            operands, self.options._replace(activation=activation, branch=branch)
        )
        if self.layer._fusion.rebuilt and term is None:
            self.rebuild = recompute.rebuilder(output, operands)
        return output


class Convolution(LazyValue):
    """A depthwise convolution of a tensor, or of a pending layer's output."""

    def __init__(self, module: nn.Conv2d, input: Any) -> None:
        super().__init__()
        self.module, self.input = module, input
        self.moments: Tensor | None = None
        self.rearranged = is_rearranged(input)

    @staticmethod
    def fits(module: Any, value: Any) -> bool:
        pending = isinstance(value, PendingNorm) and value.takes(DEPTHWISE)
        input = value.operands.input if pending else take(value, any_layout=True)[0]
        return depthwise.can_run(module, input)

    def compute(self, reader: Fusable | None = None) -> Any:
        """`reader` is the layer that takes the output, if one does."""
        if self.value is not None:
            return self.value
        before, self.input = self.input, None
        if isinstance(before, PendingNorm) and before.takes(DEPTHWISE) and before.prepare():
            layer = depthwise.Before(before.options.prepared, before.meanings()[1])
            input, before.value = before.operands.input, before.operands.input
        else:
            layer, input = None, take(before, any_layout=True)[0]
        if layer is None and reader is None:
            self.value = self.module(input)
        else:
            self.value, self.moments = depthwise.run(self.module, input, layer, reader)
        return self.value


class Expansion(LazyValue):
    """A pointwise convolution, which waits to see whether a depthwise one will follow its layer."""

    def __init__(self, module: nn.Module, input: Tensor) -> None:
        super().__init__()
        self.module, self.input = module, input
        self.moments = None

    def compute(self, reader: Any = None) -> Any:
        if self.value is None:
            self.rearranged = reader is not None and reader._fusion.rearranged
            memory_format = torch.channels_last if self.rearranged else torch.contiguous_format
            self.value = self.module(self.input.contiguous(memory_format=memory_format))
            del self.input
        return self.value


def give_way(pending: PendingNorm, *, writes: bool) -> None:
    """Other code is about to run. It may read the layer's statistics and, if it `writes`, change
    any tensor that it can reach."""
    if (writes and not pending.private) or not pending.prepare():
        reasons.note(pending.layer, reasons.EXPOSED)
        pending.compute()
