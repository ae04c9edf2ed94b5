"""The usual route: the kernels run at once, and an `autograd.Function` then joins the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat, _runs
from .._core import settings
from .._core.call import Gradients, Operands, Options, Saved
from .._native import plans
from .._native.geometry import geometry_of
from .._native.plans import Plan
from .._runs import Run
from ..layout import BlockedTensor, blocked_geometry, is_eager_cpu
from . import higher_order

_MAX_SIGNATURES = 1024
# Their places among the leaves. With fixed statistics only they need sums, and saliency maps want
# neither.
_PARAMETERS = (1, 2)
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
    leaves = (operands.input, operands.weight, operands.bias, operands.residual, operands.slope)
    return _runs.needs_graph(leaves)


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
    output: Tensor = joined(operands, plan, result) if differentiated else result[0]
    return output


def _remember(input: Tensor, options: Options, plan: Plan) -> None:
    if plan.signature.masked:
        return
    if len(_checked) >= _MAX_SIGNATURES:
        _checked.clear()
    _checked[_key(input, options, plan.signature.engine)] = plan


def _measure(options: Options, ranks: Any) -> plans.Measure:
    return partial(ranks.share_statistics, row=options.moments) if ranks else None


def prepare_again(
    operands: Operands, options: Options, queue: plans.Queue | None = None
) -> PreparedNorm | None:
    """Prepares an unchecked call like an earlier one. None, having changed nothing, if not."""
    input, weight = operands.input, operands.weight
    plan = _checked.get(_key(input, options, "simd"))
    if plan is None or options.group is not None or not settings.current.update_statistics:
        return None
    unsavable = input.is_inference() or (weight is not None and weight.is_inference())
    if unsavable and is_differentiated(operands):
        return None
    state = plan.native.prepare(operands, options, None, queue)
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


def finish(operands: Operands, options: Options, run: Run | None = None) -> Tensor:
    """The second half of the call `options.prepared`, now with what follows it."""
    prepared, branch = options.prepared, options.branch
    queue = None if run is None else run.open()
    if branch is not None:
        operands = operands._replace(residual=_stand_in(branch, run))
    plan = plans.with_activation(prepared.plan, options.activation)
    if differentiated := is_differentiated(operands):
        operands = _savable(operands)
    arguments = (plan, operands, prepared.state, differentiated, branch and branch.state)
    result = plans.finish(*arguments, queue)
    plan.ran_forward(result[2], operands, result[0], options.layer, branch)
    return joined(operands, plan, result, prepared.ranks, run) if differentiated else result[0]


def _stand_in(branch: PreparedNorm, run: Run | None) -> Tensor:
    """The branch's input, in the place that its output would have in the graph."""
    branch.plan.record("forward", branch.state, True, branch.options.layer)
    values: Tensor = branch.operands.input.detach()
    if not is_differentiated(branch.operands):
        return values
    return joined(branch.operands, branch.plan, (values, None, branch.state), branch.ranks, run)


def joined(
    operands: Operands,
    plan: Plan,
    result: tuple[Tensor, Tensor | None, plans.NormState],
    ranks: Any = None,
    run: Run | None = None,
) -> Tensor:
    """Gives the output its place in the graph: in `run`, or else with a node of its own."""
    (input, weight, bias, residual), (output, relu_bits, state) = operands[:4], result
    # The output is never saved, because models modify it in place. Backward works out the
    # activation's input again, or reads a bit per value where that would need the residual.
    recomputed = relu_bits is None and plan.signature.activation.name != "none"
    is_fixed = plan.signature.source == "running"
    frozen = is_fixed and not any(
        each is not None and each.requires_grad for each in (weight, bias)
    )
    unread = frozen and not recomputed and state.engine == "simd" and not input.is_mkldnn
    # The state has the parameters' values. Their tensors serve higher derivatives, and as in
    # stock, autograd watches the weight for changes and not the bias.
    saved = (
        None if unread else input,
        residual if recomputed else None,
        relu_bits,
        None if frozen else weight,
        operands.mask,
    )
    call = NormCall(plan, state, ranks, bias, operands.slope, residual is not None)
    leaves = (input, weight, bias, residual, operands.slope)
    if run is None:
        return _join((call, output, saved), *leaves)  # type: ignore[no-any-return]
    run.add(call, leaves, (output,), saved, _PARAMETERS if is_fixed else ())
    if unread:
        run.flush()  # so that its input is not kept
    return output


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
        output = joined(operands, plan, result, ranks)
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
    """What is left of a call for its backward. Its leaves are the input, the weight, the bias, the
    residual and the slope."""

    plan: Plan
    state: plans.NormState
    ranks: Any
    bias: Tensor | None
    slope: Tensor | None
    added: bool

    @property
    def nbytes(self) -> int:
        return self.plan.signature.geometry.nbytes

    def enqueue_backward(
        self, tensors: Sequence[Any], incoming: Sequence[Any], needs: Any, queue: plans.Queue | None
    ) -> Gradients | None:
        if self.ranks is not None or self.slope is not None or incoming[0] is None:
            return None
        return self.state.backward(tensors, incoming[0], needs, None, queue)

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


class MkldnnBnBatchNorm(torch.autograd.Function):
    """A layer on its own, for which a run would be the slower."""

    @staticmethod
    def forward(ctx: Any, ran: tuple[NormCall, Tensor, tuple[Any, ...]], *leaves: Any) -> Tensor:
        ctx.call, output, saved = ran
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return output

    @staticmethod
    @_compat.never_compiled
    def backward(ctx: Any, gradient: Tensor | None) -> Gradients:
        call, saved, needs = ctx.call, ctx.saved_tensors, list(ctx.needs_input_grad[1:])
        if call.plan.signature.source == "running" and needs[1]:
            for place in _PARAMETERS:
                needs[place] = needs[place] and _compat.will_run(ctx.next_functions[place][0])
        arguments = (saved, (gradient,), needs)
        is_plain = _runs.is_plain([gradient]) and not plans.is_opaque(saved[0])
        found = call.enqueue_backward(*arguments, None) if is_plain else None
        return None, *(*(found or call.backward(*arguments)), *[None] * 5)[:5]


_join = _compat.direct_apply(MkldnnBnBatchNorm)
