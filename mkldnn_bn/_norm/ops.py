"""The kernels as functional `torch.library` ops, for `torch.compile` and dispatch modes.

The Autograd kernels are written out, because `register_autograd` has no hook for forward mode
and would drop tangents.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat, _runs
from .._compat import checkpointing
from .._core import activations, checks, settings
from .._core.call import Gradients, Operands, Options, Reduction, Saved
from .._native import plans
from .._native.geometry import dense_geometry, memory_format_of
from . import reference, running
from .higher_order import Forward

_OPERANDS = "Tensor input, Tensor? weight, Tensor? bias, Tensor? residual"
_OPTIONS = (
    "bool training, float eps, str? activation, float negative_slope, str engine,"
    " int samples=0, int channels=1, Tensor? mask=None"
)

_library = torch.library.Library("mkldnn_bn", "DEF")
# Returns the output and float64 statistics [2 * segments, C]. In training the running ones are not
# touched. `negative_slope` is the activation's parameter, whichever that is. `samples` and
# `channels` are those of a `Reduction`.
_library.define(
    f"batch_norm({_OPERANDS}, Tensor? running_mean, Tensor? running_var, {_OPTIONS})"
    " -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
# Returns the operands' gradients; one that `output_mask` leaves out has no elements.
_library.define(
    f"batch_norm_backward({_OPERANDS}, Tensor grad_output, Tensor statistics,"
    f" bool[4] output_mask, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
_forward_op = torch.ops.mkldnn_bn.batch_norm.default
_backward_op = torch.ops.mkldnn_bn.batch_norm_backward.default


class _Options(NamedTuple):
    """The arguments with which both schemas end."""

    training: bool
    eps: float
    activation: str | None
    parameter: float
    engine: str
    samples: int = 0
    channels: int = 1
    mask: Tensor | None = None


def run(operands: Operands, options: Options) -> Tensor:
    given = (None, None) if options.training else (operands.running_mean, operands.running_var)
    name, parameter = activations.public_name(options.activation), options.activation.parameter
    rest = (settings.current.engine, options.reduction.samples, options.reduction.channels)
    raw = _Options(options.training, options.eps, name, parameter, *rest, operands.mask)
    leaves = operands[:4]
    # A checkpoint's second run ends as its last tensor is saved, and stock has updated by then.
    joins_last = checkpointing.decisions() is not None and torch.is_grad_enabled()
    if joins_last:
        with torch.no_grad():
            results = _forward_op(*leaves, *given, *raw)
    else:
        results = _forward_op(*leaves, *given, *raw)
    for buffer, value in running.updates(operands, options, results[1]):
        buffer.copy_(value)
    if joins_last:
        call = _Call(operands, options, raw, results=results)
        results = MkldnnBnBatchNormOp.apply(*leaves, call)
    return results[0]  # type: ignore[no-any-return]


class _Call(NamedTuple):
    """A checked call of either op. In backward, the running statistics are the saved ones."""

    operands: Operands
    options: Options
    raw: _Options
    grad_output: Any = None
    statistics: Any = None
    needs: Any = None
    results: Any = None  # of forward, if it has run already


def _checked(operands: Operands, raw: _Options) -> _Call:
    input = operands.input
    activation = activations.parse(raw.activation)._replace(parameter=raw.parameter)
    settings.check_engine(raw.engine)
    reduction = Reduction(raw.samples, raw.channels)
    grouped = raw.channels > 1 and raw.samples == 1 and input.size(1) % raw.channels == 0
    if raw.samples < 0 or not (raw.channels == 1 or grouped) or (raw.samples and not raw.training):
        raise RuntimeError(
            "samples must be 0 or, in training, more. channels must be 1 or, with samples=1, "
            f"divide the input's. Got {raw.samples} and {raw.channels}."
        )
    operands = operands._replace(mask=raw.mask)
    options = Options(raw.training, None, raw.eps, activation, reduction=reduction)
    checked, options = checks.call(operands, options)
    if (
        input.numel() == 0
        or checked.weight is not operands.weight
        or checked.bias is not operands.bias
    ):
        raise RuntimeError(
            "The raw ops need an input with values, and a weight and bias of one dimension, got "
            f"input shape {list(input.shape)}. Use mkldnn_bn.batch_norm."
        )
    if operands.residual is not None:
        checks.matches("residual", operands.residual, input.shape, input.dtype)
    if raw.training:
        operands = operands._replace(running_mean=None, running_var=None)
    return _Call(operands, options, raw)


def _parameter_dtype(operands: Operands) -> torch.dtype:
    tensors = (operands.weight, operands.bias, operands.input)
    return next(tensor.dtype for tensor in tensors if tensor is not None)


def _forward_call(*args: Any) -> _Call:
    input, weight, bias, residual, mean, var, *raw = args
    return _checked(Operands(input, weight, bias, residual, mean, var), _Options(*raw))


def _backward_call(*args: Any) -> _Call:
    input, weight, bias, residual, grad_output, statistics, needs, *raw = args
    operands = Operands(input, weight, bias, residual)
    stand_in = input.new_empty(input.shape[1:2], dtype=_parameter_dtype(operands))
    call = _checked(operands._replace(running_mean=stand_in, running_var=stand_in), _Options(*raw))
    checks.matches("grad_output", grad_output, input.shape, input.dtype)
    checks.matches("statistics", statistics, _statistics_shape(call), torch.float64)
    if len(needs) != 4:
        raise RuntimeError(f"output_mask must have 4 entries, got {needs}.")
    return call._replace(
        operands=operands._replace(mask=call.raw.mask),
        grad_output=grad_output,
        statistics=statistics,
        needs=needs,
    )


def _statistics_shape(call: _Call) -> tuple[int, int]:
    batch, channels = call.operands.input.shape[:2]
    return 2 * torch.sym_max(batch // call.raw.samples, 1) if call.raw.samples else 2, channels


def _filled(gradients: Gradients, call: _Call) -> tuple[Tensor, ...]:
    return tuple(call.operands.input.new_empty(0) if each is None else each for each in gradients)


def _like_input(call: _Call) -> Tensor:
    input = call.operands.input
    return torch.empty(
        input.shape, dtype=input.dtype, device=input.device, memory_format=memory_format_of(input)
    )


def _plan(call: _Call) -> plans.Plan:
    input = call.operands.input
    geometry = dense_geometry(input.shape, input.stride(), input.dtype)
    return plans.plan_for(call.operands, call.options, geometry, call.raw.engine)


def _forward_cpu(call: _Call) -> tuple[Tensor, Tensor]:
    plan = _plan(call)
    output, _, state = plans.forward(plan, call.operands, call.options)
    plan.ran_forward(state, call.operands, output, None)
    return output, plans.table(state, "statistics").clone()


def _backward_cpu(call: _Call) -> tuple[Tensor, ...]:
    plan, operands = _plan(call), call.operands
    state = plans.new_state(plan, operands.mask)
    plans.restore(state, call.statistics, operands.weight, operands.bias)
    arguments = (Saved(operands.input, operands.residual), call.grad_output, call.needs)
    *others, grad_residual = plans.backward(plan, state.backward, *arguments)
    plan.record("backward", state, operands.residual is not None)
    if (verifier := settings.current.verifier) is not None:
        forward = Forward(plan, state, arguments[0], operands.weight, None, mask=operands.mask)
        verifier.norm_backward(forward, call.grad_output, (*others, grad_residual))
    if grad_residual is call.grad_output:  # an op may not return its input
        grad_residual = _like_input(call).copy_(grad_residual)
    return _filled((*others, grad_residual), call)


def _forward_fake(call: _Call) -> tuple[Tensor, Tensor]:
    input = call.operands.input
    return _like_input(call), input.new_empty(_statistics_shape(call), dtype=torch.float64)


def _backward_fake(call: _Call) -> tuple[Tensor, ...]:
    def vector(call: _Call) -> Tensor:
        input: Tensor = call.operands.input
        return input.new_empty(input.shape[1], dtype=_parameter_dtype(call.operands))

    makers = zip((_like_input, vector, vector, _like_input), call.needs, strict=True)
    return _filled(tuple(make(call) if need else None for make, need in makers), call)


def _forward_reference(call: _Call) -> tuple[Tensor, Tensor]:
    formula = reference.Formula(call.operands, call.options)
    return formula.output(), formula.statistics()


def _backward_reference(call: _Call) -> tuple[Tensor, ...]:
    mean, var = call.statistics[:2]
    operands = call.operands._replace(running_mean=mean, running_var=var)
    formula = reference.Formula(operands, call.options)
    dtype = _parameter_dtype(operands)
    return _filled(formula.gradients(call.grad_output, call.needs, dtype), call)


class MkldnnBnBatchNormOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        input, weight, bias, residual, call = args
        given = (call.operands.running_mean, call.operands.running_var)
        with _compat.below_autograd():
            output, statistics = call.results or _forward_op(*args[:4], *given, *call.raw)
        kept = None if call.raw.activation is None else residual
        ctx.save_for_backward(input, weight, bias, kept, statistics, call.raw.mask)
        ctx.raw = call.raw._replace(mask=None)
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        return output, statistics

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, _: None) -> Gradients:
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        *operands, statistics, mask = ctx.saved_tensors
        *needs, added, _ = ctx.needs_input_grad
        passes = added and ctx.raw.activation is None and mask is None
        needs.append(added and not passes)
        results = _backward_op(*operands, grad_output, statistics, needs, *ctx.raw[:-1], mask)
        *others, last = (each if need else None for each, need in zip(results, needs, strict=True))
        return (*others, grad_output if passes else last, None)


def _forward_autograd(call: _Call) -> Any:
    if _compat.transform_active():
        return _forward_reference(call)
    return MkldnnBnBatchNormOp.apply(*call.operands[:4], call)


def _backward_autograd(call: _Call) -> Any:
    tensors = (*call.operands[:4], call.grad_output, call.statistics)
    if _runs.needs_graph(tensors) or _compat.transform_active():
        return _backward_reference(call)
    with _compat.below_autograd():
        return _backward_op(*tensors, call.needs, *call.raw)


def _register(name: str, parse: Callable[..., _Call], **kernels: Callable[[_Call], Any]) -> None:
    for key, kernel in kernels.items():

        def function(*args: Any, kernel: Callable[[_Call], Any] = kernel) -> Any:
            return kernel(parse(*args))

        if key == "fake":
            torch.library.register_fake(f"mkldnn_bn::{name}", function, lib=_library)
        else:
            _library.impl(name, function, key)


_register(
    "batch_norm",
    _forward_call,
    CPU=_forward_cpu,
    Autograd=_forward_autograd,
    FuncTorchBatchedDecomposition=_forward_reference,
    fake=_forward_fake,
)
_register(
    "batch_norm_backward",
    _backward_call,
    CPU=_backward_cpu,
    Autograd=_backward_autograd,
    FuncTorchBatchedDecomposition=_backward_reference,
    fake=_backward_fake,
)
