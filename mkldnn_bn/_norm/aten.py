"""Our kernels under torch's own `aten::native_batch_norm` and its backward, for `enable`.

Each returns None for a call that is unusual in any way, which then goes to torch's kernel.
"""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from .._core import activations, checks, settings
from .._core.call import Gradients, Operands, Options
from .._native import plans
from .._native.geometry import dense_geometry
from .._native.plans import Plan
from . import aten_saved


@lru_cache(maxsize=1024)
def _plan(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    vectors: torch.dtype,
    training: bool,
    eps: float,
) -> Plan | None:
    mixed = vectors == torch.float32 and dtype.itemsize == 2
    if dtype not in checks.DTYPES or not (vectors == dtype or mixed) or not eps > 0:
        return None
    if len(shape) < 2 or 0 in shape or (training and checks.values_per_channel(shape) == 1):
        return None
    source = "batch" if training else "running"
    geometry = dense_geometry(shape, strides, dtype)
    return plans.plan_of(plans.Signature(geometry, vectors, source, eps, activations.NONE, "simd"))


def _fits(plan: Plan, *vectors: Tensor | None) -> bool:
    expected = (plan.signature.geometry.shape[1:2], plan.signature.vector_dtype, True)
    return all(
        v is None or (v.shape, v.dtype, v.is_cpu and v.stride() != (0,)) == expected
        for v in vectors
    )


def forward(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...] | None:
    first = weight if weight is not None else bias if bias is not None else mean
    dtype = input.dtype
    vectors = dtype if first is None else first.dtype
    plan = _plan(input.shape, input.stride(), dtype, vectors, training, eps)
    result = None
    if plan is not None:
        operands, options = (
            Operands(input, weight, bias, None, mean, var),
            Options(training, momentum, eps),
        )
        result = plan.native.forward(operands, options, False, None, None)
        complete = (mean is None) == (var is None) and (training or mean is not None)
        if result is None and complete and _fits(plan, weight, bias, mean, var):
            result = plans.forward(plan, operands, options)
    if plan is None or result is None:
        return None

    output, _, state = result
    plan.ran_forward(state, operands, output, settings.STOCK)
    if not training:
        return output, input.new_empty(0, dtype=vectors), input.new_empty(0, dtype=vectors)
    return output, *aten_saved.statistics(plan, state)


def _resume(plan: Plan, operands: Operands, mean: Tensor, invstd: Tensor) -> plans.NormState:
    """The state of a training forward that torch's kernel ran, or whose saved tensors were copied.

    The input is measured again. Where that does not round to what was saved, the saved one counts.
    """
    eps = plan.signature.eps
    state = plans.prepare(plan, operands, Options(True, 0.0, eps), None)
    statistics = plans.table(state, "statistics")
    exact_mean, exact_invstd = statistics[0], (statistics[1] + eps).rsqrt()
    rounding = 8 * torch.finfo(mean.dtype).eps
    near_mean = (exact_mean - mean).abs() <= rounding * (exact_mean.abs() + 1 / exact_invstd)
    near_invstd = (exact_invstd - invstd).abs() <= rounding * exact_invstd
    statistics[0] = torch.where(near_mean, exact_mean, mean)
    statistics[1] = torch.where(near_invstd, statistics[1], invstd.double() ** -2 - eps)
    return state


def backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor | None,
    invstd: Tensor | None,
    training: bool,
    eps: float,
    needs: list[bool],
) -> Gradients | None:
    first, second = (mean, invstd) if training else (running_mean, running_var)
    if first is None or second is None:
        return None
    plan = _plan(input.shape, input.stride(), input.dtype, first.dtype, training, eps)
    if plan is None or (grad_output.shape, grad_output.dtype) != (input.shape, input.dtype):
        return None
    if (state := aten_saved.state_of(plan, first, second, weight)) is None:
        if not _fits(plan, weight, first, second):
            return None
        state = _prepare(plan, input, weight, first, second)
    return aten_saved.backward(plan, state, input, weight, grad_output, needs)


def _prepare(
    plan: Plan, input: Tensor, weight: Tensor | None, first: Tensor, second: Tensor
) -> plans.NormState:
    with torch.no_grad():
        if plan.signature.source == "batch":
            return _resume(plan, Operands(input, weight), first, second)
        operands = Operands(input, weight, None, None, first, second)
        return plans.prepare(plan, operands, Options(False, 0.0, plan.signature.eps), None)
