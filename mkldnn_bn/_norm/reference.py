"""The same maths in ordinary torch ops, which every transform can differentiate to any order.

It computes in float32, or in float64 for such an input, and rounds each result once. Each op on a
whole tensor is a pass over memory, and several more in each derivative. So whatever can be is done
on *rows*, which have one value for each channel and broadcast over the input.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._core import settings
from .._core.activations import KINDS, NONE
from .._core.call import Gradients, Needs, Operands, Options
from . import running


def masked(tensor: Tensor, mask: Tensor | None) -> Tensor:
    return tensor if mask is None else torch.where(mask.unsqueeze(1), tensor, 0)


class _Averager:
    """Takes the means over the values that share their statistics. Its tensors are `grouped`."""

    def __init__(self, operands: Operands, options: Options) -> None:
        batch, _, *sides = operands.input.shape
        self._mask, (self._samples, self._pooled, _) = operands.mask, options.reduction
        self._ones = [1] * len(sides)
        self._dims = [*([] if self._samples else [0]), *range(-len(sides), 0)]
        count = math.prod(sides) * (self._pooled if self._samples else batch)
        self._count: Any = max(count, 1)
        if self._mask is not None:
            self._count = self._mask.sum().clamp(min=1)
        self._segments = max(batch // self._samples, 1) if self._samples else 1

    def grouped(self, tensor: Tensor) -> Tensor:
        """With an axis for the channels of one group, if there are groups."""
        return tensor.unflatten(1, (-1, self._pooled)) if self._pooled > 1 else tensor

    def ungrouped(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(1, 2) if self._pooled > 1 else tensor

    def row(self, vector: Tensor, like: Tensor) -> Tensor:
        return self.grouped(vector.to(like.dtype).reshape(1, -1, *self._ones))

    def sums(self, tensor: Tensor) -> Tensor:
        """One row for each sample, or only one if the whole batch shares its statistics."""
        return masked(tensor, self._mask).sum(self._dims, keepdim=True) if self._dims else tensor

    def means(self, sums: Tensor) -> Tensor:
        rows = (sums.sum(2, keepdim=True) if self._pooled > 1 else sums) / self._count
        if self._samples <= 1:
            return rows  # type: ignore[no-any-return]
        segments, zeros = self._segment_of_each(rows), torch.zeros_like(rows[: self._segments])
        counts = zeros.index_add(0, segments, torch.ones_like(rows))
        return (zeros.index_add(0, segments, rows) / counts)[segments]

    def __call__(self, tensor: Tensor) -> Tensor:
        return self.means(self.sums(tensor))

    def _segment_of_each(self, like: Tensor) -> Tensor:
        samples = torch.arange(like.shape[0], device=like.device)
        return (samples // self._samples).clamp(max=self._segments - 1)

    def from_table(self, table: Tensor, like: Tensor) -> Tensor:
        """A table has one line for each segment, and one column for each channel."""
        table = table[self._segment_of_each(like)] if self._samples > 1 else table
        rows = self.grouped(table.to(like.dtype).reshape(*table.shape, *self._ones))
        return rows[:, :, :1] if self._pooled > 1 else rows

    def to_table(self, means: Tensor) -> Tensor:
        means = means[:: self._samples][: self._segments] if self._samples > 1 else means
        return means.flatten(1).double().repeat_interleave(self._pooled, 1)


class Formula:
    """One call. Its normalised input is `(values - remainder) * factor`, and is never stored.

    `known` has the batch's statistics, if the kernels have measured them. They only spare passes:
    to autograd they would be constants, so the derivatives need the statistics worked out again.
    """

    def __init__(self, operands: Operands, options: Options, known: Tensor | None = None) -> None:
        self._operands, self._options = operands, options
        self._average = average = _Averager(operands, options)
        x = operands.input.to(torch.promote_types(operands.input.dtype, torch.float32))
        x = average.grouped(masked(x, operands.mask))
        self._weight = None if operands.weight is None else average.row(operands.weight, x)
        if options.training:
            self._values, self._centres, self._size = self._standardized(x, known)
            self._remainder = average(self._values)
            self._spread = average(self._values * self._values) - self._remainder * self._remainder
            self._factor = (self._spread + (options.eps**0.5 / self._size).square()).rsqrt()
        else:
            assert operands.running_mean is not None
            assert operands.running_var is not None
            self._values = masked(x - average.row(operands.running_mean, x), operands.mask)
            self._factor = average.row((operands.running_var.double() + options.eps).rsqrt(), x)
            self._remainder = torch.zeros_like(self._factor)

    def _standardized(self, x: Tensor, known: Tensor | None) -> tuple[Tensor, list[Tensor], Tensor]:
        """`(x - sum(centres)) / size`, and those constants. They bring the values near 0 and 1,
        where float32 is enough for any mean and any magnitude."""
        average, eps = self._average, self._options.eps
        centres = [average(x.detach()) if known is None else average.from_table(known[::2], x)]
        values = x - centres[0]
        if known is None:
            centres.append(average(values.detach()))  # so that a constant channel is exactly 0
            size = average(values.sub_(centres[1]).detach().abs()) + eps**0.5
        else:
            size = average.from_table((known[1::2] + eps).sqrt(), x)
        return masked(values.div_(size), self._operands.mask), centres, size

    def statistics(self) -> Tensor:
        """Each segment's mean and biased variance, as two rows in float64."""
        if not self._options.training:
            running: Any = (self._operands.running_mean, self._operands.running_var)
            return torch.stack(running).double()
        table = self._average.to_table
        size = table(self._size)
        mean = sum(map(table, self._centres), table(self._remainder) * size)
        return torch.stack([mean, table(self._spread) * size * size], 1).flatten(0, 1).detach()

    def _weighted(self, rows: Tensor) -> Tensor:
        return rows if self._weight is None else rows * self._weight

    def _before_activation(self) -> Tensor:
        bias, residual = self._operands.bias, self._operands.residual
        scale = self._weighted(self._factor)
        excess = self._remainder * scale
        excess = excess if bias is None else excess - self._average.row(bias, scale)
        z = self._average.ungrouped(self._values * scale - excess)
        return masked(z if residual is None else z + residual, self._operands.mask)

    def output(self) -> Tensor:
        name, parameter = self._options.activation
        y = KINDS[name].value(self._before_activation(), parameter)
        # ReLU saves its result. The copy lets the output be modified in place all the same.
        return y.to(self._operands.input.dtype, copy=name == "relu")

    def gradients(self, grad_output: Tensor, needs: Needs, dtype: torch.dtype) -> Gradients:
        """They are themselves differentiable. The parameters' have `dtype`."""
        operands, average, values = self._operands, self._average, self._values
        needs_input, needs_weight, needs_bias, needs_residual, *_ = needs
        behind = self._behind_activation(masked(grad_output.to(values.dtype), operands.mask))
        g = behind.reshape(values.shape)
        # The sums of g, and of g times the normalised input.
        plain = average.sums(g)
        along = (average.sums(g * values) - self._remainder * plain) * self._factor
        dx = None
        if needs_input:
            invstd = self._factor / self._size if self._options.training else self._factor
            dx = g * self._weighted(invstd)
            if self._options.training:
                slope = average.means(self._weighted(along)) * -(invstd * self._factor)
                offset = average.means(self._weighted(plain)) * -invstd - slope * self._remainder
                dx = dx + (values * slope + offset)
            dx = masked(dx.reshape(behind.shape), operands.mask).to(operands.input.dtype)
        return (
            dx,
            along.sum(0).reshape(-1).to(dtype) if needs_weight else None,
            plain.sum(0).reshape(-1).to(dtype) if needs_bias else None,
            behind.to(operands.input.dtype) if needs_residual else None,
        )

    def _behind_activation(self, dy: Tensor) -> Tensor:
        (name, parameter), slope = self._options.activation, self._operands.slope
        if name == NONE.name:
            return dy
        given = parameter if slope is None else slope.to(dy.dtype).view(-1, *[1] * (dy.dim() - 2))
        return KINDS[name].gradient(self._before_activation(), dy, given)

    def slope_gradient(self, grad_output: Tensor) -> Tensor:
        z = self._before_activation()
        below = torch.where(z > 0, 0, z * masked(grad_output, self._operands.mask))
        return below.sum([0, *range(2, z.dim())])


def run(operands: Operands, options: Options) -> Tensor:
    settings.record_torch_ops("reference", operands, options)
    formula = Formula(operands, options)
    output = formula.output()
    if options.training and (operands.running_mean is not None or operands.counter is not None):
        running.store(running.updates(operands, options, formula.statistics()))
    return output
