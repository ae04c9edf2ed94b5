"""Our kernels under torch's own `aten::native_batch_norm` and its backward, for `enable`.

These run below autograd and every transform. A call that is unusual in any way goes to torch's
kernel, so that it gets torch's result or torch's error.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function, has_torch_function_variadic

from .. import _compat
from .._core import activations, checks, settings
from .._core.call import Gradients, Operands, Options, Saved
from .._native import plans
from .._native.geometry import dense_geometry
from .._native.plans import BACKWARD, FORWARD, Plan
from . import aten_group

_OPS = [f"native_{kind}_norm{end}" for kind in ("batch", "group") for end in ("", "_backward")]
_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_originals: list[Any] = []
_library: torch.library.Library | None = None
_serving = False


def is_serving() -> bool:
    return _serving


def serve(on: bool) -> None:
    """The caller holds a lock."""
    global _library, _serving
    _serving = on and not _compat.LACKING and bool(_compat.without_handlers)
    if _serving and _library is None:
        _originals[:] = _originals or [
            torch.library.get_kernel(f"aten::{op}", "CPU") for op in _OPS
        ]
        _library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            groups = (_or_torchs(aten_group.forward, 2), _or_torchs(aten_group.backward, 3))
            for op, kernel in zip(_OPS, (_forward, _backward, *groups), strict=True):
                _library.impl(op, kernel, "CPU")
    elif not _serving and _library is not None and threading.active_count() == 1:
        # torch's table of kernels is not safe to change while another thread reads it. So with
        # other threads about, ours stay, and pass every call on.
        _library = None
    _compat.wait_without_gil(_library is not None)


def _or_torchs(ours: Callable[..., Any], index: int) -> Callable[..., Any]:
    @_compat.never_compiled
    def kernel(*arguments: Any) -> Any:
        with _compat.without_handlers():
            result = ours(*arguments) if _serving else None
            return _originals[index].call_boxed(_CPU, *arguments) if result is None else result

    return kernel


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


@_compat.never_compiled
def _forward(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    if has_torch_function_variadic(input, weight, bias, mean, var):
        with _compat.without_handlers():
            return _forward(input, weight, bias, mean, var, training, momentum, eps)
    first = weight if weight is not None else bias if bias is not None else mean
    dtype = input.dtype
    vectors = dtype if first is None else first.dtype
    plan = _plan(input.shape, input.stride(), dtype, vectors, training, eps) if _serving else None
    result = None
    if plan is not None:
        operands, options = (
            Operands(input, weight, bias, None, mean, var),
            Options(training, momentum, eps),
        )
        if not _compat.profiler._is_profiler_enabled:
            result = plan.native.forward(operands, options, False, None, None)
        complete = (mean is None) == (var is None) and (training or mean is not None)
        if result is None and complete and _fits(plan, weight, bias, mean, var):
            result = _compat.profiled(FORWARD, plans.forward, plan, operands, options)
    if plan is None or result is None:
        arguments = (input, weight, bias, mean, var, training, momentum, eps)
        return _originals[0].call_boxed(_CPU, *arguments)  # type: ignore[no-any-return]

    output, _, state = result
    if settings.current.records is not None:
        plan.record("forward", state, False)
    if not training:
        return output, input.new_empty(0, dtype=vectors), input.new_empty(0, dtype=vectors)
    saved_mean, saved_invstd = state.saved()
    # What torch saves is rounded, which costs 7e-3 of the weight's gradient at a mean of 1000. So
    # the exact statistics travel with it.
    saved_mean.untyped_storage().mkldnn_bn_state = _Hint(plan, state)  # type: ignore[attr-defined]
    return output, saved_mean, saved_invstd


class _Hint:
    __slots__ = ("plan", "state")

    def __init__(self, plan: Plan, state: plans.NormState) -> None:
        self.plan, self.state = plan, state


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


@_compat.never_compiled
def _backward(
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
) -> Gradients:
    arguments = (
        grad_output,
        input,
        weight,
        running_mean,
        running_var,
        mean,
        invstd,
        training,
        eps,
        needs,
    )
    if has_torch_function(arguments):
        with _compat.without_handlers():
            return _backward(*arguments)
    first, second = (mean, invstd) if training else (running_mean, running_var)
    plan = state = None
    if _serving and first is not None and second is not None:
        plan = _plan(input.shape, input.stride(), input.dtype, first.dtype, training, eps)
    if plan is not None and first is not None and second is not None:
        hint = getattr(first.untyped_storage(), "mkldnn_bn_state", None)
        if hint is not None and hint.plan is plan and hint.state.agrees(first, second, weight):
            state = hint.state
        elif _fits(plan, weight, first, second):
            state = _prepare(plan, input, weight, first, second)
    if (
        plan is None
        or state is None
        or (grad_output.shape, grad_output.dtype) != (input.shape, input.dtype)
    ):
        return _originals[1].call_boxed(_CPU, *arguments)  # type: ignore[no-any-return]

    saved, wanted = Saved(input), (*needs, False)
    gradients: Gradients | None = None
    if not _compat.profiler._is_profiler_enabled:
        gradients = state.backward(saved, grad_output, wanted, None)
    if gradients is None:
        gradients = _compat.profiled(
            BACKWARD, plans.backward, plan, state.backward, saved, grad_output, wanted
        )
    if settings.current.records is not None:
        plan.record("backward", state, False)
    return gradients[:3]


def _prepare(
    plan: Plan, input: Tensor, weight: Tensor | None, first: Tensor, second: Tensor
) -> plans.NormState:
    with torch.no_grad():
        if plan.signature.source == "batch":
            return _resume(plan, Operands(input, weight), first, second)
        operands = Operands(input, weight, None, None, first, second)
        return plans.prepare(plan, operands, Options(False, 0.0, plan.signature.eps), None)
