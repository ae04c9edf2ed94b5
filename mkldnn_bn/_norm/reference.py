"""The same maths in ordinary torch ops, which every transform can differentiate to any order.

It computes in float32, or in float64 for such an input, and rounds each result once.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._core import checks, settings
from .._core.activations import KINDS
from .._core.call import Gradients, Needs, Operands, Options
from . import running


def _per_channel(vector: Tensor, input: Tensor) -> Tensor:
    return vector.to(input.dtype).reshape(-1, *[1] * (input.dim() - 2))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _sum(tensor: Tensor) -> Tensor:
    return tensor.sum([0, *range(2, tensor.dim())])


def masked(tensor: Tensor, mask: Tensor | None) -> Tensor:
    return tensor if mask is None else torch.where(mask.unsqueeze(1), tensor, 0)


class _Averager:
    """Takes the means over the values that share their statistics."""

    def __init__(self, operands: Operands, options: Options) -> None:
        self._shape, self._mask = operands.input.shape, operands.mask
        self._samples, self._pooled, _ = options.reduction

    def _segments(self, like: Tensor) -> Tensor:
        """Each sample's."""
        last = max(self._shape[0] // self._samples - 1, 0)
        return (torch.arange(self._shape[0], device=like.device) // self._samples).clamp(max=last)

    def means(self, tensor: Tensor) -> Tensor:
        """[segments, channels]"""
        batch, channels = self._shape[:2]
        if self._mask is not None:
            return _sum(masked(tensor, self._mask))[None] / self._mask.sum().clamp(min=1)
        if not self._samples:
            return _sum(tensor)[None] / checks.values_per_channel(self._shape)
        rows = tensor.reshape(batch, channels // self._pooled, -1).mean(2)
        if self._samples > 1:
            segments = self._segments(rows)
            zeros = torch.zeros_like(rows[: max(batch // self._samples, 1)])
            rows = zeros.index_add(0, segments, rows) / zeros.index_add(
                0, segments, torch.ones_like(rows)
            )
        return rows.repeat_interleave(self._pooled, 1)

    def spread(self, means: Tensor) -> Tensor:
        """So that they broadcast over the input."""
        rows = means[self._segments(means)] if self._samples > 1 else means
        return rows.reshape(*rows.shape, *[1] * (len(self._shape) - 2))

    def __call__(self, tensor: Tensor) -> Tensor:
        return self.spread(self.means(tensor))


def normalize(operands: Operands, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised input, its scale, and each segment's mean and biased variance as two rows."""
    x, average = masked(_widened(operands.input), operands.mask), _Averager(operands, options)
    if options.training:
        # Two constants first bring the values near 0 and 1, where float32 is enough for any mean
        # and any magnitude.
        rough = average.means(x.detach())
        x = x - average.spread(rough)
        size = average.means(x.detach().abs()) + options.eps**0.5
        x = x / average.spread(size)
        remainder = average.means(x)
        centred = x - average.spread(remainder)
        spread = average.means(centred * centred).double()
        mean, var = rough.double() + remainder.double() * size, spread * size.double().square()
    else:
        assert operands.running_mean is not None
        assert operands.running_var is not None
        # Copies, because a training call may update the buffers before this call's backward.
        mean = operands.running_mean.to(torch.float64, copy=True)[None]
        var = operands.running_var.to(torch.float64, copy=True)[None]
        centred = x - average.spread(mean.to(x.dtype))
    inverse = (var + options.eps).rsqrt()
    factor = inverse * size if options.training else inverse
    normalized = masked(centred * average.spread(factor.to(x.dtype)), operands.mask)
    statistics = torch.stack([mean, var], 1).flatten(0, 1).detach()
    return normalized, average.spread(inverse.to(x.dtype)), statistics


def _before_activation(operands: Operands, normalized: Tensor) -> Tensor:
    z = (
        normalized
        if operands.weight is None
        else normalized * _per_channel(operands.weight, normalized)
    )
    z = z if operands.bias is None else z + _per_channel(operands.bias, z)
    return masked(z if operands.residual is None else z + operands.residual, operands.mask)


def forward(operands: Operands, options: Options) -> tuple[Tensor, Tensor]:
    """The output, and the statistics as `normalize` gives them."""
    normalized, _, statistics = normalize(operands, options)
    z = _before_activation(operands, normalized)
    y = KINDS[options.activation.name].value(z, options.activation.parameter)
    # The copy lets the output be modified in place even where the last op saved it.
    return y.to(operands.input.dtype, copy=True), statistics


def backward(
    operands: Operands, options: Options, grad_output: Tensor, needs: Needs, dtype: torch.dtype
) -> Gradients:
    """Gradients that are themselves differentiable; the parameters' have `dtype`.

    Batch statistics are recomputed, because to autograd saved ones would be constants.
    """
    normalized, scale, _ = normalize(operands, options)
    g = masked(grad_output.to(normalized.dtype), operands.mask)
    slope = operands.slope
    parameter = options.activation.parameter if slope is None else _per_channel(slope, g)
    g = KINDS[options.activation.name].gradient(
        _before_activation(operands, normalized), g, parameter
    )
    needs_input, needs_weight, needs_bias, needs_residual, *_ = needs
    grad_input = None
    if needs_input:
        weighted = g if operands.weight is None else g * _per_channel(operands.weight, g)
        if options.training:
            mean = _Averager(operands, options)
            weighted = weighted - mean(weighted) - normalized * mean(weighted * normalized)
        grad_input = masked(weighted * scale, operands.mask).to(operands.input.dtype)
    return (
        grad_input,
        _sum(g * normalized).to(dtype) if needs_weight else None,
        _sum(g).to(dtype) if needs_bias else None,
        g.to(operands.input.dtype) if needs_residual else None,
    )


def slope_gradient(operands: Operands, options: Options, grad_output: Tensor) -> Tensor:
    z = _before_activation(operands, normalize(operands, options)[0])
    return _sum(torch.where(z > 0, 0, z * masked(grad_output, operands.mask)))


def run(operands: Operands, options: Options) -> Tensor:
    settings.record_torch_ops("reference", operands, options)
    output, statistics = forward(operands, options)
    running.store(running.updates(operands, options, statistics))
    return output
