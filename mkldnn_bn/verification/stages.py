"""The formulas of one call of a stage, with all that is fused into it, in float64."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._native.stages import Closer, Leaves, Results
from .._stages.interface import AppliedNorm, StageOp
from . import ops
from .limits import ROUNDING, Expected, Result, exactly
from .norms import Norm


def _whole(tensor: Any) -> Tensor:
    """A concatenation is a list of its parts. Those of an input come with their specs."""
    if type(tensor) is not list:
        return tensor  # type: ignore[no-any-return]
    return torch.cat([part[1] if type(part) is tuple else part for part in tensor], 1)


def _per_channel(vector: Tensor, like: Tensor) -> Tensor:
    """For each sample, or for all."""
    return vector.double().reshape(-1, like.shape[1], *[1] * (like.dim() - 2))


def _times(x: Expected, factor: Tensor) -> Expected:
    return Expected(x.value * factor, lambda: x.slack() * factor.abs())


def _summed(x: Expected, dims: list[int]) -> Expected:
    return Expected(
        x.value.sum(dims).flatten(),
        lambda: (x.slack() + ROUNDING * x.value.abs()).sum(dims).flatten(),
    )


def _segment_dims(moments: Tensor, of: Tensor) -> list[int]:
    """Those along which the values share their moments."""
    return [*[0] * (len(moments) == 1 + 2 * of.shape[1]), *range(2, of.dim())]


def _through_moments(
    gradient: Tensor, values: Tensor, mean: Tensor | None, of_moments: Tensor | None
) -> Expected:
    """The whole gradient of some values, from its direct part and that of their moments. `mean` is
    forward's if that is known, since a saved-tensor hook may have rounded the values."""
    direct, values = gradient.double(), values.double()
    if of_moments is None:
        return exactly(direct)
    dims, rows = _segment_dims(of_moments, values), of_moments[1:].view(-1, 2, values.shape[1])
    count = math.prod(values.shape[dim] for dim in dims)
    by_mean, by_variance = (_per_channel(each, values) / count for each in rows.unbind(1))
    mean = values.mean(dims, keepdim=True) if mean is None else _per_channel(mean, values)
    along = 2 * by_variance * (values - mean)

    def slack() -> Tensor:
        remainder = (2 * by_variance * mean).abs() * 2**-23  # of the mean, once float32 has it
        return ROUNDING * (direct.abs() + by_mean.abs() + along.abs() + remainder)

    return Expected(direct + by_mean + along, cache(slack))


def forward(
    op: StageOp, leaves: Leaves, applied: AppliedNorm | None, slope: float | None, results: Results
) -> Iterator[Result]:
    x = exactly(_whole(leaves.input).double())
    if applied is not None:
        norm = Norm(applied.plan, applied.state, x.value, measures=True)
        x = norm.activated(norm.output(leaves.residual))
        if results.activated is not None:
            yield Result("shortcut", results.activated, x)
        x = x if leaves.gate is None else _times(x, _per_channel(leaves.gate, x.value))
    weight = None if leaves.weight is None else exactly(leaves.weight.double())
    y, slack = ops.formulas_of(op).output(x, weight)
    bias = y.new_zeros(()) if leaves.bias is None else _per_channel(leaves.bias, y)
    y = y + bias if slope is None else torch.nn.functional.leaky_relu(y + bias, slope)
    yield Result("output", results.output, Expected(y, lambda: slack() + ROUNDING * bias.abs()))
    if results.moments is not None:
        stored = results.output.double()
        variance, mean = torch.var_mean(stored, _segment_dims(results.moments, y), correction=0)
        means, variances = results.moments[1:].view(-1, 2, y.shape[1]).transpose(0, 1).flatten(1)
        mean, variance = mean.flatten(), variance.flatten()
        expected = Expected(mean, lambda: ROUNDING * variance.sqrt())
        yield Result("mean", means, expected, torch.float32)
        # A norm adds its eps, beside which less than this does not count.
        expected = Expected(variance, lambda: torch.full_like(variance, 1e-11))
        yield Result("variance", variances, expected, torch.float32)


def backward(
    op: StageOp,
    leaves: Leaves,
    results: Results,
    incoming: Results,
    applied: AppliedNorm | None,
    slope: float | None,
    found: Leaves,
) -> Iterator[Result]:
    output = incoming.output if results.output is None else results.output
    moments = results.moments
    mean = None if moments is None else moments[1:].view(-1, 2, output.shape[1])[:, 0]
    dy = _through_moments(incoming.output, output, mean, incoming.moments)
    if slope is not None:
        dy = _times(dy, torch.ones_like(dy.value).where(output > 0, slope))
    input, formulas = _whole(leaves.input), ops.formulas_of(op)
    x = exactly(input.double())
    if applied is not None:
        norm = Norm(applied.plan, applied.state, input)
        # After a residual add, the stored sum tells where ReLU let a value through.
        z = norm.output() if results.activated is None else exactly(results.activated.double())
        x = activated = norm.activated(z)
        gate = x.value.new_ones(()) if leaves.gate is None else _per_channel(leaves.gate, input)
        x = _times(x, gate)
    if found.weight is not None:
        yield Result("weight's gradient", found.weight, formulas.weight_gradient(x, dy))
    if found.bias is not None:
        yield Result("bias's gradient", found.bias, _summed(dy, [0, *range(2, input.dim())]))
    if all(each is None for each in found._replace(weight=None, bias=None)):
        return
    weight = None if leaves.weight is None else exactly(leaves.weight.double())
    dx = formulas.input_gradient(x, weight, dy)
    dx = dx._replace(slack=cache(dx.slack))
    if applied is None:
        yield Result("input's gradient", found.input, dx)
        return
    if found.gate is not None:
        expected = _summed(_times(dx, activated.value), [*range(2, input.dim())])
        yield Result("gate's gradient", found.gate.flatten(), expected)
    gated = _times(dx, gate)
    if incoming.activated is not None:
        gated = gated._replace(value=gated.value + incoming.activated)
    yield from _through_prologue(
        norm, applied.closer, input, norm.behind_activation(z, gated), found
    )


def _through_prologue(
    norm: Norm, closer: Closer, input: Tensor, g: Expected, found: Leaves
) -> Iterator[Result]:
    """`g` is the gradient behind the activation."""
    expected, dx = norm.gradients(g), None if found.input is None else _whole(found.input)
    named = [
        ("residual", found.residual, g),
        ("norm's weight", found.norm_weight, expected.weight),
        ("norm's bias", found.norm_bias, expected.bias),
    ]
    for name, actual, formula in named:
        if actual is not None:
            yield Result(f"{name}'s gradient", actual, formula)
    if closer == Closer.ranks:  # the layer's own node goes on from `g` and its two sums
        plain, centred = found.moments[1:].view(2, -1)
        yield Result("norm's bias's gradient", plain, expected.bias, torch.float32)
        along = centred * norm.invstd[0].flatten()
        yield Result("norm's weight's gradient", along, expected.weight, torch.float32)
        if dx is not None:
            yield Result("input's gradient", dx, g)
    elif dx is not None:
        # The direct part is stored, and so rounded, before the other is added.
        mean = norm.mean if norm.signature.reduction.channels == 1 else None  # not a group's
        whole, kind = _through_moments(dx, input, mean, found.moments), torch.finfo(dx.dtype)

        def slack() -> Tensor:
            # It may be stored before it is scaled, and a subnormal number has fewer digits.
            direct = (g.value.abs().clamp(min=kind.tiny) * norm.scale.abs()).clamp(min=kind.tiny)
            return expected.input.slack() + whole.slack() + kind.eps * direct

        yield Result(
            "input's gradient", whole.value, expected.input._replace(slack=slack), dx.dtype
        )
