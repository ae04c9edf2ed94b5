"""Decides, once for each kind of call, whether a back end runs an op."""

from __future__ import annotations

from functools import lru_cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .._native import stages
from .._native.geometry import hollow
from . import convolution, copying, dense, depthwise, pooling
from .interface import AS_FAST, UNUSUAL, Gain, Offer, Passes, Sizes, StagePlan

# For each class that a stage can stand in for, who has its `settings_of` and `describe`.
READERS: dict[type, ModuleType] = {
    **dict.fromkeys(convolution.RANKS, convolution),
    **dict.fromkeys(pooling.RANKS, pooling),
}
# For each reader, the back ends that may have an offer for its ops.
_BACKENDS = {convolution: (depthwise, dense), pooling: (pooling,), copying: (copying,)}
# Tests raise it, so that stages run on every shape that they support.
least_gain = Gain.NONE


def plan_for(
    module: nn.Module,
    input: Tensor,
    strides: Sizes,
    autocast: torch.dtype | None,
    as_planar: bool = False,
) -> StagePlan | str:
    """The plan for a dense CPU tensor like `input` with these strides, or why there is none.

    With `as_planar`, torch would have been given an NCHW tensor, however ours lies.
    """
    reader = READERS[type(module)]
    if type(settings := reader.settings_of(module)) is str:
        return settings
    try:
        return decide(reader, input.shape, strides, as_planar, input.dtype, autocast, *settings)
    except TypeError:  # a setting was replaced with a list, or a number
        return UNUSUAL


def plan_convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple[Any, ...]
) -> StagePlan | str:
    """The same for the arguments of `aten::convolution`. As torch does, this plan takes the input
    and the weight into the output's layout, and gives them gradients that lie so."""
    stride, padding, dilation, transposed, extra, groups = geometry
    axes = (tuple(stride), tuple(padding), tuple(dilation), transposed, tuple(extra), groups)
    if type(settings := convolution.settings_for(weight, bias, True, *axes)) is str:
        return settings
    return decide(convolution, input.shape, input.stride(), False, input.dtype, None, *settings)


def plan_copy(input: Tensor, as_planar: bool) -> StagePlan | None:
    plan = decide(copying, input.shape, input.stride(), as_planar, input.dtype, False)
    return plan if isinstance(plan, StagePlan) else None


def plan_snapshot(shape: Sizes, strides: Sizes, dtype: torch.dtype) -> StagePlan | None:
    """A copy of any size, since its gain lies with those who read it."""
    plan = decide(copying, shape, strides, False, dtype, True)
    return plan if isinstance(plan, StagePlan) else None


@lru_cache(maxsize=4096, typed=True)
def decide(reader: ModuleType, *fields: object) -> StagePlan | str:
    with _compat.outside_transforms():
        op = reader.describe(*fields)
        if isinstance(op, str):
            return op
        offer: Offer | str = next(filter(None, (each.offer(op) for each in _BACKENDS[reader])))
        if isinstance(offer, str):
            return offer
        gain, passes = max(offer.gain, least_gain), offer.passes
        if least_gain == Gain.ALONE or op.crashes_torch:
            gain, passes = Gain.ALONE, Passes()
        if not (any(passes) if op.is_op else gain):
            return AS_FAST
        native = stages.native_plan(offer.kernels, offer.name, op.input, op.output, op.weight)
    traits = (gain == Gain.ALONE, offer.kernels.takes_residual, passes, offer.cycles)
    return StagePlan(offer.name, *traits, op, offer.kernels, native, hollow(op.output))
