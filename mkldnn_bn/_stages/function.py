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
from .._core.call import Gradients
from .._native import plans
from .._native.geometry import Geometry
from .._native.stages import PLAIN, Closer, Ending, Leaves, Results
from .._norm import shared
from .._norm.eager import PreparedNorm
from .._runs import Run, needs_graph
from ..layout import is_eager_cpu
from . import higher_order
from .interface import AppliedNorm, StagePlan

_LEAVES = len(Leaves._fields)
_PARAMETERS = (Leaves._fields.index("weight"), Leaves._fields.index("bias"))


class Prologue(NamedTuple):
    """The call of the norm before a stage, which has no slope. Its statistics are dealt with."""

    prepared: PreparedNorm
    activation: Activation
    moments: Tensor | None  # of its input
    gate: Tensor | None = None  # scales the activation's output: [batch * channels]
    residual: Tensor | None = None  # is added before the activation, which is ReLU or none
    # If the input is a concatenation, the call's own only stands in for these, and is not read.
    parts: tuple[Tensor, ...] = ()
    geometries: tuple[Geometry, ...] = ()  # of the parts


def run(
    run: Run, plan: StagePlan, module: Any, source: Tensor | Prologue, ending: Ending = PLAIN
) -> Results:
    """If there are moments, only the layer that they are for may see the output."""
    weight, bias = _parameters(plan, module)
    parts: tuple[Tensor, ...] = ()
    norm = before = None
    if isinstance(source, Prologue):
        leaves, norm = _apply(source, weight, bias)
        parts, before = source.parts, source.prepared.options.layer
    else:
        if plan.op.saves_a_copy and torch.is_grad_enabled():
            run.close()
            source = source.clone()
        leaves = Leaves(source, None, None, None, weight, bias)
    given = _in_parts(leaves, parts, norm) if parts else leaves
    results = plan.forward(given, norm, ending, module or before, run.open())
    if settings.current.records is not None:
        after = getattr(ending.reader, "stock_layer", ending.reader)
        plan.record("forward", leaves, norm, (before, module, after))
    if not needs_graph((*leaves, *parts)):
        run.flush()  # so that its input is not kept
        return results
    _add(run, StageCall(plan, norm, ending.slope, None), leaves, parts, results)
    if norm is None and leaves.input.is_inference():
        run.close()  # autograd then refuses it before any later layer updates its statistics
    return results


def _add(
    run: Run, call: StageCall, leaves: Leaves, parts: tuple[Tensor, ...], results: Results
) -> None:
    (input, _, norm_weight, _, weight, _, gate, residual), (output, moments, kept) = leaves, results
    norm_weight = norm_weight if norm_weight is not None and norm_weight.requires_grad else None
    # An output that was not measured may be changed in place, and backward needs none.
    saved = (input, norm_weight, weight, gate, None if moments is None else output, kept, *parts)
    if moments is not None:  # which are not saved with those, since a hook may round them
        call = StageCall(*call[:3], moments.detach())
    if kept is not None and not needs_graph((*leaves[:4], residual)):
        kept = None
    run.add(call, (*leaves, *parts), (output, moments, kept), saved, _PARAMETERS)


def _parameters(plan: StagePlan, module: Any) -> tuple[Tensor | None, Tensor | None]:
    if plan.op.weight is None:
        return None, None
    weight, bias = _compat.weight_and_bias(module)
    if weight.dtype is (dtype := plan.op.input.dtype):
        return weight, bias
    return weight.to(dtype), None if bias is None else bias.to(dtype)  # as autocast does


def _apply(prologue: Prologue, weight: Any, bias: Any) -> tuple[Leaves, AppliedNorm]:
    (operands, _, plan, state, ranks), activation, moments, gate, residual, parts, geometries = (
        prologue
    )
    if plan.signature.activation != activation:
        plan = plans.with_activation(plan, activation)
    if ranks is not None:
        stand_ins = shared.stand_in(operands, plan, plans.NormState(plan.native, state), ranks)
        leaves = Leaves(*stand_ins, weight=weight, bias=bias, gate=gate)
        return leaves, AppliedNorm(plan, state, Closer.ranks)
    input = None if parts else operands.input
    leaves = Leaves(input, moments, operands.weight, operands.bias, weight, bias, gate, residual)
    closer = Closer.producer if moments is not None and moments.requires_grad else Closer.stage
    return leaves, AppliedNorm(plan, state, closer, operands.bias, geometries)


def _in_parts(leaves: Leaves, parts: Sequence[Tensor], norm: Any) -> Leaves:
    """The kernels take a concatenation as a list of its parts, each with how it must lie."""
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


class StageCall(NamedTuple):
    """What is left of a call for its backward. After its leaves come a concatenation's parts."""

    plan: StagePlan
    norm: AppliedNorm | None
    slope: float | None
    moments: Tensor | None

    @property
    def nbytes(self) -> int:
        return self.plan.op.input.nbytes

    def _unpacked(self, saved: list[Any]) -> tuple[Any, Any, list[Any]]:
        input, norm_weight, weight, gate, output, activated, *parts = saved
        leaves = (input, None, norm_weight, None, weight, None, gate, None)
        return leaves, (output, self.moments, activated), parts

    def enqueue_backward(
        self, saved: list[Any], incoming: Any, needs: Any, queue: plans.Queue
    ) -> Gradients | None:
        (plan, norm, slope, _), (dy, _, shortcut) = self, incoming
        leaves, results, parts = self._unpacked(saved)
        if (
            dy is None
            or parts
            or not (shortcut is None or shortcut.stride() == plan.op.input.strides)
        ):
            return None
        return plan.native.backward(leaves, results, incoming, needs, norm, slope, queue)

    def backward(self, saved: list[Any], incoming: Any, needs: Any) -> Sequence[Any]:
        (plan, norm, slope, _), (dy, _, shortcut) = self, incoming
        leaves, results, parts = self._unpacked(saved)
        if dy is None and shortcut is None:
            return ()
        leaves, results, incoming = Leaves(*leaves), Results(*results), Results(*incoming)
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
            given = _in_parts(leaves, parts, norm) if parts else leaves
            found = plan.backward(given, results, incoming, needs, norm, slope)
            if settings.current.records is not None:
                plan.record("backward", leaves._replace(residual=results.activated), norm)
            found = _laid_out_as_in_stock(found, incoming, norm)
        return (*found._replace(input=None), *(found.input or ())) if parts else found
