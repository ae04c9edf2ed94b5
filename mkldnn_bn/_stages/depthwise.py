"""A depthwise convolution on our kernels, with the layer before it, the layer after it, or both.

The layer before keeps a node of its own in the graph. So its collective, if it has one, comes
after the convolution's parameters have their gradients, as it does where nothing is fused.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat
from .._core import settings
from .._core.activations import Activation
from .._core.call import Gradients, Needs, Saved
from .._native import depthwise, plans
from .._native.geometry import Geometry, dense_geometry
from .._native.memory import conform
from .._norm import eager, higher_order, reference
from ..layout import PLAIN_TYPES, is_eager_cpu


def pays(shape: Sequence[int], planar: bool, size: int) -> bool:
    """Whether fusing is faster. torch is at its best on 3 x 3 filters in channels-last."""
    values, (_, channels, _, width) = math.prod(shape), shape
    if planar or size > 3:
        return values >= 1 << 14 and channels >= (4 if planar else 16)
    return values >= 1 << 19 and channels >= 16 and width <= 256


def _filter(module: Any) -> depthwise.Filter | None:
    if (
        type(module) is not nn.Conv2d
        or not module.groups == module.in_channels == module.out_channels > 1
    ):
        return None
    size, stride, padding = module.kernel_size[0], module.stride[0], module.padding
    if isinstance(padding, str):
        padding = (size // 2 if padding == "same" else 0,) * 2
    fits = (
        (module.kernel_size, module.stride, module.dilation) == ((size,) * 2, (stride,) * 2, (1, 1))
        and size in (3, 5, 7)
        and stride in (1, 2)
        and module.padding_mode == "zeros"
        and type(padding) is tuple
        and len(padding) == 2
        and all(0 <= each < size for each in padding)
    )
    return depthwise.Filter(size, stride, padding) if fits else None


def suits(module: Any) -> bool:
    return _filter(module) is not None


@lru_cache(maxsize=1024)
def _plan(
    input: Geometry, filter: depthwise.Filter, shape: torch.Size, strides: tuple[int, ...]
) -> depthwise.Plan | None:
    """None unless the output of a weight like that lies as the input does, beyond any doubt."""
    rows, columns = filter.output_size(input.shape)
    if min(rows, columns) < 1 or 1 in (rows * columns, input.shape[2] * input.shape[3]):
        return None
    if shape != (input.shape[1], 1, filter.size, filter.size):
        return None
    with _compat.outside_transforms():
        preferred = _compat.suggest_memory_format(
            torch.empty_strided(shape, strides, device="meta")
        )
    if preferred == torch.channels_last != input.memory_format:
        return None
    return depthwise.plan_of(input, filter)


def _plan_for(module: nn.Conv2d, input: Tensor) -> depthwise.Plan | None:
    if (filter := _filter(module)) is None:
        return None
    geometry = dense_geometry(input.shape, input.stride(), input.dtype)
    return _plan(geometry, filter, module.weight.shape, module.weight.stride())


def can_run(module: Any, input: Any) -> bool:
    if type(module) is not nn.Conv2d or module.groups == 1 or type(input) is not Tensor:
        return False
    if (
        not is_eager_cpu(input)
        or input.layout != torch.strided
        or input.is_nested
        or input.dim() != 4
    ):
        return False
    dtypes: tuple[torch.dtype, ...] = (input.dtype,)
    if torch.is_autocast_enabled("cpu"):
        dtypes = (input.dtype, torch.float32) * (input.dtype == torch.get_autocast_dtype("cpu"))
    bias = module.bias
    return (
        input.dtype in (torch.float32, torch.bfloat16)
        and input.numel() > 0
        and input.shape[1] == module.groups
        and settings.current.engine != "onednn"
        and all(
            type(each) in PLAIN_TYPES
            and each.dtype in dtypes
            and each.is_cpu
            and each.layout == torch.strided
            for each in ((module.weight,) if bias is None else (module.weight, bias))
        )
        and (bias is None or bias.shape == (module.groups,))
        and (plan := _plan_for(module, input)) is not None
        and pays(input.shape, plan.input.layout == "contiguous", plan.filter.size)
    )


def is_pointwise(module: Any) -> bool:
    """Whether it is a 1 x 1 convolution whose output lies as its input does."""
    if type(module) is not nn.Conv2d or module.groups != 1 or module.padding != (0, 0):
        return False
    weight = module.weight
    return module.stride == (1, 1) and (*weight.shape[2:], *weight.stride()[1:]) == (1,) * 5


def can_rearrange(module: Any, input: Any) -> bool:
    """Whether a pointwise convolution of an NCHW tensor is worth running in channels-last, if a
    depthwise one follows. torch reorders the large tensors on either side of an NCHW one."""
    return (
        type(input) is Tensor
        and is_eager_cpu(input)
        and is_pointwise(module)
        and input.layout == torch.strided
        and input.dtype in (torch.float32, torch.bfloat16)
        and input.dim() == 4
        and input.is_contiguous()
        and not input.is_contiguous(memory_format=torch.channels_last)
        and pays((len(input), module.out_channels, *input.shape[2:]), False, 3)
    )


class Before(NamedTuple):
    """The layer whose output is the convolution's input."""

    prepared: eager.PreparedNorm
    activation: Activation


class _Link:
    """Takes the work of the convolution's backward to the node of the layer before it."""

    def __init__(self, before: Before) -> None:
        prepared = before.prepared
        self.plan = plans.plan_of(prepared.plan.signature._replace(activation=before.activation))
        self.state = plans.NormState(self.plan.native, prepared.state)
        self.bias = prepared.operands.bias
        self.needs = tuple(getattr(each, "requires_grad", False) for each in prepared.operands[:3])
        self._ranks = prepared.ranks
        self.handed: dict[int, tuple[plans.NormState, Gradients]] = {}  # by thread

    def backward(
        self, state: plans.NormState, saved: Saved, gradient: Tensor | None, needs: Needs
    ) -> Gradients | None:
        """None leaves the gradient, which is then the activation's, to the layer's own backward."""
        handed = self.handed.pop(threading.get_ident(), None)
        if handed is None:
            return self._ranks.backward(state, saved, gradient, needs) if self._ranks else None
        state, (grad_input, grad_weight, grad_bias) = handed
        if self._ranks and self._ranks.shares_sums:
            self._ranks.share_sums(state)
        if grad_input is not None and self.plan.signature.source != "running":
            state.finish_gradient(conform(saved.input, self.plan.signature.geometry), grad_input)
        return grad_input, grad_weight, grad_bias, None


def run(
    module: nn.Conv2d, input: Tensor, before: Before | None, reader: Any
) -> tuple[Tensor, Tensor | None]:
    """The output and, if the layer `reader` will want them, its count, means and variances."""
    plan = _plan_for(module, input)
    assert plan is not None
    weight, bias = module.weight.float(), None if module.bias is None else module.bias.float()
    link = None if before is None else _Link(before)
    measure = reader is not None and reader._measures()
    arguments = (input, weight, bias, link and link.state, measure)
    with torch.no_grad():
        output, measured = _compat.profiled(depthwise.FORWARD, plan.forward, *arguments)
    source, layer_weight, layer = input, None, None
    if before is not None and link is not None:
        operands, layer = before.prepared.operands, before.prepared.options.layer
        link.plan.record("forward", link.state, False, layer)
        source, layer_weight = input.detach(), operands.weight if link.needs[1] else None
        if before.prepared.grad_enabled and any(link.needs):
            source = eager.joined(operands, (link.plan, (source, None, link.state), link))
    _record("forward", plan, (layer, reader))
    if torch.is_grad_enabled() and any(
        getattr(t, "requires_grad", 0) for t in (source, weight, bias)
    ):
        output = _join(source, weight, bias, (plan, link, output, input, layer_weight))
    return output, measured


def _record(direction: str, plan: depthwise.Plan, layers: tuple[Any, Any]) -> None:
    if (records := settings.current.records) is not None:
        place = (plan.input.layout, plan.input.shape)
        records.append(settings.Record(direction, "depthwise", *place, None, False, layers))


class MkldnnBnDepthwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, source: Tensor, weight: Tensor, bias: Tensor | None, ran: tuple[Any, ...]
    ) -> Tensor:
        ctx.plan, ctx.link, output, input, layer_weight = ran
        ctx.save_for_backward(input, weight, layer_weight)
        ctx.set_materialize_grads(False)
        return output  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> Gradients:
        plan, link, needs = ctx.plan, ctx.link, ctx.needs_input_grad[:3]
        if link is not None:
            link.handed.pop(threading.get_ident(), None)  # left by a pass that stopped short of it
        if grad_output is None:
            return (None,) * 4
        input, weight, layer_weight = ctx.saved_tensors
        if torch.is_grad_enabled() or not is_eager_cpu(grad_output):
            if link is not None:
                forward = higher_order.Forward(
                    link.plan, link.state, Saved(input), layer_weight, link.bias
                )
                input = reference.forward(*higher_order.call_of(forward, input))[0]
            return (*_differentiable(plan.filter, input, weight, grad_output, needs), None)

        state = None if link is None else plans.NormState(link.plan.native, link.state)
        first = link.needs if link is not None and needs[0] else (needs[0], False, False)
        arguments = (input, weight, grad_output, state, (*first, *needs[1:]))
        gradients = _compat.profiled(depthwise.BACKWARD, plan.backward, *arguments)
        _record("backward", plan, (None, None))
        if link is not None and needs[0]:
            link.handed[threading.get_ident()] = (state, gradients[:3])
        grad_weight = gradients[3]
        if grad_weight is not None and weight.is_contiguous():  # in either format
            grad_weight = grad_weight.as_strided_(weight.shape, weight.stride())
        return gradients[0] if link is None else None, grad_weight, gradients[4], None


def _differentiable(
    filter: depthwise.Filter, input: Tensor, weight: Tensor, grad_output: Tensor, needs: Needs
) -> Gradients:
    channels = input.shape[1]
    geometry = ([filter.stride] * 2, filter.padding, [1, 1], False, [0, 0], channels)
    gradients: Gradients = torch.ops.aten.convolution_backward(
        grad_output.float(), input.float(), weight, [channels], *geometry, needs
    )
    return tuple(each if need else None for each, need in zip(gradients, needs, strict=True))


_join = _compat.direct_apply(MkldnnBnDepthwise)
