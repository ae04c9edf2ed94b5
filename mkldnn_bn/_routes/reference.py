"""The same maths in ordinary torch ops, which every transform can differentiate to any order.

It computes in float64, as the kernels' statistics do, and rounds each result once.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core import activations, checks
from .._core.call import Call, Gradients, Needs


def _per_channel(vector: Tensor, input: Tensor) -> Tensor:
    return vector.double().reshape(-1, *[1] * (input.dim() - 2))


def _sum(tensor: Tensor) -> Tensor:
    return tensor.sum([0, *range(2, tensor.dim())])


def _mean(tensor: Tensor) -> Tensor:
    return _per_channel(_sum(tensor) / checks.values_per_channel(tensor.shape), tensor)


def _normalize(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised input, the mean and the biased variance."""
    x = call.input.double()
    if call.training:
        mean = _mean(x)
        centred = x - mean
        var = _mean(centred * centred)
    else:
        assert call.running_mean is not None
        assert call.running_var is not None
        # Copies, because a training call may update the buffers before this call's backward.
        mean = _per_channel(call.running_mean.clone(), x)
        var = _per_channel(call.running_var.clone(), x)
        centred = x - mean
    return centred * (var + call.eps).rsqrt(), mean, var


def _before_activation(call: Call, normalized: Tensor) -> Tensor:
    z = normalized if call.weight is None else normalized * _per_channel(call.weight, normalized)
    z = z if call.bias is None else z + _per_channel(call.bias, z)
    return z if call.residual is None else z + call.residual


def forward(call: Call) -> tuple[Tensor, Tensor]:
    """The output, and float64 statistics [2, channels]: mean, biased variance."""
    normalized, mean, var = _normalize(call)
    z = _before_activation(call, normalized)
    # The backward ops of torch's own SiLU and Hardswish lack some derivatives.
    if call.activation == "silu":
        y = z * z.sigmoid()
    elif call.activation == "hardswish":
        y = z * F.relu6(z + 3) / 6
    else:
        y = activations.apply(z, None, call.activation, call.negative_slope)
    # The copy lets the output be modified in place even where the last op saved it.
    return y.to(call.input.dtype, copy=True), torch.stack([mean.flatten(), var.flatten()]).detach()


def _behind_activation(call: Call, z: Tensor, dy: Tensor) -> Tensor:
    if call.activation == "relu":
        return torch.where(z <= 0, 0, dy)
    if call.activation == "relu6":
        return torch.where((z > 0) & (z < 6), dy, 0)
    if call.activation == "leaky_relu":
        return torch.where(z > 0, dy, dy * call.negative_slope)
    if call.activation == "silu":
        sigmoid = z.sigmoid()
        return dy * (sigmoid * (1 + z * (1 - sigmoid)))
    return torch.where(z <= -3, 0, torch.where(z >= 3, dy, dy * (z / 3 + 0.5)))


def backward(call: Call, grad_output: Tensor, needs: Needs, dtype: torch.dtype) -> Gradients:
    """Gradients that are themselves differentiable; the parameters' have `dtype`.

    Batch statistics are recomputed, because to autograd saved ones would be constants.
    """
    normalized, _, var = _normalize(call)
    g = grad_output.double()
    if call.activation is not None:
        g = _behind_activation(call, _before_activation(call, normalized), g)
    grad_input = None
    if needs[0]:
        scale = (var + call.eps).rsqrt()
        if call.weight is not None:
            scale = scale * _per_channel(call.weight, normalized)
        projected = g - _mean(g) - normalized * _mean(g * normalized) if call.training else g
        grad_input = (projected * scale).to(call.input.dtype)
    return (
        grad_input,
        _sum(g * normalized).to(dtype) if needs[1] else None,
        _sum(g).to(dtype) if needs[2] else None,
        g.to(call.input.dtype) if needs[3] else None,
    )


def empty(call: Call) -> Tensor:
    """The output for an empty batch, which gives every parameter a zero gradient."""
    output: Tensor = call.input.clone()
    for parameter in (call.weight, call.bias):
        if parameter is not None:
            output = output + parameter.sum()
    return activations.apply(output, call.residual, call.activation, call.negative_slope)
