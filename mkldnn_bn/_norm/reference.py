"""The same maths in ordinary torch ops, which every transform can differentiate to any order.

It computes in float64, as the kernels' statistics do, and rounds each result once.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._core import checks, settings
from .._core.activations import KINDS
from .._core.call import Gradients, Needs, Operands, Options
from . import running


def _per_channel(vector: Tensor, input: Tensor) -> Tensor:
    return vector.double().reshape(-1, *[1] * (input.dim() - 2))


def _sum(tensor: Tensor) -> Tensor:
    return tensor.sum([0, *range(2, tensor.dim())])


def _mean(tensor: Tensor) -> Tensor:
    return _per_channel(_sum(tensor) / checks.values_per_channel(tensor.shape), tensor)


def _normalize(operands: Operands, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised input, the mean and the biased variance."""
    x = operands.input.double()
    if options.training:
        mean = _mean(x)
        centred = x - mean
        var = _mean(centred * centred)
    else:
        assert operands.running_mean is not None
        assert operands.running_var is not None
        # Copies, because a training call may update the buffers before this call's backward.
        mean = _per_channel(operands.running_mean.clone(), x)
        var = _per_channel(operands.running_var.clone(), x)
        centred = x - mean
    return centred * (var + options.eps).rsqrt(), mean, var


def _before_activation(operands: Operands, normalized: Tensor) -> Tensor:
    z = (
        normalized
        if operands.weight is None
        else normalized * _per_channel(operands.weight, normalized)
    )
    z = z if operands.bias is None else z + _per_channel(operands.bias, z)
    return z if operands.residual is None else z + operands.residual


def forward(operands: Operands, options: Options) -> tuple[Tensor, Tensor]:
    """The output, and float64 statistics [2, channels]: mean, biased variance."""
    normalized, mean, var = _normalize(operands, options)
    z = _before_activation(operands, normalized)
    y = KINDS[options.activation.name].value(z, options.activation.parameter)
    # The copy lets the output be modified in place even where the last op saved it.
    return y.to(operands.input.dtype, copy=True), torch.stack(
        [mean.flatten(), var.flatten()]
    ).detach()


def backward(
    operands: Operands, options: Options, grad_output: Tensor, needs: Needs, dtype: torch.dtype
) -> Gradients:
    """Gradients that are themselves differentiable; the parameters' have `dtype`.

    Batch statistics are recomputed, because to autograd saved ones would be constants.
    """
    normalized, _, var = _normalize(operands, options)
    g = grad_output.double()
    slope = operands.slope
    parameter = options.activation.parameter if slope is None else _per_channel(slope, g)
    g = KINDS[options.activation.name].gradient(
        _before_activation(operands, normalized), g, parameter
    )
    needs_input, needs_weight, needs_bias, needs_residual, *_ = needs
    grad_input = None
    if needs_input:
        scale = (var + options.eps).rsqrt()
        if operands.weight is not None:
            scale = scale * _per_channel(operands.weight, normalized)
        projected = g - _mean(g) - normalized * _mean(g * normalized) if options.training else g
        grad_input = (projected * scale).to(operands.input.dtype)
    return (
        grad_input,
        _sum(g * normalized).to(dtype) if needs_weight else None,
        _sum(g).to(dtype) if needs_bias else None,
        g.to(operands.input.dtype) if needs_residual else None,
    )


def slope_gradient(operands: Operands, options: Options, grad_output: Tensor) -> Tensor:
    z = _before_activation(operands, _normalize(operands, options)[0])
    return _sum(torch.where(z > 0, 0, z * grad_output))


def run(operands: Operands, options: Options) -> Tensor:
    settings.record_torch_ops("reference", operands, options)
    output, statistics = forward(operands, options)
    running.store_under_transform(running.updates(operands, options, statistics))
    return output
