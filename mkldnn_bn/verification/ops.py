"""Convolutions and pools in float64, one tap of the window at a time.

torch's own float64 convolution would first unfold its input, which a large volume has no room for.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._stages.convolution import Convolution
from .._stages.interface import Sizes, StageOp
from .._stages.pooling import Pooling
from .limits import ROUNDING, Expected

Index = tuple[Any, ...]


def _taps(op: StageOp) -> Iterator[tuple[Index, Index, Index]]:
    """Each tap, with the inputs and the outputs that it joins. Padding is in none."""
    is_convolution = isinstance(op, Convolution)
    dilation: Sizes = op.dilation if is_convolution else (1,) * len(op.size)  # type: ignore[attr-defined]
    transposed = is_convolution and op.transposed  # type: ignore[attr-defined]
    shorter, longer = (op.input, op.output) if transposed else (op.output, op.input)
    axes = []
    for axis, size in enumerate(op.size):
        stride, steps, side = op.stride[axis], shorter.shape[2 + axis], longer.shape[2 + axis]
        taps = []
        for tap in range(size):
            offset = tap * dilation[axis] - op.padding[axis]
            first, end = max(-(offset // stride), 0), min((side - 1 - offset) // stride + 1, steps)
            seen = slice(first * stride + offset, (end - 1) * stride + offset + 1, stride)
            sides = (slice(first, end), seen) if transposed else (seen, slice(first, end))
            taps += [(tap, *sides)] * (first < end)
        axes.append(taps)
    for each in itertools.product(*axes):
        yield tuple((..., *index) for index in zip(*each, strict=True))  # type: ignore[misc]


def _with_rounding(function: Any, *factors: Expected) -> Expected:
    """For a function that is linear in each factor. A transform spreads its rounding, so the
    largest counts everywhere."""

    def slack() -> Tensor:
        sizes = [each.value.abs() for each in factors]
        terms = [
            function(*sizes[:i], each.slack() + ROUNDING / len(factors) * sizes[i], *sizes[i + 1 :])
            for i, each in enumerate(factors)
        ]
        return torch.stack(terms).sum(0).nan_to_num(0, 0).max()

    return Expected(function(*(each.value for each in factors)), slack)


class Convolver:
    def __init__(self, op: Convolution) -> None:
        self._op, self._filter = op, "gio" if op.transposed else "goi"

    def _grouped(self, tensor: Tensor, dim: int = 1) -> Tensor:
        return torch.unflatten(tensor, dim, (self._op.groups, -1))

    def _convolve(self, source: Tensor, weight: Tensor, forward: bool) -> Tensor:
        result = source.new_zeros((self._op.output if forward else self._op.input).shape)
        source, weight, target = (
            self._grouped(source),
            self._grouped(weight, 0),
            self._grouped(result),
        )
        read, written = "io" if forward else "oi"
        formula = f"ng{read}...,{self._filter}->ng{written}..."
        for tap, inputs, outputs in _taps(self._op):
            start, end = (inputs, outputs) if forward else (outputs, inputs)
            target[end].add_(torch.einsum(formula, source[start], weight[tap]))
        return result

    def _correlate(self, x: Tensor, dy: Tensor) -> Tensor:
        result = x.new_zeros(self._op.weight.shape)
        x, dy, taps = self._grouped(x), self._grouped(dy), self._grouped(result, 0)
        for tap, inputs, outputs in _taps(self._op):
            taps[tap] = torch.einsum(f"ngi...,ngo...->{self._filter}", x[inputs], dy[outputs])
        return result

    def output(self, x: Expected, weight: Expected) -> Expected:
        return _with_rounding(lambda x, w: self._convolve(x, w, True), x, weight)

    def input_gradient(self, x: Expected, weight: Expected, dy: Expected) -> Expected:
        return _with_rounding(lambda dy, w: self._convolve(dy, w, False), dy, weight)

    def weight_gradient(self, x: Expected, dy: Expected) -> Expected:
        return _with_rounding(self._correlate, x, dy)


class Pooler:
    def __init__(self, op: Pooling) -> None:
        self._op = op

    def _reduce(self, x: Tensor) -> Tensor:
        op = self._op
        y = x.new_full(op.output.shape, -math.inf if op.maximum else 0)
        for _, inputs, outputs in _taps(op):
            y[outputs] = (torch.maximum if op.maximum else torch.add)(y[outputs], x[inputs])
        return y

    def _average(self, x: Tensor) -> Tensor:
        op = self._op
        pool = getattr(torch.ops.aten, f"avg_pool{len(op.size)}d")
        return pool(x, op.size, op.stride, op.padding, op.ceil_mode, op.counts_padding)  # type: ignore[no-any-return]

    def _stored(self, x: Expected) -> Tensor:
        """The slack of values that are rounded to the tensor's dtype before they are compared."""
        return x.slack() + torch.finfo(self._op.input.dtype).eps * x.value.abs()

    def output(self, x: Expected, weight: None) -> Expected:
        if not self._op.maximum:
            return _with_rounding(self._average, x)
        return Expected(self._reduce(x.value), lambda: self._reduce(self._stored(x)))

    def input_gradient(self, x: Expected, weight: None, dy: Expected) -> Expected:
        def route(dy: Tensor) -> Any:
            return self._op.torch_backward(dy, x.value, None, (True, False, False))[0]

        def slack() -> Tensor:
            """In a window with a near tie, any of the tied values may get the gradient."""
            margin = self._stored(x)
            floor, tied = self._reduce(x.value - margin), torch.zeros_like(dy.value)
            for _, inputs, outputs in _taps(self._op):
                tied[outputs] += x.value[inputs] + margin[inputs] >= floor[outputs]
            at_stake, result = dy.value.abs() * (tied > 1), plain.slack().expand_as(margin).clone()
            for _, inputs, outputs in _taps(self._op):
                is_near = x.value[inputs] + margin[inputs] >= floor[outputs]
                result[inputs] += at_stake[outputs] * is_near
            return result

        plain = _with_rounding(route, dy)
        return plain._replace(slack=slack) if self._op.maximum else plain


def formulas_of(op: StageOp) -> Any:
    return Convolver(op) if isinstance(op, Convolution) else Pooler(op)  # type: ignore[arg-type]
