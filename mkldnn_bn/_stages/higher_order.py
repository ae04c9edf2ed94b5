"""A stage's backward in torch's ops, which can be differentiated again, or batched."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core.activations import NONE, LeakyRelu, Relu
from .._core.call import Saved
from .._native import plans
from .._native.stages import Closer, Leaves, Results
from .._norm import higher_order, shared
from .interface import AppliedNorm, StageOp


def backward(
    op: StageOp,
    leaves: Leaves,
    results: Results,
    incoming: Results,
    needs: Leaves,
    norm: AppliedNorm | None,
    slope: float | None,
) -> Leaves:
    """It gives the input its whole gradient, and the moments none. The input of `leaves` may be a
    list of parts, and its gradient is then one too."""
    dy = _before_the_ending(results, incoming, slope)
    parts = leaves.input if type(leaves.input) is list else None
    input = activated = torch.cat(parts, 1) if parts else leaves.input
    if norm is not None:
        if norm.closer == Closer.ranks:
            shared.Ranks.check_first_order(incoming.output)
        # After a residual add, the stored sum tells where ReLU let a value through.
        plan = norm.plan if results.activated is None else plans.with_activation(norm.plan, NONE)
        forward = higher_order.Forward(
            plan, norm.state, Saved(input), leaves.norm_weight, norm.bias
        )
        formula = higher_order.formula_of(forward, input)
        if results.activated is not None:
            activated = results.activated
        elif needs.weight or needs.gate or op.input_gradient_reads_input:
            activated = formula.output()
        else:
            activated = input.detach()  # only its shape and its layout count
    gate = leaves.gate
    scaled = activated.float() if gate is None else activated.float() * gate
    of_norm = (needs.input, needs.norm_weight, needs.norm_bias, False)
    reaches_back = any(of_norm) or needs.moments or needs.gate or needs.residual
    wanted = (reaches_back, needs.weight, needs.bias)
    gradients = op.torch_backward(dy, scaled, leaves.weight, wanted)
    dx, dw, db = (each if need else None for each, need in zip(gradients, wanted, strict=True))
    found = Leaves(dx, weight=dw, bias=db)
    if norm is None or dx is None:
        return found
    if gate is not None:
        by_gate = (dx * activated).sum_to_size(gate.shape).float() if needs.gate else None
        dx, found = dx * gate, found._replace(gate=by_gate)
    if results.activated is not None:
        dx = dx if incoming.activated is None else dx + incoming.activated
        if norm.plan.signature.activation != NONE:
            dx = Relu.gradient(activated.float(), dx, 0)
        found = found._replace(residual=dx if needs.residual else None)
    shares: Any
    shares, by_weight, by_bias = formula.gradients(dx, of_norm, plan.signature.vector_dtype)[:3]
    if shares is not None:
        shares = higher_order.laid_out(shares, plan.signature)
        shares = shares.split([each.shape[1] for each in parts], 1) if parts else shares
    return found._replace(input=shares, norm_weight=by_weight, norm_bias=by_bias)


def _before_the_ending(results: Results, incoming: Results, slope: float | None) -> Tensor:
    """The gradient of the op's own output, with what reaches that through the moments."""
    output, dy = results.output, incoming.output.float()
    if incoming.moments is not None:
        shape = (-1, 2, dy.shape[1], *[1] * (dy.dim() - 2))
        (mean, _), (by_mean, by_var) = (
            each.moments[1:].view(shape).unbind(1) for each in (results, incoming)
        )
        # The saved mean, with the derivatives of the output's.
        again = output.double().mean(tuple(range(2, output.dim())), keepdim=True)
        again = again if len(mean) > 1 else again.mean(0, keepdim=True)
        mean = mean + (again - again.detach())
        dy = dy + ((by_mean + 2 * by_var * (output - mean)) / results.moments[0]).float()
    ending = LeakyRelu if slope else Relu
    return dy if slope is None else ending.gradient(output.float(), dy, slope)
