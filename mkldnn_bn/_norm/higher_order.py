"""The backward of a forward that ran on the kernels, in ops that can be differentiated again."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .. import _compat
from .._core import activations
from .._core.call import Gradients, Needs, Operands, Options, Saved
from .._native import plans
from .._native.geometry import Geometry
from ..layout import BlockedTensor, from_dense, to_dense
from . import reference


class Forward(NamedTuple):
    """What is left of the forward."""

    plan: plans.Plan
    state: plans.NormState
    saved: Saved
    weight: Tensor | None
    bias: Tensor | None
    slope: Tensor | None = None
    mask: Tensor | None = None


def _as_it_was(parameter: Tensor | None, values: Tensor) -> Tensor:
    """The values that forward used, with the derivatives of `parameter` if there is one."""
    return values if parameter is None else values + (parameter - parameter.detach()).double()


def formula_of(
    forward: Forward, input: Tensor, residual: Tensor | None = None
) -> reference.Formula:
    """The call that forward was, on dense tensors."""
    signature = forward.plan.signature
    with _compat.outside_transforms():
        statistics = plans.table(forward.state, "statistics")
        mean, var = statistics[:2]
        weight, bias = plans.table(forward.state, "parameters")
        slopes, _ = plans.table(forward.state, "slopes")
    operands = Operands(
        input,
        _as_it_was(forward.weight, weight),
        _as_it_was(forward.bias, bias),
        residual,
        running_mean=mean,
        running_var=var,
        slope=None if forward.slope is None else _as_it_was(forward.slope, slopes),
        mask=forward.mask,
    )
    training = signature.source != "running"
    options = Options(
        training, None, signature.eps, signature.activation, reduction=signature.reduction
    )
    return reference.Formula(operands, options, statistics)


def laid_out(gradient: Tensor, signature: plans.Signature) -> Tensor:
    """As in stock: like the input, except that group norm's follows the output's gradient."""
    if signature.reduction.samples == 1 and not signature.reduction.averaged:
        return gradient
    if signature.geometry.layout == "channels_last":  # `vmap` does not know that memory format
        return gradient.movedim(1, -1).contiguous().movedim(-1, 1)
    return gradient.contiguous()


def dense(tensor: Tensor, geometry: Geometry) -> Tensor:
    """One of a call's tensors, which may be blocked or opaque."""
    if tensor.is_mkldnn:
        return tensor.to_dense()
    return to_dense(BlockedTensor(tensor, geometry.shape)) if geometry.block else tensor


def _like_input(tensor: Tensor, forward: Forward) -> Tensor:
    if plans.is_opaque(forward.saved.input):
        return tensor.to_mkldnn()
    signature = forward.plan.signature
    block = signature.geometry.block
    return from_dense(tensor, block) if block else laid_out(tensor, signature)


def passed_relu(forward: Forward) -> Tensor:
    """Only the kernels can read ReLU's bits: they are the residual's gradient if dy is all ones."""
    plan, state, saved, *_ = forward
    geometry = plan.signature.geometry
    with torch.no_grad(), _compat.outside_transforms():
        ones = _like_input(torch.ones(geometry.shape, dtype=geometry.dtype, device="cpu"), forward)
        *_, passed = plans.backward(plan, state.backward, saved, ones, (False, False, False, True))
        assert passed is not None
        return dense(passed, geometry) != 0


def backward(forward: Forward, grad_output: Tensor, needs: Needs) -> Gradients:
    """The gradients of the input, weight, bias, residual and slope."""
    plan, saved, geometry = forward.plan, forward.saved, forward.plan.signature.geometry
    dy = dense(grad_output, geometry)
    input, residual = (None if each is None else dense(each, geometry) for each in saved[:2])
    input = torch.zeros(geometry.shape, device="cpu").to(dy.dtype) if input is None else input
    if saved.relu_bits is not None:
        dy = torch.where(passed_relu(forward), dy, 0)
        forward = forward._replace(plan=plans.with_activation(plan, activations.NONE))
    formula = formula_of(forward, input, residual)
    dx, dw, db, dr = formula.gradients(dy, needs, plan.signature.vector_dtype)
    ds = None
    if forward.slope is not None:
        ds = formula.slope_gradient(dy)
        ds = (ds if forward.slope.numel() > 1 else ds.sum()).reshape(forward.slope.shape)
    if dr is not None:
        passes = plan.signature.activation == activations.NONE and forward.mask is None
        dr = grad_output if passes else _like_input(dr, forward)
    return None if dx is None else _like_input(dx, forward), dw, db, dr, ds
