"""Decides, once for each kind of call, whether a back end runs an op."""

from __future__ import annotations

from functools import lru_cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._native import stages
from .._native.geometry import Outline, hollow
from . import convolution, copying, dense, depthwise, pooling
from .interface import AS_FAST, Gain, Offer, Passes, Sizes, StagePlan

# For each class that a stage can stand in for, who has its `settings_of` and `describe`.
READERS: dict[type, ModuleType] = {
    **dict.fromkeys(convolution.RANKS, convolution),
    **dict.fromkeys(pooling.RANKS, pooling),
}
# For each reader, the back ends that may have an offer for its ops.
_BACKENDS = {convolution: (depthwise, dense), pooling: (pooling,), copying: (copying,)}
# Tests raise it, so that stages run on every shape that they support.
least_gain = Gain.NONE


def plan_convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple[Any, ...]
) -> StagePlan | str:
    """For the arguments of `aten::convolution`. As torch does, this plan takes the input and the
    weight into the output's layout, and gives them gradients that lie so."""
    fields = _fields_of_convolution(input, weight, bias, geometry)
    return fields if isinstance(fields, str) else decide(convolution, *fields)


def breaks_torch(input: Tensor, weight: Tensor, geometry: tuple[Any, ...]) -> bool:
    """Whether torch can crash or be wrong on that call, even if no back end could run it."""
    fields = _fields_of_convolution(input, weight, None, geometry)
    return not isinstance(fields, str) and _breaks_torch(*fields)


@lru_cache(maxsize=4096, typed=True)
def _breaks_torch(*fields: object) -> bool:
    with _compat.outside_transforms():
        op = convolution.describe(*fields)
    return not isinstance(op, str) and op.breaks_torch


def _fields_of_convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple[Any, ...]
) -> tuple[object, ...] | str:
    """The arguments of `convolution.describe`, or why the call is torch's."""
    stride, padding, dilation, transposed, extra, groups = geometry
    padding = padding if isinstance(padding, str) else tuple(padding)  # a module's may be a name
    axes = (tuple(stride), padding, tuple(dilation), transposed, tuple(extra), groups)
    outlines = (Outline.of(weight), None if bias is None else Outline.of(bias))
    settings = convolution.settings_for(weight, outlines, (True, *axes))
    if isinstance(settings, str):
        return settings
    return input.shape, input.stride(), False, input.dtype, None, *settings


def plan_copy(input: Tensor, as_planar: bool) -> StagePlan | None:
    plan = decide(copying, input.shape, input.stride(), as_planar, input.dtype, False)
    return plan if isinstance(plan, StagePlan) else None


def plan_snapshot(shape: Sizes, strides: Sizes, dtype: torch.dtype) -> StagePlan | None:
    """A copy of any size, since its gain lies with those who read it."""
    plan = decide(copying, shape, strides, False, dtype, True)
    return plan if isinstance(plan, StagePlan) else None


@lru_cache(maxsize=4096, typed=True)
def decide(reader: ModuleType, *fields: object) -> StagePlan | str:
    """The plan, or why there is none, from the arguments of the reader's `describe`.

    Those start with the input's shape and strides, whether torch would have been given an NCHW
    tensor however ours lies, and its dtype.
    """
    with _compat.outside_transforms():
        op = reader.describe(*fields)
        if isinstance(op, str):
            return op
        offer: Offer | str = next(filter(None, (each.offer(op) for each in _BACKENDS[reader])))
        if isinstance(offer, str):
            return offer
        gain, passes = max(offer.gain, least_gain), offer.passes
        if least_gain == Gain.ALONE or op.breaks_torch:
            gain, passes = Gain.ALONE, Passes()
        if not (any(passes) if op.is_op else gain):
            return AS_FAST
        native = stages.native_plan(offer.kernels, offer.name, op.input, op.output, op.weight)
    traits = (gain == Gain.ALONE, passes, offer.cycles)
    return StagePlan(offer.name, *traits, op, offer.kernels, native, hollow(op.output))
