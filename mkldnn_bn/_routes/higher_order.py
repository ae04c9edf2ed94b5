"""The backward of a forward that ran on the kernels, in ops that can be differentiated again."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .. import _compat
from .._core import activations
from .._core.call import Gradients, Needs, Operands, Options, Saved
from .._native import plans
from ..layout import BlockedTensor, from_dense, to_dense
from . import reference


class Forward(NamedTuple):
    """What is left of the forward."""

    plan: plans.Plan
    step: plans.Step
    saved: Saved
    weight: Tensor | None
    bias: Tensor | None


def _as_it_was(parameter: Tensor | None, values: Tensor) -> Tensor | None:
    """The values that forward used, with the derivatives of `parameter`."""
    return None if parameter is None else values + (parameter - parameter.detach()).double()


def backward(forward: Forward, grad_output: Tensor, needs: Needs) -> Gradients:
    plan, step, saved = forward.plan, forward.step, forward.saved
    signature = plan.signature
    geometry, opaque = signature.geometry, saved.input.is_mkldnn

    def dense(tensor: Tensor) -> Tensor:
        if geometry.block and not opaque:
            return to_dense(BlockedTensor(tensor, geometry.shape))
        return tensor.to_dense() if opaque else tensor

    def like_input(tensor: Tensor) -> Tensor:
        if opaque:
            return tensor.to_mkldnn()
        return from_dense(tensor, geometry.block) if geometry.block else tensor

    with _compat.outside_transforms():
        mean, var = plans.table(step, "statistics")
        weight, bias = plans.table(step, "parameters")
    operands = Operands(
        dense(saved.input),
        _as_it_was(forward.weight, weight),
        _as_it_was(forward.bias, bias),
        None if saved.residual is None else dense(saved.residual),
        running_mean=mean,
        running_var=var,
    )
    options = Options(signature.source != "running", None, signature.eps, signature.activation)
    dy = dense(grad_output)
    if saved.mask is not None:
        # Only the kernels can read the mask: it is the residual's gradient for a gradient of ones.
        with torch.no_grad(), _compat.outside_transforms():
            ones = like_input(torch.ones(geometry.shape, dtype=geometry.dtype, device="cpu"))
            *_, passed = plans.backward(
                plan, step.backward, saved, ones, (False, False, False, True)
            )
            assert passed is not None
            blocked = dense(passed) == 0
        dy = torch.where(blocked, 0, dy)
        options = options._replace(activation=activations.NONE)
    dx, dw, db, dr = reference.backward(operands, options, dy, needs, signature.vector_dtype)
    return dx if dx is None else like_input(dx), dw, db, dr if dr is None else like_input(dr)
