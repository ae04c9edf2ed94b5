"""Runs a stage, with the norm before it, as one call of a run.

The norm has no node of its own. Its input's gradient has two parts: one that is direct, and one
that goes through the batch's statistics. If a stage measured that input, the second part travels
as the gradient of the moments, and that stage adds it as it reads the first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from .._core import settings
from .._core.activations import NONE, Activation
from .._core.call import NO_MOMENTS
from .._native import plans
from .._native.geometry import Geometry
from .._native.plans import Run
from .._native.stages import Closer, Leaves, Results
from .._norm import shared
from .._norm.eager import PreparedNorm
from ..layout import is_eager_cpu
from . import higher_order
from .interface import AppliedNorm, StagePlan

_LEAVES = len(Leaves._fields)
_PRODUCER, _STAGE = Closer.producer, Closer.stage


class Prologue(NamedTuple):
    """The call of the norm before a stage, which has no slope. Its statistics are dealt with."""

    prepared: PreparedNorm
    activation: Activation
    moments: Tensor | None  # of its input
    gate: Tensor | None = None  # scales the activation's output, by sample and channel
    residual: Tensor | None = None  # is added before the activation, which is ReLU or none
    # If the input is a concatenation, the call's own only stands in for these, and is not read.
    parts: tuple[Tensor, ...] = ()
    geometries: tuple[Geometry, ...] = ()  # of the parts


def run(
    run: Run,
    plan: StagePlan,
    module: Any,
    source: Any,
    measure: int = NO_MOMENTS,
    slope: float | None = None,
    reader: object = None,
) -> Sequence[Any]:
    """`source` is a tensor or a `Prologue`. Returns the fields of `Results`.

    Only the layer `reader` may see an output that is measured for it. `slope` is that of a ReLU or
    a leaky one between the two.
    """
    op, weight, bias, norm = plan.op, None, None, None
    if op.weight is not None:
        weight, bias = _compat.weight_and_bias(module)
        if weight.dtype is not (dtype := op.input.dtype):  # as autocast does
            weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    if type(source) is Prologue:
        leaves, norm = _apply(source, weight, bias)
    else:
        if op.saves_a_copy and torch.is_grad_enabled():
            run.close()
            source = source.clone()
        leaves = (source, None, None, None, weight, bias, None, None)
    results = plan.native.forward_in(run, StageCall, plan, leaves, norm, measure, slope)
    watchers = settings.current
    if watchers.records is not None or watchers.verifier is not None:
        named, before = Leaves._make(leaves), norm and source.prepared.options.layer
        if watchers.verifier is not None:
            run.flush()
            found = Results._make(results)
            watchers.verifier.stage_forward(plan, named, norm, slope, found, module or before)
        if watchers.records is not None:
            after = getattr(reader, "stock_layer", reader)
            plan.record("forward", named, norm, (before, module, after))
    return results


def _apply(prologue: Prologue, weight: Any, bias: Any) -> tuple[tuple[Any, ...], AppliedNorm]:
    """The fields of `Leaves`, and the norm."""
    (operands, _, plan, state, ranks), activation, moments, gate, residual, parts, geometries = (
        prologue
    )
    plan = plans.with_activation(plan, activation)
    if ranks is not None:
        stand_ins = shared.stand_in(operands, plan, plans.NormState(plan.native, state), ranks)
        leaves = Leaves(*stand_ins, weight=weight, bias=bias, gate=gate)
        return leaves, AppliedNorm(plan, state, Closer.ranks)
    input = _in_parts(parts, geometries) if parts else operands.input
    closer = _PRODUCER if moments is not None and moments.requires_grad else _STAGE
    norm = AppliedNorm(plan, state, closer, operands.bias, geometries)
    return (input, moments, operands.weight, operands.bias, weight, bias, gate, residual), norm


def _in_parts(parts: Sequence[Tensor], geometries: Sequence[Geometry]) -> list[Any]:
    """The kernels take a concatenation as a list of its parts, each with how it must lie."""
    return list(zip([each.spec for each in geometries], parts, strict=True))


def _laid_out_as_in_stock(found: Leaves, incoming: Results, norm: Any) -> Leaves:
    """Without a ReLU, stock hands the shortcut's gradient on in whatever layout it came."""
    shortcut = incoming.activated
    if found.residual is None or shortcut is None or shortcut.stride() == found.residual.stride():
        return found
    if norm.plan.signature.activation != NONE:
        return found
    return found._replace(residual=torch.empty_like(shortcut).copy_(found.residual))


class StageCall(NamedTuple):
    """A call of a run, for a backward that is unusual or watched. After its leaves come the parts
    of a concatenation."""

    plan: StagePlan
    norm: AppliedNorm | None
    slope: float | None
    moments: Tensor | None

    def backward(self, saved: Sequence[Any], incoming: Any, needs: Any) -> Sequence[Any]:
        (plan, norm, slope, moments), (dy, _, shortcut) = self, incoming
        input, norm_weight, weight, gate, output, activated, *parts = saved
        if dy is None and shortcut is None:
            return ()
        leaves = Leaves(input, norm_weight=norm_weight, weight=weight, gate=gate)
        results, incoming = Results(output, moments, activated), Results(*incoming)
        needs = Leaves(any(needs[_LEAVES:]) if parts else needs[0], *needs[1:_LEAVES])
        if dy is None:  # only the shortcut leads to the loss
            incoming = incoming._replace(output=plan.op.output.spec.make().zero_())
            needs = needs._replace(weight=False, bias=False)
        if torch.is_grad_enabled() or not is_eager_cpu(shortcut if dy is None else dy):
            leaves = leaves._replace(input=parts) if parts else leaves
            found = higher_order.backward(plan.op, leaves, results, incoming, needs, norm, slope)
        else:
            for part in parts if needs.moments else ():
                if part.grad_fn is not None:  # an MkldnnBnSnapshot, which runs after this
                    part.grad_fn.values = part.detach()
            given = (
                leaves._replace(input=_in_parts(parts, norm.geometries))
                if norm and parts
                else leaves
            )
            found = plan.backward(given, results, incoming, needs, norm, slope)
            if settings.current.records is not None:
                plan.record("backward", leaves._replace(residual=results.activated), norm)
            found = _laid_out_as_in_stock(found, incoming, norm)
        return (*found._replace(input=None), *(found.input or ())) if parts else found
