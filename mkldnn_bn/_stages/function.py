"""Runs a stage, with the norm before it, and joins it to autograd's graph.

The norm has no node of its own. Its input's gradient has two parts: one that is direct, and one
that goes through the batch's statistics. If a stage measured that input, the second part travels
as the gradient of the moments, and that stage adds it as it reads the first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat, _norm
from .._core import settings
from .._core.activations import NONE
from .._core.call import Gradients, Operands, Options
from .._native import plans
from .._native.geometry import Geometry
from .._native.stages import PLAIN, Closer, Ending, Leaves, Results
from .._norm import shared
from ..layout import is_eager_cpu
from . import higher_order
from .interface import AppliedNorm, StagePlan

_LEAVES = len(Leaves._fields)


class Prologue(NamedTuple):
    """The call of the norm before a stage, which has no slope, and can be prepared."""

    operands: Operands
    options: Options
    gate: Tensor | None = None  # scales the activation's output: [batch * channels]
    residual: Tensor | None = None  # is added before the activation, which is ReLU or none
    # If the input is a concatenation, the call's own only stands in for these, and is not read.
    parts: tuple[Tensor, ...] = ()
    geometries: tuple[Geometry, ...] = ()  # of the parts


def run(plan: StagePlan, module: Any, source: Tensor | Prologue, ending: Ending = PLAIN) -> Results:
    """If there are moments, only the layer that they are for may see the output."""
    weight, bias = _parameters(plan, module)
    parts: tuple[Tensor, ...] = ()
    norm = before = None
    if isinstance(source, Prologue):
        leaves, norm = _apply(source, weight, bias)
        parts, before = source.parts, source.options.layer
    else:
        copies = plan.op.saves_a_copy and torch.is_grad_enabled()
        leaves = Leaves(source.clone() if copies else source, weight=weight, bias=bias)
    results = plan.forward(_in_parts(leaves, parts, norm), norm, ending, module or before)
    if settings.current.records is not None:
        after = getattr(ending.reader, "stock_layer", ending.reader)
        plan.record("forward", leaves, norm, (before, module, after))
    if torch.is_grad_enabled():
        for leaf in (*leaves, *parts):
            if leaf is not None and leaf.requires_grad:
                return Results._make(_join((plan, norm, ending, results), *leaves, *parts))
    return results


def _parameters(plan: StagePlan, module: Any) -> tuple[Tensor | None, Tensor | None]:
    if plan.op.weight is None:
        return None, None
    weight, bias = _compat.weight_and_bias(module)
    if weight.dtype != torch.float32:
        return weight.float(), None if bias is None else bias.float()
    if plan.op.input.dtype != torch.float32 and torch.is_grad_enabled():
        return weight.clone(), bias  # autocast saves a copy, so later code may change the weight
    return weight, bias


def _apply(prologue: Prologue, weight: Any, bias: Any) -> tuple[Leaves, AppliedNorm]:
    """Deals with the norm's statistics, unless that has been done."""
    operands, options, gate, residual, parts, geometries = prologue
    prepared = options.prepared or _norm.prepare(operands, options)
    operands, plan, state = prepared.operands, prepared.plan, prepared.state
    if plan.signature.activation != options.activation:
        plan = plans.with_activation(plan, options.activation)
        state = plans.NormState(plan.native, state)
    if prepared.ranks is not None:
        stand_ins = shared.stand_in(operands, plan, state, prepared.ranks)
        leaves = Leaves(*stand_ins, weight=weight, bias=bias, gate=gate)
        return leaves, AppliedNorm(plan, state, Closer.ranks)
    input, moments = None if parts else operands.input, options.moments
    leaves = Leaves(input, moments, operands.weight, operands.bias, weight, bias, gate, residual)
    closer = Closer.producer if moments is not None and moments.requires_grad else Closer.stage
    return leaves, AppliedNorm(plan, state, closer, operands.bias, geometries)


def _in_parts(leaves: Leaves, parts: Sequence[Tensor], norm: Any) -> Leaves:
    """The kernels take a concatenation as a list of its parts, each with how it must lie."""
    if not parts:
        return leaves
    specs = [each.spec for each in norm.geometries]
    return leaves._replace(input=list(zip(specs, parts, strict=True)))


def _laid_out_as_in_stock(found: Leaves, incoming: Results, norm: Any) -> Leaves:
    """Without a ReLU, stock hands the shortcut's gradient on in whatever layout it came."""
    shortcut = incoming.activated
    if found.residual is None or shortcut is None or shortcut.stride() == found.residual.stride():
        return found
    if norm.plan.signature.activation != NONE:
        return found
    return found._replace(residual=torch.empty_like(shortcut).copy_(found.residual))


def _requires_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


class MkldnnBnStage(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ran: tuple[StagePlan, AppliedNorm | None, Ending, Results], *tensors: Any
    ) -> tuple[Any, ...]:
        """`tensors` are the leaves, and then the parts of a concatenation."""
        ctx.plan, ctx.norm, ending, (output, moments, activated) = ran
        leaves = Leaves._make(tensors[:_LEAVES])
        ctx.save_for_backward(
            leaves.input,
            leaves.norm_weight if _requires_grad(leaves.norm_weight) else None,
            leaves.weight,
            leaves.gate,
            # An output that was not measured may be changed in place, and backward needs none.
            None if moments is None else output,
            activated,
            *tensors[_LEAVES:],
        )
        # Not with those, which a saved-tensor hook may round.
        ctx.moments = None if moments is None else moments.detach()
        ctx.slope = ending.slope
        before_weight = (leaves.input, leaves.moments, leaves.norm_weight, leaves.norm_bias)
        ctx.weight_place = len([each for each in before_weight if each is not None])
        if activated is not None and not any(
            map(_requires_grad, (*before_weight, leaves.residual))
        ):
            ctx.mark_non_differentiable(activated)
        ctx.set_materialize_grads(False)
        return output, moments, activated

    @staticmethod
    @_compat.never_compiled
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        plan, norm, incoming = ctx.plan, ctx.norm, Results._make(gradients)
        first = incoming.activated if incoming.output is None else incoming.output
        if first is None:
            return (None,) * len(ctx.needs_input_grad)
        input, norm_weight, weight, gate, output, activated, *parts = ctx.saved_tensors
        leaves = Leaves(input, None, norm_weight, None, weight, None, gate)
        results = Results(output, ctx.moments, activated)
        needs = Leaves._make(ctx.needs_input_grad[1 : 1 + _LEAVES])
        if incoming.output is None:  # only the shortcut leads to the loss
            incoming = incoming._replace(output=plan.op.output.spec.make().zero_())
            needs = needs._replace(weight=False, bias=False)
        elif needs.weight and not _compat.is_wanted(ctx, ctx.weight_place):
            of_bias = needs.bias and _compat.is_wanted(ctx, ctx.weight_place + 1)
            needs = needs._replace(weight=False, bias=of_bias)
        if parts:
            needs = needs._replace(input=any(ctx.needs_input_grad[1 + _LEAVES :]))
        if torch.is_grad_enabled() or not is_eager_cpu(first):
            leaves = leaves._replace(input=list(parts)) if parts else leaves
            found = higher_order.backward(
                plan.op, leaves, results, incoming, needs, norm, ctx.slope
            )
        else:
            for part in parts if needs.moments else ():
                if part.grad_fn is not None:  # an MkldnnBnSnapshot, which runs after this
                    part.grad_fn.values = part.detach()
            given = _in_parts(leaves, parts, norm)
            found = plan.backward(given, results, incoming, needs, norm, ctx.slope)
            if settings.current.records is not None:
                plan.record("backward", leaves._replace(residual=activated), norm)
            found = _laid_out_as_in_stock(found, incoming, norm)
        if parts:
            return (None, *found._replace(input=None), *(found.input or [None] * len(parts)))
        return (None, *found)


_join = _compat.direct_apply(MkldnnBnStage)
