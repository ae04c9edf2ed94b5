"""Says which calls of torch's own batch and group norm run on our kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from .._core import checks, settings
from .._core.activations import NONE
from .._core.call import Operands, Reduction, Saved
from .._native import gates, plans
from .._native.geometry import Geometry, memory_format_of, spec
from .._norm import small_samples
from .._norm.higher_order import Forward
from .override import Outcome, Override

# Group norm's backward is not told eps, but the statistics can do without: they then include it.
_NO_EPS = 1e-300


class _Call(NamedTuple):
    """Of any of the four ops, with nothing checked."""

    operands: Operands
    measures: bool
    eps: float
    sizes: Sequence[int] = ()  # of a group norm: the batch, channels, positions and groups
    # In backward.
    gradient: Tensor | None = None
    saved: tuple[Any, ...] = ()  # the mean and the inverse deviation, if it measures
    wants_input: bool = True  # its gradient


def _batch(*arguments: Any) -> _Call:
    input, weight, bias, mean, var, training, _, eps = arguments
    return _Call(Operands(input, weight, bias, None, mean, var), training, eps)


def _batch_backward(*arguments: Any) -> _Call:
    gradient, input, weight, running_mean, running_var, mean, invstd, training, eps, _ = arguments
    if training:
        return _Call(Operands(input, weight), True, eps, (), gradient, (mean, invstd))
    operands = Operands(input, weight, None, None, running_mean, running_var)
    return _Call(operands, False, eps, (), gradient)


def _group(*arguments: Any) -> _Call:
    return _Call(Operands(*arguments[:3]), True, arguments[7], arguments[3:7])


def _group_backward(*arguments: Any) -> _Call:
    gradient, input, mean, invstd, weight = arguments[:5]
    of_backward = (gradient, (mean, invstd), any(arguments[9][:1]))
    return _Call(Operands(input, weight), True, _NO_EPS, arguments[5:9], *of_backward)


def _saved_shape(call: _Call) -> tuple[int, ...]:
    if call.sizes:
        return call.sizes[0], call.sizes[3]
    return (call.operands.input.shape[1] * call.measures,)


def _is_usual(call: _Call, dtype: torch.dtype) -> bool:
    """`dtype` is that of its vectors."""
    input, mean, var = call.operands.input, call.operands.running_mean, call.operands.running_var
    vectors = [each for each in call.operands[1:] if each is not None]
    return (
        input.dtype in checks.DTYPES
        and (dtype == input.dtype or (dtype == torch.float32 and input.itemsize == 2))
        and call.eps > 0
        and input.dim() >= 2
        and input.numel() > 0
        and (mean is None) == (var is None)
        and (call.measures or mean is not None)
        and all((v.shape, v.dtype) == (input.shape[1:2], dtype) for v in vectors)
        and all(v.stride() != (0,) for v in vectors)
        and all(
            t is not None and (t.shape, t.dtype) == (_saved_shape(call), dtype) for t in call.saved
        )
    )


def _memory_format(call: _Call) -> torch.memory_format:
    """Of stock's result. It matters where an axis of length 1 lets the input pass for either."""
    input, gradient = call.operands.input, call.gradient
    suggested = _compat.suggest_memory_format(input)
    if call.sizes or (
        gradient is not None
        and not (
            _compat.suggest_memory_format(gradient) == suggested
            and gradient.is_contiguous(memory_format=memory_format_of(gradient))
        )
    ):
        return suggested
    return memory_format_of(input)


def _plan(call: _Call) -> plans.Plan | None:
    input = call.operands.input
    if input is None:
        return None
    vectors = (each for each in (*call.operands[1:], *call.saved) if each is not None)
    dtype, shape = next(vectors, input).dtype, input.shape
    if not _is_usual(call, dtype):
        return None
    geometry = Geometry.of(shape, input.dtype, 0, _memory_format(call))
    source = "batch" if call.measures else "running"
    signature = plans.Signature(geometry, dtype, source, call.eps, NONE, "simd")
    if not call.sizes:
        is_alone = call.measures and checks.values_per_channel(shape) == 1
        return None if is_alone else plans.plan_of(signature)
    *sizes, groups = call.sizes
    if [*shape[:2], math.prod(shape[2:])] != sizes or groups < 1 or shape[1] % groups:
        return None
    breaks_torch = not call.wants_input and geometry.layout != "contiguous"  # it would crash
    gains = small_samples.is_profitable(shape) and small_samples.gains_alone(geometry)
    if not (gains or breaks_torch):
        return None
    return plans.plan_of(signature._replace(reduction=Reduction(1, shape[1] // groups)))


def _route(read: Callable[..., _Call], backward: bool, *arguments: Any) -> gates.Route | None:
    call = read(*arguments)
    input, gradient = call.operands.input, call.gradient
    if (plan := _plan(call)) is None:
        return None
    if backward and (
        gradient is None
        or (gradient.shape, gradient.dtype, len(arguments[-1])) != (input.shape, input.dtype, 3)
    ):
        return None
    shape = _saved_shape(call)
    saved = spec(shape, (*shape[1:], 1), plan.signature.vector_dtype)
    return gates.norm_route(plan.native, saved, backward)


def _watch(read: Callable[..., _Call], outcome: Outcome | None, *arguments: Any) -> None:
    call = read(*arguments)
    if outcome is None or (plan := _plan(call)) is None:
        return
    (results, statistics), operands = outcome, call.operands
    state, verifier = plans.NormState(plan.native), settings.current.verifier
    if verifier is not None:
        with _compat.unobserved():
            rows = torch.frombuffer(bytearray(statistics), dtype=torch.float64)
            plans.restore(state, rows, operands.weight, operands.bias)
    if call.gradient is None:
        return plan.ran_forward(state, operands, results[0], settings.STOCK)
    plan.record("backward", state, False)
    if verifier is not None:
        forward = Forward(plan, state, Saved(operands.input), operands.weight, None)
        verifier.norm_backward(forward, call.gradient, (*results, None))


OVERRIDES = tuple(
    Override(
        f"aten::{op}", signature, partial(_route, read, "B" in signature), partial(_watch, read)
    )
    for op, signature, read in (
        ("native_batch_norm", "TTTTTbxd", _batch),
        ("native_batch_norm_backward", "TTTTTTTbdB", _batch_backward),
        ("native_group_norm", "TTTiiiid", _group),
        ("native_group_norm_backward", "TTTTTiiiiB", _group_backward),
    )
)
