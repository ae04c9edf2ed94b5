"""Values that fused code holds in place of tensors. Each has one consumer, or is computed first."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import _compat, _norm
from .._core.activations import NONE
from .._core.call import NO_MOMENTS, Options
from .._native.geometry import memory_format_of
from .._native.stages import Ending
from .._norm import eager, recompute
from .._stages import function, planning, snapshots
from .._stages.interface import StagePlan
from ..layout import PLAIN_TYPES, is_dense_cpu, is_eager_cpu
from ..modules import Norm
from . import reasons
from .concatenation import Concatenation
from .ops import OpInfo
from .stock_norms import InstanceNorm

# The backward of any other activation reads the term that was added, so that must be written.
_WITHOUT_RESIDUAL = ("none", "relu")
_PLANAR = torch.contiguous_format
_FUSED_AWAY = "a value that was fused into the next op, and never stored"


class LazyValue:
    """A value that no code but ours has seen, until `force` hands it out."""

    escaped = False
    can_wait = False  # through any ops that we know, with nothing more to do for them

    def __init__(self, value: object) -> None:
        self.value: Any = value  # None while it is pending

    def compute(self) -> Any:
        return self.value

    def peek(self) -> Any:
        """Something with its shape, dtype and device."""
        return self.value

    def __getattr__(self, name: str) -> Any:
        """For a debugger that looks at a frame from below, or after an error."""
        if name.startswith("_") or name == "value":
            raise AttributeError(name)
        return getattr(force(self), name)

    def __repr__(self) -> str:
        return repr(force(self))

    def goes_on(self, reason: str) -> None:
        """Tells `explain` why what happens to it next is not fused."""

    def before_op(self, *operands: object) -> None:
        """An op that we know is about to read `operands`. Ops keep their order if in doubt."""
        self.compute()

    def before_side_effects(self, *, writes: bool) -> None:
        """Unknown code is about to run. If it `writes`, it may change any tensor within reach."""
        self.compute()


def take(value: Any) -> tuple[Any, bool]:
    """The tensor for a value's one consumer, and whether no other code can reach that tensor."""
    if type(value) not in LAZY_TYPES:
        return value, False
    return value.compute() if value.value is None else value.value, not value.escaped


def force(value: Any, reason: str = "") -> Any:
    """The tensor, for code that may do anything with it."""
    if type(value) not in LAZY_TYPES:
        return value
    if value.value is None:
        value.goes_on(reason)
        value.compute()
    value.escaped = True
    return value.value


class PendingConcatenation(LazyValue):
    """It waits to see whether a layer reads it."""

    def __init__(self, concatenation: Concatenation) -> None:
        self.value, self.concatenation = None, concatenation

    def peek(self) -> Any:
        return self.concatenation.stand_in() if self.value is None else self.value

    def compute(self) -> Any:
        if self.value is None:
            self.value, self.concatenation = self.concatenation.build(), None  # type: ignore[assignment]
        return self.value


class PendingNorm(LazyValue):
    """`activation(layer(input) + term)` or `activation(layer(input)) * gate`, as far as the code
    has got."""

    term: object = None
    slope: Tensor | None = None
    gate: Tensor | None = None
    concatenation: Concatenation | None = None  # the input, if that has not been built
    _copy: StagePlan | None = None  # writes its output with a gate, where no other stage does
    _awaits_gate = False  # its mean has been taken, as in squeeze-and-excite
    _preparable: bool | None = None
    _prepared: eager.PreparedNorm | None = None
    _rebuild: recompute.Rebuild | None = None  # writes the output again, for `save_memory`

    def __init__(
        self, layer: Norm, input: object, private: bool, moments: Tensor | None, mode: str
    ) -> None:
        """`mode` holds for as long as the call is neither prepared nor computed."""
        self.value, self.layer, self._input_moments, self._mode = None, layer, moments, mode
        self._private_input = self._private = private  # other code cannot reach its tensors
        self.operands, self._options = layer._call(input)
        self.activation = self._options.activation
        self._communicates = layer._communicates()
        self.is_planar = type(layer) is InstanceNorm  # as torch's output is, whatever its input
        if self.is_planar and not private and not self.operands.input.is_contiguous():
            self._copy_input()

    def read_in_parts(self, concatenation: Concatenation) -> None:
        """Its input only stands in for this."""
        self.concatenation, self._private = concatenation, False
        if self._options.training and self.layer._wanted_moments() == NO_MOMENTS:
            self._build_input()  # which it measures in a way of its own

    def _build_input(self) -> None:
        if self.concatenation is not None:
            self.operands = self.operands._replace(input=self.concatenation.build())
            self.concatenation, self._private = None, self.term is None and self.gate is None

    def _call(self, branch: eager.PreparedNorm | None = None) -> Options:
        return self._options._replace(
            activation=self.activation,
            mode=self._mode,
            moments=self._input_moments,
            prepared=self._prepared,
            branch=branch,
        )

    def takes_activation(self) -> bool:
        if self.value is not None or self.activation != NONE or self.gate is not None:
            return False
        return self._prepared is None or self._prepared.has_current_mode()

    def takes_term(self) -> bool:
        return self.term is None and self.takes_activation()

    def can_be_prologue(self) -> bool:
        """Whether a stage could apply it, and so keep the layer's input in place of its output."""
        if self.value is not None or self.term is not None or self.slope is not None:
            return False
        if self._options.reduction.samples > 1:  # a stage has constants for one sample, or for all
            return False
        if self._prepared is not None:
            return self._prepared.has_current_mode() and self._may_save_input()
        return self._can_prepare() and self._may_save_input()

    def _can_prepare(self) -> bool:
        if self._preparable is None:
            self._preparable = _norm.can_prepare(self.operands, self._options, self._mode)
        return self._preparable

    def _may_save_input(self) -> bool:
        """False if stock would let later code change it."""
        return (
            self._private_input
            or not torch.is_grad_enabled()
            or torch.compiler.is_compiling()  # whose graph keeps what it needs
            or self.layer._keeps_input(self.operands)
        )

    def misfit(self, term: object, leads: bool) -> str | None:
        """Why the sum would not have the shape, dtype and strides of the layer's output."""
        input = self.operands.input
        other = term.peek() if isinstance(term, LazyValue) else term
        if not type(other) is type(input) is Tensor:
            return reasons.misfit("type")
        if other.shape != input.shape:
            return reasons.misfit("shape")
        if (other.dtype, other.device) != (input.dtype, input.device):
            return reasons.misfit("dtype" if other.dtype != input.dtype else "device")
        alike = other.layout == input.layout and (
            leads  # the first term decides the strides
            or input.layout != torch.strided
            or other.is_contiguous(
                memory_format=_PLANAR if self.is_planar else memory_format_of(input)
            )
        )
        return None if alike else reasons.misfit("layout")

    def add(self, term: object) -> None:
        self.term = term
        self._private = self._private and isinstance(term, LazyValue) and not term.escaped

    def activate(self, op: OpInfo) -> bool:
        """Returns whether it took the activation. PReLU must take its slope, and keep the dtype."""
        if not self.takes_activation():
            return False
        if (slope := op.slope) is not None:
            input = self.operands.input
            cast = torch.is_autocast_enabled("cpu") and input.dtype != torch.float64
            dtype = torch.get_autocast_dtype("cpu") if cast else slope.dtype
            fits = slope.dim() < 2 and slope.numel() in (1, input.shape[1])
            if not fits or type(input) is not Tensor or input.is_mkldnn or input.dtype != dtype:
                return False
        self.activation, self.slope, self.can_wait = op.activation, slope, False
        return True

    def takes_gate(self) -> bool:
        if self.value is not None or self.gate is not None:
            return False
        if self._copy is None:
            if self._mode == "eager" and not self._communicates and self.can_be_prologue():
                self._copy = planning.plan_copy(self.operands.input, self.is_planar)
            return self._copy is not None
        unchanged = self.term is None and self.slope is None
        return unchanged and (self._prepared is None or self._prepared.has_current_mode())

    def scale(self, gate: Any) -> bool:
        """Returns whether it took a factor, which must have one value per sample and channel."""
        if not (self.takes_gate() and is_dense_cpu(gate) and gate.dtype == torch.float32):
            return False
        shape = self.operands.input.shape
        if gate.shape != (*shape[:2], *[1] * (len(shape) - 2)) or not gate.is_contiguous():
            return False
        # A stage saves it even where stock's product would not, and lets later code change it.
        self.gate = (gate.clone() if torch.is_grad_enabled() else gate).view(-1)
        self._private = self._awaits_gate = self.can_wait = False
        return True

    def pooled(self, plan: StagePlan, module: nn.Module) -> Tensor:
        """Runs a pool on it, and stays pending."""
        self._awaits_gate = self.prepare()
        prologue = function.Prologue(self.operands, self._call())
        return function.run(plan, module, prologue)[0]

    def prepare(self) -> bool:
        """Does now all that other code could observe or disturb, if the route has a way to."""
        if self.concatenation is not None:
            self._build_input()
        if self._prepared is None and self._can_prepare():
            self._prepared = _norm.prepare(self.operands, self._call())
        return self._prepared is not None

    def before_op(self, *operands: object) -> None:
        # A rank with a hook runs the code as it was written. Were the other ranks to run a
        # synchronised layer later, their collectives would pair with the wrong ones.
        if self._communicates:
            reasons.note(self._options.layer, reasons.SYNCHRONISED)
        waits = self._awaits_gate or (self.activation == NONE and self.gate is None)
        waits = waits and not self._communicates
        self.can_wait = waits and self.prepare()
        if not waits or (not self.can_wait and any(map(self._is_statistic, operands))):
            self.compute()

    def _is_statistic(self, tensor: object) -> bool:
        """Whether `tensor` is, or views, a running statistic that this call has yet to update."""
        if type(tensor) is not Tensor:
            return False
        buffers = [
            b for b in (self.operands.running_mean, self.operands.running_var) if b is not None
        ]
        if not is_eager_cpu(tensor) or tensor.layout != torch.strided:
            return any(tensor is each for each in buffers)
        return any(each.untyped_storage() is tensor.untyped_storage() for each in buffers)

    def before_side_effects(self, *, writes: bool) -> None:
        self.before_op()
        if self.value is None and ((writes and not self._private) or not self.prepare()):
            reasons.note(self._options.layer, reasons.EXPOSED)
            self.compute()

    def peek(self) -> Any:
        return self.operands.input if self.value is None else self.value

    def goes_on(self, reason: str) -> None:
        if self.value is None:
            reasons.note(self._options.layer, reason)

    def was_read(self, result: object) -> None:
        """An op that may keep the output for its backward has made `result` from it."""
        if self._rebuild is not None and not self.escaped and _compat.version_of(self.value) == 0:
            recompute.forget(result, self.value, self._rebuild)

    def hand_over(self) -> function.Prologue:
        """Its call, for the op that applies it in passing."""
        parts: tuple[Any, ...] = ()
        if (whole := self.concatenation) is not None:
            tensors, self._input_moments = whole.read(self.layer._wanted_moments())
            parts = (tensors, whole.layout.parts)
        prologue = function.Prologue(self.operands, self._call(), self.gate, None, *parts)
        self._settle(_FUSED_AWAY)
        return prologue

    def _settle(self, value: object) -> None:
        self.value = value
        self.operands = self._prepared = self._input_moments = self.term = None  # type: ignore[assignment]
        self.gate = self.concatenation = None

    def compute(self) -> Any:
        if self.value is not None:
            return self.value
        if self.gate is not None and self._copy is not None:
            self.value = function.run(self._copy, None, self.hand_over())[0]
            return self.value
        if self.concatenation is not None:
            self._build_input()
        if self.is_planar and not self.operands.input.is_contiguous() and self._transpose():
            return self.value
        unread = self.activation.name in _WITHOUT_RESIDUAL
        residual, branch = (None, None) if self.term is None else self._sum(unread)
        operands = self.operands
        if not (unread or self._may_save_input()) and type(operands.input) in PLAIN_TYPES:
            operands = operands._replace(input=operands.input.clone())
        if residual is not None or self.slope is not None:
            operands = operands._replace(residual=residual, slope=self.slope)
        output = self.layer._run(operands, self._call(branch))
        output = output.contiguous() if self.is_planar else output
        if self.layer._fusion and self.layer._fusion.save_memory and self.term is None:
            self._rebuild = recompute.rebuilder(output, operands)
        self._settle(output)
        return output

    def _transpose(self) -> bool:
        """Writes NCHW from channels-last in one pass, if a stage can."""
        eager = self._mode == "eager" and self.can_be_prologue()
        if eager and (plan := planning.plan_copy(self.operands.input, True)):
            self.value = function.run(plan, None, self.hand_over())[0]
        elif self._prepared is None:
            self._copy_input()
        return self.value is not None

    def _copy_input(self) -> None:
        """Into NCHW. torch keeps such a copy for backward, so later code may change the input."""
        input = self.operands.input
        if self._mode == "eager" and (plan := planning.plan_copy(input, True)):
            input, self._input_moments = snapshots.transposed(
                plan, input, self.layer._wanted_moments()
            )
        self.operands = self.operands._replace(input=input.contiguous())
        self._private_input = True

    def _sum(self, unread: bool) -> tuple[Tensor | None, eager.PreparedNorm | None]:
        """The term as a tensor, or as another layer's call, which the same pass can finish."""
        term = self.term
        if isinstance(term, PendingNorm) and term.value is None:
            alike = term._options.reduction.samples == self._options.reduction.samples
            if unread and alike and term.prepare() and self.prepare():
                return None, term.hand_over().options.prepared
            reasons.note(term._options.layer, reasons.WRITTEN)
        residual, private = take(term)
        if not (unread or private) and torch.is_grad_enabled():
            residual = residual.clone()  # backward reads it, and stock lets later code change it
        return residual, None


class PendingStage(LazyValue):
    """An op that a back end can run. It waits to see whether a layer reads its output."""

    moments: Tensor | None = None  # of the output, if that layer wants them
    _slope: float | None = None  # of a ReLU or a leaky one that follows it

    def __init__(self, module: nn.Module, plan: StagePlan, input: object) -> None:
        """An `input` that is still pending must be able to serve as the prologue."""
        self.value, self.module, self.plan, self.input = None, module, plan, input

    def peek(self) -> Any:
        return self.plan.like_output if self.value is None else self.value

    def activate(self, op: OpInfo) -> bool:
        """Returns whether it took the activation. Backward must tell its derivative from its
        output, which is all that a stage keeps."""
        name, slope = op.activation
        fits = name == "relu" or (name == "leaky_relu" and 1e-6 <= slope <= 1)
        if self.value is not None or self._slope is not None or not (fits and self.plan.op.weight):
            return False
        self._slope = slope
        return True

    def compute(self, reader: Norm | None = None) -> Any:
        if self.value is not None:
            return self.value
        input, self.input = self.input, None
        norm = input if type(input) is PendingNorm else None
        prologue = norm if norm is not None and norm.value is None else None
        measure = NO_MOMENTS if reader is None else reader._wanted_moments()
        if prologue or ((reader or self.plan.gains_alone) and not self.plan.op.needs_prologue):
            source = take(input)[0] if prologue is None else prologue.hand_over()
            ending = Ending(measure, self._slope if measure else None, reader)
            self.value, self.moments, _ = function.run(self.plan, self.module, source, ending)
        else:
            reasons.note(self.module, reasons.ALONE)
            self.value = self.module(take(input)[0])
        if norm is not None:
            norm.was_read(self.value)
        if self._slope is not None and not measure:
            self.value = (
                F.leaky_relu_(self.value, self._slope) if self._slope else self.value.relu_()
            )
        return self.value


class Loan(LazyValue):
    """A pending norm, for one call that is not its last reader. Only an adaptive average pool can
    read it without computing it."""

    escaped = True

    def __init__(self, norm: PendingNorm) -> None:
        self.value, self.norm = None, norm

    def peek(self) -> Any:
        return self.norm.peek()

    def compute(self) -> Any:
        self.value = force(self.norm, reasons.USED_ELSEWHERE)
        return self.value


LAZY_TYPES = (PendingNorm, PendingStage, LazyValue, PendingConcatenation, Loan)
