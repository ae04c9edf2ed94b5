"""Runs a stage, with the norm before it, and joins it to autograd's graph.

The norm has no node of its own. Its input's gradient has two parts: one that is direct, and one
that goes through the batch's statistics. If a stage measured that input, the second part travels
as the gradient of the moments, and that stage adds it as it reads the first.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat, _norm
from .._core import settings
from .._core.call import Gradients, Needs, Operands, Options, Saved
from .._native import plans
from .._native.memory import conform, conform_vector
from .._native.stages import Closer
from .._norm import eager, higher_order, reference, shared
from ..layout import is_eager_cpu
from .interface import Plan, StageOp

# The call of the norm before a stage, which has no residual or slope, and can be prepared.
Prologue = tuple[Operands, Options]


class _Norm(NamedTuple):
    """What backward needs of a prologue."""

    plan: plans.Plan
    state: plans.NormState
    closer: Closer  # who adds the second part of the input's gradient
    bias: Tensor | None  # for higher derivatives


def run(
    plan: Plan, module: Any, source: Tensor | Prologue, reader: object, measure: int
) -> tuple[Tensor, Tensor | None]:
    """The output and, with `measure`, its moments. Then only the layer `reader` may see either."""
    weight, bias = _compat.weight_and_bias(module) if plan.op.weight else (None, None)
    if weight is not None and weight.dtype != torch.float32:
        weight, bias = weight.float(), None if bias is None else bias.float()
    leaves: tuple[Tensor | None, ...]
    if isinstance(source, Tensor):
        output, moments, _ = _forward(plan, source, weight, bias, measure, None)
        leaves, norm, before = (source, None, None, None), None, None
    else:
        output, moments, leaves, norm = _forward_with_norm(plan, source, weight, bias, measure)
        before = source[1].layer
    if settings.current.records is not None:
        _record("forward", plan, norm, (before, module, getattr(reader, "stock_layer", reader)))
    if torch.is_grad_enabled():
        for leaf in (weight, bias, *leaves):
            if leaf is not None and leaf.requires_grad:
                return _join(*leaves, weight, bias, (plan, norm, output, moments))  # type: ignore[no-any-return]
    return output, moments


def copy(plan: Plan, input: Tensor, measure: int) -> tuple[Tensor, Tensor | None]:
    """Runs a plan that only changes the layout. Nothing is saved, and the moments are constants."""
    output, moments, _ = _forward(plan, input, None, None, measure, None)
    return MkldnnBnCopy.apply(input, [output]), moments


class MkldnnBnCopy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, outputs: list[Tensor]) -> Tensor:
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return gradient, None


def _forward(
    plan: Plan, input: Tensor, weight: Any, bias: Tensor | None, measure: int, norm: Any
) -> tuple[Tensor, Tensor | None, Any]:
    name, op = f"mkldnn_bn::{plan.backend.NAME}", plan.op
    result = _compat.profiled(name, plan.native.forward, input, weight, bias, measure, norm)
    if result is None:  # a tensor does not lie as planned
        bias = conform_vector(bias, op.output.shape[1], torch.float32)
        fitting = (conform(input, op.input), op.weight and conform(weight, op.weight), bias)
        result = _compat.profiled(name, plan.native.forward, *fitting, measure, norm)
    return result  # type: ignore[no-any-return]


def _forward_with_norm(
    plan: Plan, prologue: Prologue, weight: Any, bias: Tensor | None, measure: int
) -> tuple[Tensor, Tensor | None, tuple[Tensor | None, ...], _Norm]:
    operands, options = prologue
    result = ranks = None
    leaves: tuple[Tensor | None, ...]
    if norm_plan := eager.plan_to_prepare_again(operands, options):
        call = (norm_plan.native, operands, options, None)
        result = plan.native.forward(operands.input, weight, bias, measure, call)
    if norm_plan is None or result is None:
        prepared = options.prepared or _norm.prepare(operands, options)
        operands, ranks = prepared.operands, prepared.ranks
        norm_plan = plans.with_activation(prepared.plan, options.activation)
        finished = (norm_plan.native, operands, options, prepared.state)
        result = _forward(plan, operands.input, weight, bias, measure, finished)
    output, moments, state = result
    assert state is not None
    if ranks is not None:
        leaves = (*shared.stand_in(operands, norm_plan, state, ranks), None, None)
        return output, moments, leaves, _Norm(norm_plan, state, Closer.ranks, None)
    produced = options.moments is not None and options.moments.requires_grad
    closer = Closer.producer if produced else Closer.stage
    leaves = (operands.input, options.moments, operands.weight, operands.bias)
    return output, moments, leaves, _Norm(norm_plan, state, closer, operands.bias)


def _record(direction: str, plan: Plan, norm: _Norm | None, modules: tuple[object, ...]) -> None:
    """`modules` are the layer before, the stage's own and the layer after."""
    if norm is not None:
        norm.plan.record(direction, norm.state, False, modules[0])
    input, records = plan.op.input, settings.current.records
    assert records is not None
    place = (plan.backend.NAME, input.layout, input.shape)
    records.append(settings.Record(direction, *place, None, False, modules))


class MkldnnBnStage(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        input_moments: Tensor | None,
        norm_weight: Tensor | None,
        norm_bias: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        ran: tuple[Plan, _Norm | None, Tensor, Tensor | None],
    ) -> tuple[Tensor, Tensor | None]:
        ctx.plan, ctx.norm, output, moments = ran
        # An output that was not measured may be changed in place, and backward does not read it.
        measured = None if moments is None else output
        trained = norm_weight is not None and norm_weight.requires_grad
        ctx.save_for_backward(input, weight, measured, moments, norm_weight if trained else None)
        ctx.set_materialize_grads(False)
        return output, moments

    @staticmethod
    @_compat.never_compiled
    def backward(ctx: Any, grad_output: Tensor | None, grad_moments: Tensor | None) -> Gradients:
        if grad_output is None:
            return (None,) * 7
        plan, norm, needs = ctx.plan, ctx.norm, ctx.needs_input_grad[:6]
        saved, incoming = ctx.saved_tensors, (grad_output, grad_moments)
        if torch.is_grad_enabled() or not is_eager_cpu(grad_output):
            return (*_differentiable(plan.op, norm, saved, *incoming, needs), None)
        name, op = f"mkldnn_bn::{plan.backend.NAME}_backward", plan.op
        rest = (None, Closer.stage, needs) if norm is None else (norm.state, norm.closer, needs)
        gradients = _compat.profiled(name, plan.native.backward, saved[:4], incoming, *rest)
        if gradients is None:  # a tensor does not lie as planned
            input, weight, output, moments, _ = saved
            output = None if grad_moments is None else conform(output, op.output)
            if grad_moments is not None:
                moments = conform_vector(moments, len(grad_moments), torch.float64)
            fitting = (
                conform(input, op.input),
                op.weight and conform(weight, op.weight),
                output,
                moments,
            )
            incoming = (conform(grad_output, op.output), grad_moments)
            gradients = _compat.profiled(name, plan.native.backward, fitting, incoming, *rest)
        if settings.current.records is not None:
            _record("backward", plan, norm, (None, None, None))
        return (*gradients, None)


def _differentiable(
    op: StageOp,
    norm: _Norm | None,
    saved: tuple[Any, ...],
    grad_output: Tensor,
    grad_moments: Tensor | None,
    needs: Needs,
) -> Gradients:
    """Backward in torch's ops. It gives the input its whole gradient, and the moments none."""
    input, weight, output, moments, norm_weight = saved
    dy, activated = grad_output.float(), input
    if grad_moments is not None:
        shape = (-1, 2, dy.shape[1], *[1] * len(op.size))
        (mean, _), (by_mean, by_var) = (
            m[1:].view(shape).unbind(1) for m in (moments, grad_moments)
        )
        dy = dy + ((by_mean + 2 * by_var * (output - mean)) / moments[0]).float()
    if norm is not None:
        if norm.closer == Closer.ranks:
            shared.Ranks.check_first_order(grad_output)
        forward = higher_order.Forward(norm.plan, norm.state, Saved(input), norm_weight, norm.bias)
        activated = reference.forward(*higher_order.call_of(forward, input))[0]
    wanted = (any(needs[:4]), *needs[4:])
    gradients = op.torch_backward(dy, activated.float(), weight, wanted)
    dx, dw, db = (each if need else None for each, need in zip(gradients, wanted, strict=True))
    if norm is None or dx is None:
        return dx, None, None, None, dw, db
    dx, *parameters = higher_order.backward(forward, dx, (needs[0], *needs[2:4], False))[:3]
    return dx, None, *parameters, dw, db


_join = _compat.direct_apply(MkldnnBnStage)
