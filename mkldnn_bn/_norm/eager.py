"""The usual route: the kernels run at once, and the call then joins the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _runs
from .._core import settings
from .._core.activations import Activation
from .._core.call import Gradients, Operands, Options, Saved
from .._native import plans
from .._native.geometry import geometry_of, outline_of
from .._native.plans import Plan, Run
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
        outline_of(input),
        options.training,
        options.eps,
        options.activation,
        options.reduction,
        engine,
    )


def is_differentiated(operands: Operands) -> bool:
    return _runs.needs_graph((*operands[:4], operands.slope))


def run_again(operands: Operands, options: Options) -> Tensor | None:
    """Runs an unchecked call that is like an earlier one. None, having changed nothing, if not."""
    input, current = operands.input, settings.current
    if getattr(input, "layout", None) is not torch.strided:
        return None
    plan = _checked.get(_key(input, options, current.engine))
    if plan is None or not current.update_statistics or operands.mask is not None:
        return None
    differentiated = is_differentiated(operands)
    result = plan.native.forward(operands, options, differentiated, None, None)
    if result is None:
        return None
    plan.ran_forward(result[2], operands, result[0], options.layer)
    if differentiated:
        plans.add_norm(_runs.of_one_call(), NormCall, plan, operands, result, None)
    return result[0]


def _remember(input: Tensor, options: Options, plan: Plan) -> None:
    if plan.signature.masked:
        return
    if len(_checked) >= _MAX_SIGNATURES:
        _checked.clear()
    _checked[_key(input, options, plan.signature.engine)] = plan


def _measure(options: Options, ranks: Any) -> plans.Measure:
    return partial(ranks.share_statistics, row=options.moments) if ranks else None


def prepare_again(
    operands: Operands, options: Options, moments: Tensor | None, run: Run
) -> PreparedNorm | None:
    """Prepares an unchecked call like an earlier one. None, having changed nothing, if not."""
    input, weight = operands.input, operands.weight
    plan = _checked.get(_key(input, options, "simd"))
    if plan is None or options.group is not None or not settings.current.update_statistics:
        return None
    unsavable = input.is_inference() or (weight is not None and weight.is_inference())
    if unsavable and is_differentiated(operands):
        return None
    state = plan.native.prepare(operands, options, moments, None, run)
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


def finish(
    prepared: PreparedNorm,
    operands: Operands,
    activation: Activation,
    branch: PreparedNorm | None,
    run: Run,
) -> Tensor:
    """The second half of a call, now with what follows it. `branch` makes its residual."""
    _, options, plan, state, ranks = prepared
    if branch is not None:
        operands = operands._replace(residual=_stand_in(branch, run))
    plan = plans.with_activation(plan, activation)
    differentiated, of_branch = is_differentiated(operands), branch and branch.state
    result = plan.native.finish(operands, state, differentiated, of_branch, run)
    if result is None:
        run.close()
        operands = _savable(operands) if differentiated else operands
        result = plans.finish(plan, operands, state, differentiated, of_branch)
    plan.ran_forward(result[2], operands, result[0], options.layer, branch, run)
    if differentiated:
        plans.add_norm(run, NormCall, plan, operands, result, ranks)
    else:
        run.flush()  # so that its input is not kept
    return result[0]


def _stand_in(branch: PreparedNorm, run: Run) -> Tensor:
    """The branch's input, in the place that its output would have in the graph."""
    operands, options, plan, state, ranks = branch
    plan.record("forward", state, True, options.layer)
    values: Tensor = operands.input.detach()
    if is_differentiated(operands):
        plans.add_norm(run, NormCall, plan, operands, (values, None, state), ranks)
    return values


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
        plans.add_norm(_runs.of_one_call(), NormCall, plan, operands, result, ranks)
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


class NormCall(NamedTuple):
    """A call of a run, for a backward that is unusual or watched. Its leaves are the input, the
    weight, the bias, the residual and the slope."""

    plan: Plan
    state: plans.NormState
    ranks: Any
    bias: Tensor | None
    slope: Tensor | None
    added: bool

    def backward(self, tensors: Sequence[Any], incoming: Sequence[Any], needs: Any) -> Gradients:
        (plan, state, ranks, bias, slope, added), (grad_output,) = self, incoming
        saved, (weight, mask) = Saved(*tensors[:3]), tensors[3:]
        if slope is not None or ranks:  # these write to the state, which threads may share
            state = plans.NormState(plan.native, state)
        forward = higher_order.Forward(plan, state, saved, weight, bias, slope, mask)
        gradients = ranks and ranks.backward(state, saved, grad_output, needs)
        if gradients is None:
            if grad_output is None:
                return ()
            if torch.is_grad_enabled() or not is_eager_cpu(grad_output):
                return higher_order.backward(forward, grad_output, needs)
            gradients = plans.backward(plan, state.backward, saved, grad_output, needs)
        plan.record("backward", state, added)
        if (verifier := settings.current.verifier) is not None and grad_output is not None:
            slopes = [plans.table(state, "slopes")[1]] * needs[4]
            verifier.norm_backward(forward, grad_output, (*gradients, *slopes))
        if slope is not None and needs[4] and grad_output is not None:
            grad_slope = plans.table(state, "slopes")[1].sum_to_size(slope.shape)
            return *gradients, grad_slope.to(slope.dtype, copy=True)
        return gradients  # type: ignore[no-any-return]
