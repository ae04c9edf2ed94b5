"""Our kernels under torch's own `aten::native_group_norm` and its backward, for `enable`.

Each returns None for a call that is unusual in any way, which then goes to torch's kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from .. import _compat
from .._core import checks, settings
from .._core.activations import NONE
from .._core.call import Gradients, Operands, Options, Reduction
from .._native import plans
from .._native.geometry import Geometry
from .._native.memory import conform
from . import aten_saved


def is_profitable(shape: Sequence[int]) -> bool:
    """Each sample is a call of the kernels, and each of its channels has constants of its own."""
    batch, channels, positions = shape[0], shape[1], math.prod(shape[2:])
    small = positions < 32 or channels * positions < 4096
    return batch * channels > 0 and positions > 1 and not (small and batch * channels > 1024)


def gains_alone(geometry: Geometry) -> bool:
    """In NCHW, torch sums a group's short channels as one run."""
    batch, channels, *sides = geometry.shape
    return geometry.layout != "contiguous" or math.prod(sides) >= 512 or batch * channels <= 1024


def _plan(operands: Operands, sizes: Sequence[int], eps: float) -> plans.Plan | None:
    input, vectors = operands.input, [each for each in operands[1:3] if each is not None]
    dtype = vectors[0].dtype if vectors else input.dtype
    if not all((v.shape, v.dtype, v.is_cpu) == (input.shape[1:2], dtype, True) for v in vectors):
        return None
    return _decide(input.shape, input.stride(), input.dtype, dtype, eps, *sizes)


@lru_cache(maxsize=1024)
def _decide(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    vectors: torch.dtype,
    eps: float,
    *sizes: int,
) -> plans.Plan | None:
    batch, channels, positions, groups = sizes
    if not (
        dtype in checks.DTYPES
        and (vectors == dtype or (vectors == torch.float32 and dtype.itemsize == 2))
        and (*shape[:2], math.prod(shape[2:])) == (batch, channels, positions)
        and min(groups, eps) > 0 == channels % groups
        and is_profitable(shape)
    ):
        return None
    like = torch.empty_strided(shape, strides, device="meta")
    geometry = Geometry.of(shape, dtype, 0, _compat.suggest_memory_format(like))
    reduction = Reduction(1, channels // groups)
    signature = plans.Signature(geometry, vectors, "batch", eps, NONE, "simd", reduction)
    return plans.plan_of(signature) if gains_alone(geometry) else None


def forward(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes_and_eps: float
) -> tuple[Tensor, ...] | None:
    *sizes, eps = sizes_and_eps
    operands = Operands(input, weight, bias)
    if (plan := _plan(operands, sizes, eps)) is None:  # type: ignore[arg-type]
        return None
    options = Options(True, 0.0, eps)
    output, _, state = plan.native.forward(operands, options, False, None, None) or plans.forward(
        plan, operands, options
    )
    plan.ran_forward(state, operands, output, settings.STOCK)
    return output, *aten_saved.statistics(plan, state)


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
    if (state := aten_saved.state_of(plan, mean, invstd, weight)) is None:
        if any((t.shape, t.dtype) != (shape, plan.signature.vector_dtype) for t in (mean, invstd)):
            return None
        state = _resumed(plan, Operands(input, weight), mean, invstd)
    return aten_saved.backward(plan, state, input, weight, grad_output, needs)  # type: ignore[arg-type]


def _resumed(plan: plans.Plan, operands: Operands, mean: Tensor, invstd: Tensor) -> plans.NormState:
    """Measures the mean again. The saved one counts where that does not round to it."""
    state = plans.new_state(plan, None)
    weights, _ = plans.table(state, "parameters")
    weights.fill_(1) if operands.weight is None else weights.copy_(operands.weight.detach())
    state.measure(conform(operands.input, plan.signature.geometry))
    statistics, rounding = plans.table(state, "statistics"), 8 * torch.finfo(mean.dtype).eps
    size = plan.signature.reduction.channels
    mean, invstd = (each.detach().double().repeat_interleave(size, 1) for each in (mean, invstd))
    near = (statistics[::2] - mean).abs() <= rounding * (mean.abs() + 1 / invstd)
    statistics[::2], statistics[1::2] = torch.where(near, statistics[::2], mean), invstd**-2
    return state
