"""The kernels as functional `torch.library` ops, for `torch.compile` and dispatch modes.

The Autograd kernels are written out, because `register_autograd` has no hook for forward mode
and would drop tangents.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _compat, _native
from .._core import activations, checks, settings
from .._core.call import Call, Gradients, Saved
from . import reference
from .eager import BACKWARD, FORWARD

_OPERANDS = "Tensor input, Tensor? weight, Tensor? bias, Tensor? residual"
_OPTIONS = "bool training, float eps, str? activation, float negative_slope, str engine"

_library = torch.library.Library("mkldnn_bn", "DEF")
# Returns the output and float64 statistics [2, C]. In training the running ones are not touched.
_library.define(
    f"batch_norm({_OPERANDS}, Tensor? running_mean, Tensor? running_var, {_OPTIONS})"
    " -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
# Returns the operands' gradients; one that `output_mask` leaves out has no elements.
_library.define(
    f"batch_norm_backward({_OPERANDS}, Tensor grad_output, Tensor statistics,"
    f" bool[4] output_mask, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
_forward_op = torch.ops.mkldnn_bn.batch_norm.default
_backward_op = torch.ops.mkldnn_bn.batch_norm_backward.default


def run(call: Call) -> tuple[Tensor, Tensor]:
    running = (None, None) if call.training else (call.running_mean, call.running_var)
    options = (
        call.training,
        call.eps,
        call.activation,
        call.negative_slope,
        settings.current.engine,
    )
    result: tuple[Tensor, Tensor] = _forward_op(
        call.input, call.weight, call.bias, call.residual, *running, *options
    )
    return result


def _checked(args: tuple[Any, ...], running: tuple[Any, ...]) -> Call:
    input, weight, bias, residual = args[:4]
    training, eps, activation, negative_slope, engine = args[-5:]
    activations.parse(activation)
    settings.check_engine(engine)
    call = Call(input, running[0], running[1], weight, bias, training, None, eps)
    call.activation, call.negative_slope, call.residual = activation, negative_slope, residual
    checks.call(call, input, input.shape)
    if input.numel() == 0 or call.weight is not weight or call.bias is not bias:
        raise RuntimeError(
            "The raw ops need an input with values, and a weight and bias of one dimension, got "
            f"input shape {list(input.shape)}. Use mkldnn_bn.batch_norm."
        )
    if residual is not None:
        checks.matches("residual", residual, input.shape, input.dtype)
    if training:
        call.running_mean = call.running_var = None
    return call


def _forward_call(args: tuple[Any, ...]) -> Call:
    return _checked(args, args[4:6])


def _backward_call(args: tuple[Any, ...]) -> tuple[Call, torch.dtype]:
    """The call, with the saved statistics as its running ones, and the parameters' dtype."""
    input, weight, bias, _, grad_output, statistics, needs = args[:7]
    dtype = next((vector.dtype for vector in (weight, bias) if vector is not None), input.dtype)
    stand_in = input.new_empty(input.shape[1:2], dtype=dtype)
    call = _checked(args, (stand_in, stand_in))
    checks.matches("grad_output", grad_output, input.shape, input.dtype)
    checks.matches("statistics", statistics, (2, input.shape[1]), torch.float64)
    if len(needs) != 4:
        raise RuntimeError(f"output_mask must have 4 entries, got {needs}.")
    call.running_mean, call.running_var = statistics
    return call, dtype


def _filled(gradients: Gradients, input: Tensor) -> tuple[Tensor, ...]:
    return tuple(input.new_empty(0) if gradient is None else gradient for gradient in gradients)


def _plan(call: Call, engine: str, statistics: Tensor | None = None) -> _native.Step:
    geometry = _native.geometry_of(call.input)
    assert geometry is not None  # only dense tensors reach the CPU kernels
    return _native.plan(call, geometry, engine, statistics)


def _forward_cpu(*args: Any) -> tuple[Tensor, Tensor]:
    call = _forward_call(args)
    step = _plan(call, args[-1])
    return _compat.profiled(FORWARD, _native.forward, step, call, False)[0], step.statistics.clone()


def _backward_cpu(*args: Any) -> tuple[Tensor, ...]:
    call, _ = _backward_call(args)
    grad_output, statistics, needs = args[4:7]
    call.running_mean = call.running_var = None
    step = _plan(call, args[-1], statistics)
    saved = Saved(call.input, call.weight, call.bias, call.residual, None)
    *others, grad_residual = _compat.profiled(
        BACKWARD, _native.backward, step, saved, grad_output, needs
    )
    if grad_residual is grad_output:
        grad_residual = _like_input(call.input).copy_(grad_output)  # an op may not return its input
    return _filled((others[0], others[1], others[2], grad_residual), call.input)


def _like_input(input: Tensor) -> Tensor:
    memory_format = _native.memory_format_of(input)
    return torch.empty(
        input.shape, dtype=input.dtype, device=input.device, memory_format=memory_format
    )


def _forward_fake(*args: Any) -> tuple[Tensor, Tensor]:
    input = _forward_call(args).input
    return _like_input(input), input.new_empty((2, input.shape[1]), dtype=torch.float64)


def _backward_fake(*args: Any) -> tuple[Tensor, ...]:
    call, dtype = _backward_call(args)
    input, needs = call.input, args[6]
    gradients = (
        _like_input(input) if needs[0] else None,
        input.new_empty(input.shape[1], dtype=dtype) if needs[1] else None,
        input.new_empty(input.shape[1], dtype=dtype) if needs[2] else None,
        _like_input(input) if needs[3] else None,
    )
    return _filled(gradients, input)


def _forward_reference(*args: Any) -> tuple[Tensor, Tensor]:
    return reference.forward(_forward_call(args))


def _backward_reference(*args: Any) -> tuple[Tensor, ...]:
    call, dtype = _backward_call(args)
    return _filled(reference.backward(call, args[4], args[6], dtype), call.input)


class MkldnnBnBatchNormOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        with _compat.below_autograd():
            output, statistics = _forward_op(*args)
        input, weight, bias, residual = args[:4]
        activated = args[8] is not None
        ctx.save_for_backward(input, weight, bias, residual if activated else None, statistics)
        ctx.options = args[6:]
        ctx.mark_non_differentiable(statistics)
        return output, statistics

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *operands, statistics = ctx.saved_tensors
        needs = list(ctx.needs_input_grad[:4])
        if ctx.options[2] is None:
            needs[3] = False
        results = _backward_op(*operands, grad_output, statistics, needs, *ctx.options)
        gradients = [result if need else None for result, need in zip(results, needs, strict=True)]
        if ctx.needs_input_grad[3] and not needs[3]:
            gradients[3] = grad_output
        return (*gradients, *[None] * 7)


def _forward_autograd(*args: Any) -> Any:
    if _compat.transform_active():
        return _forward_reference(*args)
    _forward_call(args)  # here, where grad mode is still the caller's
    return MkldnnBnBatchNormOp.apply(*args)


def _backward_autograd(*args: Any) -> Any:
    differentiated = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in args[:6]
    )
    if differentiated or _compat.transform_active():
        return _backward_reference(*args)
    with _compat.below_autograd():
        return _backward_op(*args)


for _name, _cpu, _fake, _autograd, _in_torch_ops in (
    ("batch_norm", _forward_cpu, _forward_fake, _forward_autograd, _forward_reference),
    ("batch_norm_backward", _backward_cpu, _backward_fake, _backward_autograd, _backward_reference),
):
    _library.impl(_name, _cpu, "CPU")
    _library.impl(_name, _autograd, "Autograd")
    _library.impl(_name, _in_torch_ops, "FuncTorchBatchedDecomposition")
    torch.library.register_fake(f"mkldnn_bn::{_name}", _fake, lib=_library)
