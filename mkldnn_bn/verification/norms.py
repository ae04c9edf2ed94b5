"""The formulas of one call of a norm layer, in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.activations import KINDS, NONE, PRELU
from .._core.call import Gradients, Operands, Saved
from .._native import plans
from .._norm import higher_order
from .._norm.reference import masked
from .limits import ROUNDING, Expected, Result, exactly


class NormGradients(NamedTuple):
    input: Expected
    weight: Expected
    bias: Expected


class Norm:
    """A *row* has one value for each sample and channel, and broadcasts over the input."""

    def __init__(
        self,
        plan: plans.Plan,
        state: plans.NormState,
        input: Tensor,
        mask: Tensor | None = None,
        measures: bool = False,
    ) -> None:
        """With `measures`, the batch's statistics are worked out again. Otherwise they are the
        state's, as they are for the kernels' backward."""
        self.signature, self._state, self._mask = plan.signature, state, mask
        x = masked(input.double(), mask)
        self._ones = [1] * (x.dim() - 2)
        sizes = torch.tensor(self.signature.reduction.sizes(len(x)), device="cpu")
        self._segments = sizes.repeat_interleave(sizes).double(), torch.repeat_interleave(sizes)
        if measures and self.signature.source == "batch":
            mean = self.average(x)
            variance = self.average((x - mean).square())
        else:
            statistics = plans.table(state, "statistics").view(-1, 2, x.shape[1], *self._ones)
            mean, variance = statistics[self._segments[1]].unbind(1)
        weight, self._bias = (self._row(each) for each in plans.table(state, "parameters"))
        self._weight, self.invstd = weight, (variance + state.eps).rsqrt()
        self.scale, self.mean = weight * self.invstd, mean
        self.normalized = masked((x - mean) * self.invstd, mask)

    def _row(self, vector: Tensor) -> Tensor:
        return vector.view(1, -1, *self._ones)

    def total(self, tensor: Tensor) -> Tensor:
        """For each channel."""
        return tensor.sum([0, *range(2, tensor.dim())])

    def average(self, tensor: Tensor) -> Tensor:
        """The row of the means over the values that share their statistics."""
        (batch, channels, *sides), (sizes, segments) = tensor.shape, self._segments
        pooled = self.signature.reduction.channels
        sums = masked(tensor, self._mask).reshape(batch, channels // pooled, -1).sum(2)
        sums = torch.zeros_like(sums).index_add(0, segments, sums)[segments]
        count = sizes[:, None] * math.prod(sides) if self._mask is None else self._mask.sum()
        means = sums / (count * pooled).clamp(min=1)
        return means.repeat_interleave(pooled, 1).view(batch, channels, *self._ones)

    def output(self, residual: Tensor | None = None) -> Expected:
        """Before the activation."""
        scaled, term = (
            self.normalized * self._weight,
            self._bias.new_zeros(()) if residual is None else residual.double(),
        )

        def slack() -> Tensor:
            # float32 rounds the mean, and what remains of it joins the bias.
            remainder = (self.mean * self.scale).abs() * 2**-23
            return ROUNDING * (scaled.abs() + self._bias.abs() + remainder + term.abs())

        return Expected(masked(scaled + self._bias + term, self._mask), cache(slack))

    def _parameter(self) -> Any:
        if self.signature.activation == PRELU:
            return self._row(plans.table(self._state, "slopes")[0])
        return self.signature.activation.parameter

    def activated(self, z: Expected) -> Expected:
        """No activation is much steeper than 1."""
        if self.signature.activation == PRELU:
            return z._replace(value=z.value.where(z.value > 0, z.value * self._parameter()))
        kind = KINDS[self.signature.activation.name]
        return z._replace(value=kind.apply(z.value, self._parameter()))

    def behind_activation(self, z: Expected, dy: Expected) -> Expected:
        def gradient(at: Tensor, incoming: Tensor) -> Tensor:
            kind = KINDS[self.signature.activation.name]
            return masked(kind.gradient(at, incoming, self._parameter()), self._mask)

        def slack() -> Tensor:
            ones = torch.ones_like(dy.value)
            above, below = (gradient(z.value + side * z.slack(), ones) for side in (1, -1))
            steepest = torch.maximum(above.abs(), below.abs())
            return ((above - below).abs() + ROUNDING) * dy.value.abs() + steepest * dy.slack()

        return Expected(gradient(z.value, dy.value), cache(slack))

    def gradients(self, g: Expected) -> NormGradients:
        """From the gradient behind the activation. Each is linear in that."""
        x, source = self.normalized, self.signature.source

        def of_input(g: Tensor, x: Tensor, weight: Tensor, sign: int) -> Tensor:
            direct = g * weight
            if source == "batch":
                direct = direct + sign * (self.average(direct) + x * self.average(direct * x))
            elif source == "shared":
                plain, centred = map(
                    self._row, plans.table(self._state, "sums") / self._state.count
                )
                shared = (plain + x * centred * self.invstd) * weight
                direct = direct + (-shared if sign < 0 else ROUNDING * shared.abs())
            return masked(direct * self.invstd, self._mask)

        return NormGradients(
            Expected(
                of_input(g.value, x, self._weight, -1),
                lambda: of_input(g.slack(), x.abs(), self._weight.abs(), 1),
            ),
            self.summed(g, x),
            self.summed(g, x.new_ones(())),
        )

    def summed(self, g: Expected, factor: Tensor) -> Expected:
        """The kernels subtract a mean with few bits, so a factor near zero rounds as 1 does."""
        return Expected(
            self.total(g.value * factor), lambda: self.total(g.slack() * (factor.abs() + 1))
        )


def _densifier(plan: plans.Plan) -> Callable[[Any], Any]:
    return lambda each: None if each is None else higher_order.dense(each, plan.signature.geometry)


def forward(
    plan: plans.Plan, state: plans.NormState, operands: Operands, output: Tensor, branch: Any
) -> Iterator[Result]:
    """With `branch`, the residual is the output of that prepared call."""
    dense = _densifier(plan)
    norm = Norm(plan, state, dense(operands.input), operands.mask, measures=True)
    residual = dense(operands.residual)
    if branch is not None:
        residual = Norm(branch.plan, branch.state, residual, measures=True).output().value
    yield Result("output", dense(output), norm.activated(norm.output(residual)))


def backward(
    forward: higher_order.Forward, grad_output: Tensor, gradients: Gradients
) -> Iterator[Result]:
    """`gradients` are those of the input, weight, bias, residual and each channel's slope."""
    plan, state, saved = forward.plan, forward.state, forward.saved
    dense = _densifier(plan)
    dy, saved = (
        dense(grad_output).double(),
        Saved(dense(saved.input), dense(saved.residual), saved.relu_bits),
    )
    if saved.relu_bits is not None:
        dy, plan = dy.where(higher_order.passed_relu(forward), 0), plans.with_activation(plan, NONE)
    norm = Norm(
        plan, state, torch.zeros_like(dy) if saved.input is None else saved.input, forward.mask
    )
    z = norm.output(saved.residual)
    g = norm.behind_activation(z, exactly(dy))
    dx, dw, db, dr, *slope = gradients
    names = ("input", "weight", "bias", "residual")
    for name, actual, expected in zip(
        names, (dense(dx), dw, db, dense(dr)), (*norm.gradients(g), g), strict=True
    ):
        if actual is not None:
            yield Result(f"{name}'s gradient", actual, expected)
    if slope and slope[0] is not None:
        incoming = masked(dy, forward.mask)
        rounded = Expected(incoming, lambda: ROUNDING * incoming.abs())
        expected = norm.summed(rounded, z.value.clamp(max=0))
        yield Result("slope's gradient", slope[0], expected, plan.signature.vector_dtype)
