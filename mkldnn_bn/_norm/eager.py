"""The usual route: the kernels run at once, and an `autograd.Function` then joins the graph."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from .._core import settings
from .._core.call import Gradients, Operands, Options, Saved
from .._native import plans
from .._native.geometry import geometry_of
from .._native.plans import Plan
from ..layout import BlockedTensor, blocked_geometry, is_eager_cpu
from . import higher_order

_MAX_SIGNATURES = 1024
# The plans of dense calls that passed the checks, by what those look at and a plan does not.
_checked: dict[tuple[Any, ...], Plan] = {}


class PreparedNorm(NamedTuple):
    """A call that has dealt with its statistics and read its parameters, but written no output."""

    operands: Operands
    options: Options
    plan: Plan
    state: plans.NormState
    ranks: Any


Share = Callable[[Plan], Any] | None  # makes the object through which a layer meets other ranks


def _key(input: Tensor, options: Options, engine: str) -> tuple[Any, ...]:
    return (
        input.shape,
        input.stride(),
        input.dtype,
        options.training,
        options.eps,
        options.activation,
        options.reduction,
        engine,
    )


def is_differentiated(operands: Operands) -> bool:
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        for tensor in (
            operands.input,
            operands.weight,
            operands.bias,
            operands.residual,
            operands.slope,
        ):
            if tensor is not None and getattr(tensor, "requires_grad", False):
                return True
    return False


def run_again(operands: Operands, options: Options) -> Tensor | None:
    """Runs an unchecked call that is like an earlier one. None, having changed nothing, if not."""
    input, current = operands.input, settings.current
    if getattr(input, "layout", None) is not torch.strided or input.is_nested:
        return None
    plan = _checked.get(_key(input, options, current.engine))
    if plan is None or not current.update_statistics or operands.mask is not None:
        return None
    differentiated = is_differentiated(operands)
    result = plan.native.forward(operands, options, differentiated, None, None)
    if result is None:
        return None
    plan.ran_forward(result[2], operands, result[0], options.layer)
    output: Tensor = joined(operands, (plan, result, None)) if differentiated else result[0]
    return output


def _remember(input: Tensor, options: Options, plan: Plan) -> None:
    if plan.signature.masked:
        return
    if len(_checked) >= _MAX_SIGNATURES:
        _checked.clear()
    _checked[_key(input, options, plan.signature.engine)] = plan


def _measure(options: Options, ranks: Any) -> plans.Measure:
    return partial(ranks.share_statistics, row=options.moments) if ranks else None


def prepare_again(operands: Operands, options: Options) -> PreparedNorm | None:
    """Prepares an unchecked call like an earlier one. None, having changed nothing, if not."""
    input, weight = operands.input, operands.weight
    plan = _checked.get(_key(input, options, "simd"))
    if plan is None or options.group is not None or not settings.current.update_statistics:
        return None
    unsavable = input.is_inference() or (weight is not None and weight.is_inference())
    if unsavable and is_differentiated(operands):
        return None
    state = plan.native.prepare(operands, options, None)
    return None if state is None else PreparedNorm(operands, options, plan, state, None)


def prepare(operands: Operands, options: Options, share: Share = None) -> PreparedNorm:
    """The first half of a checked call on a dense tensor, with no residual."""
    geometry: Any = geometry_of(operands.input)
    plan = plans.plan_for(operands, options, geometry, "simd")
    if is_differentiated(operands):
        _savable(operands)
    ranks = share(plan) if share else None
    measure = _measure(options, ranks)
    state = plans.prepare(plan, operands, options, measure)
    if not ranks:
        _remember(operands.input, options, plan)
    return PreparedNorm(operands, options, plan, state, ranks)


def finish(operands: Operands, options: Options) -> Tensor:
    """The second half of the call `options.prepared`, now with what follows it."""
    prepared, branch = options.prepared, options.branch
    if branch is not None:
        operands = operands._replace(residual=_stand_in(branch))
    plan = plans.with_activation(prepared.plan, options.activation)
    if differentiated := is_differentiated(operands):
        operands = _savable(operands)
    arguments = (plan, operands, prepared.state, differentiated, branch and branch.state)
    result = plans.finish(*arguments)
    plan.ran_forward(result[2], operands, result[0], options.layer, branch)
    return joined(operands, (plan, result, prepared.ranks)) if differentiated else result[0]


def _stand_in(branch: PreparedNorm) -> Tensor:
    """The branch's input, in the place that its output would have in the graph."""
    branch.plan.record("forward", branch.state, True, branch.options.layer)
    values: Tensor = branch.operands.input.detach()
    if not is_differentiated(branch.operands):
        return values
    return joined(branch.operands, (branch.plan, (values, None, branch.state), branch.ranks))


def joined(operands: Operands, ran: tuple[Any, ...]) -> Tensor:
    """`ran` has the plan, its result, and the other ranks if there are any."""
    leaves = (operands.input, operands.weight, operands.bias, operands.residual, operands.slope)
    return _join(*leaves, (*ran, operands.mask))  # type: ignore[no-any-return]


def run(operands: Operands, options: Options, share: Share = None) -> Any:
    """Runs a checked call, whose residual is like its input."""
    given, engine = operands.input, settings.current.engine
    if isinstance(given, BlockedTensor):
        geometry = blocked_geometry(given.shape, given.dtype, given.block)
        residual = None if operands.residual is None else operands.residual.data
        operands = operands._replace(input=given.data, residual=residual)
    else:
        geometry = geometry_of(given)  # type: ignore[assignment]
    plan = plans.plan_for(operands, options, geometry, engine)
    differentiated = is_differentiated(operands)
    if differentiated:
        operands = _savable(operands)
    ranks = share(plan) if share else None
    arguments = (plan, operands, options, differentiated, _measure(options, ranks))
    result = plans.forward(*arguments)
    if operands.input is given and not given.is_mkldnn and not ranks:
        _remember(given, options, plan)
    output, _, state = result
    plan.ran_forward(state, operands, output, options.layer)
    if differentiated:
        output = joined(operands, (plan, result, ranks))
    return (
        BlockedTensor(output, given.shape, given.block)
        if geometry.block and operands.input is not given
        else output
    )


def _savable(operands: Operands) -> Operands:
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
        slope: Tensor | None,
        ran: tuple[Plan, tuple[Tensor, Tensor | None, plans.NormState], Any, Tensor | None],
    ) -> Tensor:
        # The output is never saved, because models modify it in place. Backward works out the
        # activation's input again, or reads a bit per value where that would need the residual.
        plan, (output, relu_bits, state), ranks, mask = ran
        signature = plan.signature
        recomputed = relu_bits is None and signature.activation.name != "none"
        frozen = signature.source == "running" and not any(ctx.needs_input_grad[1:3])
        unread = frozen and not recomputed and state.engine == "simd" and not input.is_mkldnn
        # The state has the parameters' values. Their tensors serve higher derivatives, and as in
        # stock, autograd watches the weight for changes and not the bias.
        ctx.save_for_backward(
            None if unread else input,
            residual if recomputed else None,
            relu_bits,
            None if frozen else weight,
            mask,
        )
        ctx.call = (plan, state, ranks, bias, slope, residual is not None)
        ctx.set_materialize_grads(False)
        return output

    @staticmethod
    @_compat.never_compiled
    def backward(ctx: Any, grad_output: Tensor | None) -> Gradients:
        plan, state, ranks, bias, slope, added = ctx.call
        input, residual, relu_bits, weight, mask = ctx.saved_tensors
        saved, needs = Saved(input, residual, relu_bits), ctx.needs_input_grad
        if plan.signature.source == "running" and needs[1]:
            # With fixed statistics only the parameters need sums, and saliency maps want neither.
            wanted = [
                need and _compat.is_wanted(ctx, place) for place, need in enumerate(needs[1:3], 1)
            ]
            needs = (needs[0], *wanted, *needs[3:])
        if slope is not None or ranks:  # these write to the state, which threads may share
            state = plans.NormState(plan.native, state)
        gradients = ranks and ranks.backward(state, saved, grad_output, needs)
        if gradients is None:
            if grad_output is None:
                return (None,) * len(needs)
            if torch.is_grad_enabled() or not is_eager_cpu(grad_output):
                forward = higher_order.Forward(plan, state, saved, weight, bias, slope, mask)
                return (*higher_order.backward(forward, grad_output, needs), None)
            if input is None or not input.is_mkldnn:
                arguments: Any = (saved, grad_output, needs, None)
                gradients = state.backward(*arguments)
        if gradients is None:
            arguments = (plan, state.backward, saved, grad_output, needs)
            gradients = plans.backward(*arguments)
        if settings.current.records is not None:
            plan.record("backward", state, added)
        if (verifier := settings.current.verifier) is not None and grad_output is not None:
            forward = higher_order.Forward(plan, state, saved, weight, bias, slope, mask)
            slopes = [plans.table(state, "slopes")[1]] * needs[4]
            verifier.norm_backward(forward, grad_output, (*gradients, *slopes))
        if needs[4] and grad_output is not None:
            grad_slope = plans.table(state, "slopes")[1].sum_to_size(slope.shape)
            return (*gradients, grad_slope.to(slope.dtype, copy=True), None)
        return (*gradients, None, None)


_join = _compat.direct_apply(MkldnnBnBatchNorm)
