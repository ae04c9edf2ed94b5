"""The usual route: the kernels run at once, and an `autograd.Function` then joins the graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._core import settings
from .._core.call import Gradients, Operands, Options, Saved
from .._native import plans
from .._native.geometry import geometry_of
from .._native.plans import BACKWARD, FORWARD, Plan
from ..layout import BlockedTensor, blocked_geometry, is_plain
from . import higher_order

_MAX_SIGNATURES = 1024
# The plans of dense calls that passed the checks, by what those look at and a plan does not.
_checked: dict[tuple[Any, ...], Plan] = {}


def _key(input: Tensor, options: Options, engine: str) -> tuple[Any, ...]:
    return (
        input.shape,
        input.stride(),
        input.dtype,
        options.training,
        options.eps,
        options.activation,
        engine,
    )


def _is_differentiated(operands: Operands) -> bool:
    if torch.is_grad_enabled():
        for tensor in (operands.input, operands.weight, operands.bias, operands.residual):
            if getattr(tensor, "requires_grad", False):
                return True
    return False


def run_again(operands: Operands, options: Options) -> Tensor | None:
    """Runs an unchecked call that is like an earlier one. None, having changed nothing, if not."""
    input, current = operands.input, settings.current
    if getattr(input, "layout", None) is not torch.strided or input.is_nested:
        return None
    plan = _checked.get(_key(input, options, current.engine))
    if plan is None or not current.update_statistics or _compat.profiler._is_profiler_enabled:
        return None
    differentiated = _is_differentiated(operands)
    result = plan.native.forward(operands, options, differentiated, None, None)
    if result is None:
        return None
    if current.records is not None:
        plan.record("forward", result[2], operands.residual is not None, options.layer)
    if not differentiated:
        return result[0]
    return _join(input, operands.weight, operands.bias, operands.residual, plan, result, None)  # type: ignore[no-any-return]


def run(operands: Operands, options: Options, share: Callable[[Plan], Any] | None = None) -> Any:
    """Runs a checked call, whose residual is like its input.

    `share` makes the object through which a synchronised layer meets the other ranks.
    """
    given, engine = operands.input, settings.current.engine
    if isinstance(given, BlockedTensor):
        geometry = blocked_geometry(given.shape, given.dtype, given.block)
        residual = None if operands.residual is None else operands.residual.data
        operands = operands._replace(input=given.data, residual=residual)
    else:
        geometry = geometry_of(given)  # type: ignore[assignment]
    plan = plans.plan_for(operands, options, geometry, engine)
    differentiated = _is_differentiated(operands)
    if differentiated:
        operands = _savable(operands, options)
    ranks = share(plan) if share else None
    begin = ranks.share_statistics if ranks else None
    result = _compat.profiled(
        FORWARD, plans.forward, plan, operands, options, differentiated, begin
    )
    if operands.input is given and not given.is_mkldnn and not ranks:
        if len(_checked) >= _MAX_SIGNATURES:
            _checked.clear()
        _checked[_key(given, options, engine)] = plan
    output, _, step = result
    plan.record("forward", step, operands.residual is not None, options.layer)
    if differentiated:
        leaves = (operands.input, operands.weight, operands.bias, operands.residual)
        output = _join(*leaves, plan, result, ranks)
    return (
        BlockedTensor(output, given.shape, given.block)
        if geometry.block and operands.input is not given
        else output
    )


def _savable(operands: Operands, options: Options) -> Operands:
    """Autograd would object to an inference tensor only after the statistics were updated."""
    for name in ("input", "weight"):
        if (tensor := getattr(operands, name)) is not None and tensor.is_inference():
            raise RuntimeError(
                f"Inference tensors cannot be saved for backward, got one as {name}. "
                "Clone it outside inference mode."
            )
    if operands.residual is not None and operands.residual.is_inference():
        return operands._replace(residual=operands.residual.clone())  # torch's add takes one
    return operands


class MkldnnBnBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        plan: Plan,
        result: tuple[Tensor, Tensor | None, plans.Step],
        ranks: Any,
    ) -> Tensor:
        # The output is never saved, because models modify it in place. Backward works out the
        # activation's input again, or reads a mask where that would need the residual.
        output, mask, step = result
        recomputed = mask is None and plan.signature.activation.name != "none"
        # The step has the parameters' values. Their tensors serve higher derivatives, and as in
        # stock, autograd watches the weight for changes and not the bias.
        ctx.save_for_backward(input, residual if recomputed else None, mask, weight)
        ctx.state = (plan, step, ranks, bias, residual is not None)
        ctx.set_materialize_grads(False)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> Gradients:
        plan, step, ranks, bias, added = ctx.state
        input, residual, mask, weight = ctx.saved_tensors
        saved, needs = Saved(input, residual, mask), ctx.needs_input_grad
        if ranks is not None:
            gradients = _compat.profiled(BACKWARD, ranks.backward, step, saved, grad_output, needs)
        elif grad_output is None:
            return (None,) * len(needs)
        elif torch.is_grad_enabled() or not is_plain(grad_output):
            forward = higher_order.Forward(plan, step, saved, weight, bias)
            return (*higher_order.backward(forward, grad_output, needs), None, None, None)
        elif (
            input.is_mkldnn
            or _compat.profiler._is_profiler_enabled
            or (gradients := step.backward(saved, grad_output, needs, None)) is None
        ):
            arguments = (plan, step.backward, saved, grad_output, needs)
            gradients = _compat.profiled(BACKWARD, plans.backward, *arguments)
        if settings.current.records is not None:
            plan.record("backward", step, added)
        return (*gradients, None, None, None)


_join = _compat.direct_apply(MkldnnBnBatchNorm)
