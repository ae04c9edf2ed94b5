"""Runs a stage, with the norm before it, and joins it to autograd's graph.

The norm has no node of its own. Its input's gradient has two parts: one that is direct, and one
that goes through the batch's statistics. If a stage measured that input, the second part travels
as the gradient of the moments, and that stage adds it as it reads the first.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat, _norm
from .._core import settings
from .._core.call import NO_MOMENTS, Gradients, Needs, Operands, Options, Saved
from .._native import plans
from .._native.geometry import Geometry
from .._native.memory import conform, conform_vector
from .._native.stages import Closer
from .._norm import eager, higher_order, reference, shared
from ..layout import is_eager_cpu
from .interface import StageOp, StagePlan


class Prologue(NamedTuple):
    """The call of the norm before a stage, which has no residual or slope, and can be prepared."""

    operands: Operands
    options: Options
    gate: Tensor | None = None  # scales the activation's output: [batch * channels]
    # If the input is a concatenation, the call's own only stands in for these, and is not read.
    parts: tuple[Tensor, ...] = ()
    geometries: tuple[Geometry, ...] = ()  # of the parts


class _Norm(NamedTuple):
    """What backward needs of a prologue."""

    plan: plans.Plan
    state: plans.NormState
    closer: Closer  # who adds the second part of the input's gradient
    bias: Tensor | None  # for higher derivatives
    geometries: tuple[Geometry, ...] = ()


class Ending(NamedTuple):
    """What a stage does to its output as it writes it, for the layer that reads it."""

    reader: object = None
    measure: int = NO_MOMENTS
    slope: float | None = None  # of a ReLU or a leaky one before that layer, which must measure


PLAIN = Ending()


def run(
    plan: StagePlan, module: Any, source: Tensor | Prologue, ending: Ending = PLAIN
) -> tuple[Tensor, Tensor | None]:
    """The output and, if they are wanted, its moments. Then only the reader may see either."""
    weight, bias = _compat.weight_and_bias(module) if plan.op.weight else (None, None)
    if weight is not None and weight.dtype != torch.float32:
        weight, bias = weight.float(), None if bias is None else bias.float()
    elif weight is not None and plan.op.input.dtype != torch.float32 and torch.is_grad_enabled():
        weight = weight.clone()  # autocast saves a copy, so later code may change the weight
    leaves: tuple[Tensor | None, ...]
    if type(source) is Prologue:
        output, moments, leaves, norm = _forward_with_norm(plan, source, weight, bias, ending)
        leaves, before = (*leaves, weight, bias, source.gate, *source.parts), source.options.layer
    else:
        if plan.op.saves_a_copy and torch.is_grad_enabled():
            source = source.clone()  # type: ignore[union-attr]
        output, moments, _ = forward(plan, source, weight, bias, ending)
        leaves, norm, before = (source, None, None, None, weight, bias, None), None, None  # type: ignore[assignment]
    if settings.current.records is not None:
        modules = (before, module, getattr(ending.reader, "stock_layer", ending.reader))
        _record("forward", plan, norm, modules, leaves[6])
    if torch.is_grad_enabled():
        for leaf in leaves:
            if leaf is not None and leaf.requires_grad:
                return _join((plan, norm, ending.slope, output, moments), *leaves)  # type: ignore[no-any-return]
    return output, moments


def copy(plan: StagePlan, input: Tensor, measure: int) -> tuple[Tensor, Tensor | None]:
    """Runs a plan that only changes the layout. Nothing is saved, and the moments are constants."""
    output, moments, _ = forward(plan, input, None, None, Ending(None, measure))
    return MkldnnBnCopy.apply(input, [output]), moments


class MkldnnBnCopy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, outputs: list[Tensor]) -> Tensor:
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return gradient, None


def snapshot(plan: StagePlan, input: Tensor, measure: int) -> tuple[Tensor, Tensor]:
    """A copy and its moments, for any number of stages to read as a part of a concatenation."""
    output, moments, _ = forward(plan, input, None, None, Ending(None, measure))
    if settings.current.records is not None:
        _record("forward", plan, None, (None, None, None), None)
    return _join_snapshot(input, (plan, output, moments))  # type: ignore[no-any-return]


class MkldnnBnSnapshot(torch.autograd.Function):
    """Stock's readers share no node, so each may have a backward pass of its own, and the first
    would free what this one saved. It therefore saves nothing, and a reader lends it the values."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, ran: tuple[StagePlan, Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        ctx.plan, output, moments = ran
        ctx.moments = moments.detach()
        ctx.set_materialize_grads(False)
        return output, moments

    @staticmethod
    @_compat.never_compiled
    def backward(ctx: Any, grad_output: Any, grad_moments: Tensor | None) -> Gradients:
        if grad_moments is None:  # the readers gave the whole gradient
            return grad_output, None
        plan, values = ctx.plan, ctx.values
        if not _compat.keeps_graph():  # otherwise another thread may be in the same graph
            ctx.values = None
        saved = (values, None, values, ctx.moments, None)
        gradients = backward(plan, saved, (grad_output, grad_moments), None, (True, *[False] * 6))
        if settings.current.records is not None:
            _record("backward", plan, None, (None, None, None), None)
        return gradients[0], None


def _call(plan: StagePlan, direction: str, native: Callable[..., Any], *arguments: Any) -> Any:
    """Under a profiler, the call has a name, and `explain` learns its time."""
    if not _compat.profiler._is_profiler_enabled:
        return native(*arguments)
    start = time.perf_counter()
    result = _compat.profiled(f"mkldnn_bn::{plan.name}{direction}", native, *arguments)
    if (seconds := settings.current.seconds) is not None and (weight := plan.op.weight):
        seconds[plan.op.input.shape, weight.shape] += time.perf_counter() - start
    return result


def _located(parts: Sequence[Tensor], geometries: tuple[Geometry, ...]) -> list[Any]:
    """A concatenation, as the kernels take it."""
    return [(each.spec, conform(part, each)) for part, each in zip(parts, geometries, strict=True)]


def _fitting(input: Any, weight: Any, op: StageOp) -> tuple[Any, Any]:
    input = input if type(input) is list else conform(input, op.input)
    return input, op.weight and conform(weight, op.weight)


def forward(
    plan: StagePlan,
    input: Any,
    weight: Any,
    bias: Tensor | None,
    ending: Ending = PLAIN,
    norm: Any = None,
) -> tuple[Tensor, Tensor | None, Any]:
    op = plan.op
    result = _call(
        plan, "", plan.native.forward, input, weight, bias, ending.measure, norm, ending.slope
    )
    if result is None:  # a tensor does not lie as planned
        bias = conform_vector(bias, op.output.shape[1], torch.float32)
        fitting = (*_fitting(input, weight, op), bias)
        norm = norm and (*norm[:4], _fitting_gate(norm[4], op))
        result = _call(plan, "", plan.native.forward, *fitting, ending.measure, norm, ending.slope)
    return result  # type: ignore[no-any-return]


def backward(
    plan: StagePlan,
    saved: tuple[Any, ...],
    incoming: tuple[Tensor, Tensor | None],
    norm: _Norm | None,
    needs: Needs,
    slope: float | None = None,
) -> Any:
    """`saved` has the input, weight, output, moments and gate, and `incoming` the gradients of the
    output and the moments. `needs` and the result go as the leaves of `MkldnnBnStage`."""
    op = plan.op
    rest = (None, Closer.stage) if norm is None else (norm.state, norm.closer)
    gradients = _call(plan, "_backward", plan.native.backward, saved, incoming, *rest, needs, slope)
    if gradients is not None:
        return gradients
    # A tensor does not lie as planned.
    (input, weight, output, moments, gate), (grad_output, grad_moments) = saved, incoming
    output = None if output is None else conform(output, op.output)
    if grad_moments is not None:
        moments = conform_vector(moments, len(grad_moments), torch.float64)
        grad_moments = conform_vector(grad_moments, len(grad_moments), torch.float64)
    saved = (*_fitting(input, weight, op), output, moments, _fitting_gate(gate, op))
    incoming = (conform(grad_output, op.output), grad_moments)
    return _call(plan, "_backward", plan.native.backward, saved, incoming, *rest, needs, slope)


def _fitting_gate(gate: Tensor | None, op: StageOp) -> Tensor | None:
    return conform_vector(gate, op.input.shape[0] * op.input.shape[1], torch.float32)


def _forward_with_norm(
    plan: StagePlan, prologue: Prologue, weight: Any, bias: Tensor | None, ending: Ending
) -> tuple[Tensor, Tensor | None, tuple[Tensor | None, ...], _Norm]:
    operands, options, gate, parts, geometries = prologue
    located = _located(parts, geometries) if parts else None
    result = ranks = None
    leaves: tuple[Tensor | None, ...]
    if norm_plan := eager.plan_to_prepare_again(operands, options):
        call = (norm_plan.native, operands, options, None, gate)
        result = plan.native.forward(
            located or operands.input, weight, bias, ending.measure, call, ending.slope
        )
    if norm_plan is None or result is None:
        prepared = options.prepared or _norm.prepare(operands, options)
        operands, ranks = prepared.operands, prepared.ranks
        norm_plan = plans.with_activation(prepared.plan, options.activation)
        finished = (norm_plan.native, operands, options, prepared.state, gate)
        result = forward(plan, located or operands.input, weight, bias, ending, finished)
    output, moments, state = result
    assert state is not None
    if ranks is not None:
        leaves = (*shared.stand_in(operands, norm_plan, state, ranks), None, None)
        return output, moments, leaves, _Norm(norm_plan, state, Closer.ranks, None)
    produced = options.moments is not None and options.moments.requires_grad
    closer = Closer.producer if produced else Closer.stage
    leaves = (None if parts else operands.input, options.moments, operands.weight, operands.bias)
    return output, moments, leaves, _Norm(norm_plan, state, closer, operands.bias, geometries)


def _record(
    direction: str, plan: StagePlan, norm: _Norm | None, modules: tuple[object, ...], gate: object
) -> None:
    """`modules` are the layer before, the stage's own and the layer after."""
    if norm is not None:
        norm.plan.record(direction, norm.state, False, modules[0])
    input, records = plan.op.input, settings.current.records
    assert records is not None
    place = (plan.name, input.layout, input.shape)
    extras: dict[str, Any] = {
        "gated": gate is not None,
        "parts": len(norm.geometries) if norm else 0,
    }
    extras["kind"] = "convolution" if plan.op.weight else "pool"
    records.append(settings.Record(direction, *place, None, False, modules, **extras))


class MkldnnBnStage(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        ran: tuple[StagePlan, _Norm | None, float | None, Tensor, Tensor | None],
        input: Tensor | None,
        input_moments: Tensor | None,
        norm_weight: Tensor | None,
        norm_bias: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        gate: Tensor | None,
        *parts: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        ctx.plan, ctx.norm, ctx.slope, output, moments = ran
        # An output that was not measured may be changed in place, and backward does not read it.
        measured = None if moments is None else output
        trained = norm_weight if norm_weight is not None and norm_weight.requires_grad else None
        ctx.save_for_backward(input, weight, measured, gate, trained, *parts)
        # Not with those, which a saved-tensor hook may round.
        ctx.moments = None if moments is None else moments.detach()
        ctx.weight_place = (input is not None) + (input_moments is not None)
        ctx.weight_place += (norm_weight is not None) + (norm_bias is not None)
        ctx.set_materialize_grads(False)
        return output, moments

    @staticmethod
    @_compat.never_compiled
    def backward(ctx: Any, grad_output: Tensor | None, grad_moments: Tensor | None) -> Gradients:
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        plan, norm, needs = ctx.plan, ctx.norm, ctx.needs_input_grad[1:8]
        input, weight, output, gate, trained, *parts = ctx.saved_tensors
        moments = ctx.moments
        saved = (input, weight, output, moments, gate, trained, *parts)
        if needs[4] and not _compat.is_wanted(ctx, ctx.weight_place):
            needs = (*needs[:4], False, *needs[5:])
        if parts:
            needs = (any(ctx.needs_input_grad[8:]), *needs[1:])
        gradients: Any
        if torch.is_grad_enabled() or not is_eager_cpu(grad_output):
            gradients = _differentiable(
                plan.op, norm, ctx.slope, saved, (grad_output, grad_moments), needs
            )
        else:
            input = _located(parts, norm.geometries) if parts else input
            for part in parts if needs[1] else ():
                if part.grad_fn is not None:  # an MkldnnBnSnapshot, which runs after this
                    part.grad_fn.values = part.detach()
            given = ((input, weight, output, moments, gate), (grad_output, grad_moments))
            gradients = backward(plan, *given, norm, needs, ctx.slope)
            if settings.current.records is not None:
                _record("backward", plan, norm, (None, None, None), gate)
        if parts:
            return (None, None, *gradients[1:], *(gradients[0] or [None] * len(parts)))
        return (None, *gradients)


def _differentiable(
    op: StageOp,
    norm: _Norm | None,
    slope: float | None,
    saved: tuple[Any, ...],
    incoming: tuple[Tensor, Tensor | None],
    needs: Needs,
) -> tuple[Any, ...]:
    """Backward in torch's ops. It gives the input its whole gradient, and the moments none."""
    input, weight, output, moments, gate, norm_weight, *parts = saved
    grad_output, grad_moments = incoming
    input = torch.cat(parts, 1) if parts else input
    dy, activated = grad_output.float(), input
    if grad_moments is not None:
        shape = (-1, 2, dy.shape[1], *[1] * len(op.size))
        (mean, _), (by_mean, by_var) = (
            m[1:].view(shape).unbind(1) for m in (moments, grad_moments)
        )
        # The saved mean, with the derivatives of the output's.
        again = output.double().mean(tuple(range(2, output.dim())), keepdim=True)
        again = again if len(mean) > 1 else again.mean(0, keepdim=True)
        mean = mean + (again - again.detach())
        dy = dy + ((by_mean + 2 * by_var * (output - mean)) / moments[0]).float()
    if slope is not None:
        dy = torch.where(output <= 0, dy * slope if slope else 0, dy)
    if norm is not None:
        if norm.closer == Closer.ranks:
            shared.Ranks.check_first_order(grad_output)
        forward = higher_order.Forward(norm.plan, norm.state, Saved(input), norm_weight, norm.bias)
        activated = reference.forward(*higher_order.call_of(forward, input))[0]
    if gate is not None:
        gate = gate.reshape(*input.shape[:2], *[1] * len(op.size))
    scaled = activated.float() if gate is None else activated.float() * gate
    wanted = (any(needs[:4]) or needs[6], *needs[4:6])
    gradients = op.torch_backward(dy, scaled, weight, wanted)
    dx, dw, db = (each if need else None for each, need in zip(gradients, wanted, strict=True))
    if norm is None or dx is None:
        return dx, None, None, None, dw, db, None
    grad_gate = (dx * activated).sum_to_size(gate.shape).reshape(-1).float() if needs[6] else None
    dx = dx if gate is None else dx * gate
    dx, *parameters = higher_order.backward(forward, dx, (needs[0], *needs[2:4], False))[:3]
    shares = dx.split([each.shape[1] for each in parts], 1) if parts and dx is not None else dx
    return shares, None, *parameters, dw, db, grad_gate


_join = _compat.direct_apply(MkldnnBnStage)
_join_snapshot = _compat.direct_apply(MkldnnBnSnapshot)
