"""Decides, once for each kind of call, whether a back end runs a module."""

from __future__ import annotations

from functools import lru_cache
from types import ModuleType

import torch
from torch import Tensor, nn

from .. import _compat
from .._native import stages
from . import BACKENDS, convolution, copying, pooling
from .interface import UNUSUAL, Backend, Plan, Sizes

# For each class that a stage can stand in for, who has its `settings_of` and `describe`.
READERS: dict[type, ModuleType] = {
    nn.Conv2d: convolution,
    nn.Conv3d: convolution,
    nn.MaxPool2d: pooling,
    nn.AvgPool2d: pooling,
    nn.AdaptiveAvgPool2d: pooling,
}


def plan_for(
    module: nn.Module,
    input: Tensor,
    strides: Sizes,
    autocast: torch.dtype | None,
    as_planar: bool = False,
) -> Plan | str:
    """The plan for a dense CPU tensor like `input` with these strides, or why there is none.

    With `as_planar`, torch would have been given an NCHW tensor, however ours lies.
    """
    reader = READERS[type(module)]
    if (settings := reader.settings_of(module)) is None:
        return UNUSUAL
    try:
        return decide(reader, input.shape, strides, as_planar, input.dtype, autocast, *settings)
    except TypeError:  # a setting was replaced with a list, or a number
        return UNUSUAL


def plan_copy(input: Tensor, as_planar: bool) -> Plan | None:
    plan = decide(copying, input.shape, input.stride(), as_planar, input.dtype, False)
    return plan if isinstance(plan, Plan) else None


def plan_snapshot(shape: Sizes, strides: Sizes, dtype: torch.dtype) -> Plan | None:
    """A copy of any size, since its gain lies with those who read it."""
    plan = decide(copying, shape, strides, False, dtype, True)
    return plan if isinstance(plan, Plan) else None


@lru_cache(maxsize=4096, typed=True)
def decide(reader: ModuleType, *fields: object) -> Plan | str:
    with _compat.outside_transforms():
        op = reader.describe(*fields)
        if isinstance(op, str):
            return op
        backends: tuple[Backend, ...] = (copying, *BACKENDS)
        backend = next((b for b in backends if isinstance(op, b.KIND) and b.claims(op)), None)
        if backend is None:
            size = " x ".join(map(str, op.size))
            return "it is grouped" if op.groups > 1 else f"its filter is {size}"
        if reason := backend.unsupported(op):
            return reason
        if not backend.is_profitable(op):
            return "torch's own is at least as fast on this shape"
        native = stages.native_plan(backend.kernels(op), op.input, op.output, op.weight)
        like_output = torch.empty((), dtype=op.output.dtype, device="cpu").expand(op.output.shape)
    return Plan(backend, op, native, like_output)
