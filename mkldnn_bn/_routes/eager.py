"""Eager calls of the native kernels, inside an `autograd.Function` when a gradient is wanted."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _compat, _native
from .._core import settings
from .._core.call import Call, Gradients, Needs, Saved
from .._native import Geometry, Step
from ..layout import BlockedTensor, from_dense, is_plain, to_dense
from . import reference

FORWARD = "mkldnn_bn::forward"
BACKWARD = "mkldnn_bn::backward"


def _forward(step: Step, call: Call, masked: bool) -> tuple[Tensor, Tensor | None]:
    counter = call.counter
    if counter is not None and call.momentum is None:
        call.momentum = 1.0 / (float(counter) + 1)
    output, mask, accepted = _compat.profiled(FORWARD, _native.forward, step, call, masked)
    if counter is not None and accepted:
        _native.increment(counter)
    return output, mask


class MkldnnBnBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        step: Step,
        call: Call,
    ) -> Tensor:
        # The output is never saved, because models modify it in place. Backward works out the
        # activation's input again, or reads a mask where that would need the residual.
        masked = residual is not None and call.activation == "relu"
        recomputed = call.activation is not None and not masked
        output, mask = _forward(step, call, masked)
        ctx.save_for_backward(
            input, weight, bias if recomputed else None, residual if recomputed else None, mask
        )
        ctx.step = step
        ctx.options = (call.training, call.eps, call.negative_slope)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = Saved(*ctx.saved_tensors), ctx.needs_input_grad
        if ctx.step.group is not None:
            if torch.is_grad_enabled() or _compat.transform_active() or not _is_single(grad_output):
                raise NotImplementedError(
                    "SyncBatchNorm has first derivatives only: create_graph=True, forward mode and "
                    "batched gradients are not supported while it shares statistics. Use an "
                    "ordinary layer for these."
                )
        elif torch.is_grad_enabled() or not is_plain(grad_output):
            return (*_backward_in_torch_ops(ctx, saved, grad_output, needs), None, None)
        gradients = _compat.profiled(
            BACKWARD, _native.backward, ctx.step, saved, grad_output, needs
        )
        return (*gradients, None, None)


def _is_single(gradient: Tensor) -> bool:
    return not _compat.is_legacy_batched(gradient)


def _backward_in_torch_ops(ctx: Any, saved: Saved, grad_output: Tensor, needs: Needs) -> Gradients:
    step: Step = ctx.step
    geometry, opaque = step.geometry, saved.input.is_mkldnn
    training, eps, negative_slope = ctx.options

    def dense(tensor: Tensor) -> Tensor:
        if geometry.block and not opaque:
            return to_dense(BlockedTensor(tensor, geometry.shape))
        return tensor.to_dense() if opaque else tensor

    def like_input(tensor: Tensor | None) -> Tensor | None:
        if tensor is None or not (opaque or geometry.block):
            return tensor
        return tensor.to_mkldnn() if opaque else from_dense(tensor, geometry.block)

    mean, var = step.statistics
    call = Call(dense(saved.input), mean, var, saved.weight, saved.bias, training, None, eps)
    dy = dense(grad_output)
    if saved.mask is not None:
        # Only the kernels can read the mask: it is the residual's gradient for a gradient of ones.
        with torch.no_grad(), _compat.outside_transforms():
            ones = like_input(torch.ones(geometry.shape, dtype=geometry.dtype, device="cpu"))
            assert ones is not None
            passed = _native.backward(step, saved, ones, (False, False, False, True))[3]
            assert passed is not None
            blocked = dense(passed) == 0
        dy = torch.where(blocked, 0, dy)
    else:
        call.activation, call.negative_slope = step.activation, negative_slope
        call.residual = None if saved.residual is None else dense(saved.residual)
    dx, grad_weight, grad_bias, dr = reference.backward(call, dy, needs, step.vector_dtype)
    return like_input(dx), grad_weight, grad_bias, like_input(dr)


_apply = _compat.direct_apply(MkldnnBnBatchNorm)


def run(call: Call, geometry: Geometry) -> Tensor:
    """Runs a checked call whose input and residual are tensors that fit `geometry`."""
    step = _native.plan(call, geometry, settings.current.engine)
    tensors = (call.input, call.weight, call.bias, call.residual)
    if torch.is_grad_enabled():
        step.shares_sums = call.group is not None and call.input.requires_grad
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                if call.input.is_inference():  # autograd would object only after the update
                    raise RuntimeError(
                        "Inference tensors cannot be saved for backward, got one as input. "
                        "Clone it outside inference mode."
                    )
                output: Tensor = _apply(*tensors, step, call)
                return output
    return _forward(step, call, False)[0]
