"""Copies that measure their tensor on the way, and save nothing for backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._core import settings
from .._core.call import Gradients
from .._native.stages import Leaves, Results
from .interface import StagePlan


def _copy(plan: StagePlan, input: Tensor, measure: int) -> Results:
    results = Results._make(plan.native.forward(Leaves(input), measure))
    if (verifier := settings.current.verifier) is not None:
        verifier.stage_forward(plan, Leaves(input), None, None, results, None)
    return results


def transposed(plan: StagePlan, input: Tensor, measure: int) -> tuple[Tensor, Tensor | None]:
    """A copy in another layout. Its moments are constants."""
    results = _copy(plan, input, measure)
    return _join(input, (plan, results._replace(moments=None)))[0], results.moments


def take(plan: StagePlan, input: Tensor, measure: int) -> tuple[Tensor, Tensor]:
    """A copy and its moments, for any number of stages to read as a part of a concatenation."""
    results = _copy(plan, input, measure)
    if settings.current.records is not None:
        plan.record("forward", Leaves())
    return _join(input, (plan, results))  # type: ignore[no-any-return]


class MkldnnBnSnapshot(torch.autograd.Function):
    """Stock's readers share no node, so each may have a backward pass of its own, and the first
    would free what this one saved. It therefore saves nothing, and a reader lends it the values."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, ran: tuple[StagePlan, Results]) -> tuple[Any, Any]:
        ctx.plan, (output, moments, _) = ran
        ctx.moments = None if moments is None else moments.detach()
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
        results, incoming = Results(values, ctx.moments), Results(grad_output, grad_moments)
        gradients = plan.backward(Leaves(values), results, incoming, Leaves(input=True))
        if settings.current.records is not None:
            plan.record("backward", Leaves())
        return gradients.input, None


_join = _compat.direct_apply(MkldnnBnSnapshot)
