"""Our kernels under torch's own `aten::native_group_norm` and its backward, for `enable`.

Each returns None for a call that is unusual in any way, which then goes to torch's kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _compat
from .._core import checks
from .._core.call import Gradients, Operands, Options, Reduction, Saved
from .._native import plans
from .._native.geometry import Geometry
from .._native.memory import conform


def is_profitable(shape: Sequence[int]) -> bool:
    """Each sample is a call of the kernels, and each of its channels has constants of its own."""
    batch, channels, positions = shape[0], shape[1], math.prod(shape[2:])
    small = positions < 32 or channels * positions < 4096
    return batch * channels > 0 and positions > 1 and not (small and batch * channels > 1024)


def _plan(operands: Operands, sizes: Sequence[int], eps: float) -> plans.Plan | None:
    input, (batch, channels, positions, groups) = operands.input, sizes
    vectors = [vector for vector in (operands.weight, operands.bias) if vector is not None]
    dtype = vectors[0].dtype if vectors else input.dtype
    mixed = dtype == torch.float32 and input.dtype.itemsize == 2
    if not (
        input.dtype in checks.DTYPES
        and (dtype == input.dtype or mixed)
        and (*input.shape[:2], math.prod(input.shape[2:])) == (batch, channels, positions)
        and all((v.shape, v.dtype, v.is_cpu) == ((channels,), dtype, True) for v in vectors)
        and min(groups, eps) > 0 == channels % groups
        and is_profitable(input.shape)
    ):
        return None
    geometry = Geometry.of(input.shape, input.dtype, 0, _compat.suggest_memory_format(input))
    if geometry.layout == "contiguous" and positions < 512 and batch * channels > 1024:
        return None  # torch sums a group's short channels as one run
    options = Options(True, 0.0, eps, reduction=Reduction(1, channels // groups))
    return plans.plan_for(operands, options, geometry, "simd")


def _saved(plan: plans.Plan, statistics: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's mean and inverse deviation, as torch saves them."""
    signature = plan.signature
    rows = statistics[:, :: signature.reduction.channels]
    saved = (rows[::2], (rows[1::2] + signature.eps).rsqrt())
    mean, invstd = (each.to(signature.vector_dtype, copy=True).contiguous() for each in saved)
    return mean, invstd


def forward(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes_and_eps: float
) -> tuple[Tensor, ...] | None:
    *sizes, eps = sizes_and_eps
    operands = Operands(input, weight, bias)
    if (plan := _plan(operands, sizes, eps)) is None:  # type: ignore[arg-type]
        return None
    arguments = (plan, operands, Options(True, 0.0, eps))
    output, _, state = _compat.profiled(plans.FORWARD, plans.forward, *arguments)
    plan.record("forward", state, False)
    statistics = plans.table(state, "statistics")
    mean, invstd = _saved(plan, statistics)
    # What torch saves is rounded, so the exact statistics travel with it.
    mean.untyped_storage().mkldnn_bn_group = (plan, statistics)  # type: ignore[attr-defined]
    return output, mean, invstd


def backward(
    grad_output: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    *sizes_and_needs: object,
) -> Gradients | None:
    *sizes, needs = sizes_and_needs
    # The op is not told eps, but the statistics can do without: they then include it.
    plan = _plan(Operands(input, weight), sizes, 1e-300)  # type: ignore[arg-type]
    shape = (sizes[0], sizes[3])
    if plan is None or (grad_output.shape, grad_output.dtype) != (input.shape, input.dtype):
        return None
    if any((t.shape, t.dtype) != (shape, plan.signature.vector_dtype) for t in (mean, invstd)):
        return None
    state = plans.new_state(plan, None)
    statistics, (weights, _) = plans.table(state, "statistics"), plans.table(state, "parameters")
    weights.fill_(1) if weight is None else weights.copy_(weight.detach())
    hint = getattr(mean.untyped_storage(), "mkldnn_bn_group", None)
    if hint and hint[1].shape == statistics.shape and _are_equal(_saved(*hint), mean, invstd):
        statistics.copy_(hint[1])[1::2] += hint[0].signature.eps
    else:
        _resume(plan, state, input, mean, invstd)
    arguments = (plan, state.backward, Saved(input), grad_output, (*needs, False))  # type: ignore[misc]
    gradients: Gradients = _compat.profiled(plans.BACKWARD, plans.backward, *arguments)
    plan.record("backward", state, False)
    return gradients[:3]


def _are_equal(saved: tuple[Tensor, Tensor], mean: Tensor, invstd: Tensor) -> bool:
    return saved[0].dtype == mean.dtype and all(map(torch.equal, saved, (mean, invstd)))


def _resume(
    plan: plans.Plan, state: plans.NormState, input: Tensor, mean: Tensor, invstd: Tensor
) -> None:
    """Measures the mean again. The saved one counts where that does not round to it."""
    state.measure(conform(input, plan.signature.geometry))
    statistics, rounding = plans.table(state, "statistics"), 8 * torch.finfo(mean.dtype).eps
    size = plan.signature.reduction.channels
    mean, invstd = (each.detach().double().repeat_interleave(size, 1) for each in (mean, invstd))
    near = (statistics[::2] - mean).abs() <= rounding * (mean.abs() + 1 / invstd)
    statistics[::2], statistics[1::2] = torch.where(near, statistics[::2], mean), invstd**-2
