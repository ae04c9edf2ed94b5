"""Decides, once for each kind of call, whether a back end runs a convolution."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat
from .._native import stages
from .._native.geometry import CHANNELS_LAST, Geometry
from ..layout import PLAIN_TYPES
from . import BACKENDS
from .interface import Plan, StageOp

Module = nn.Conv2d | nn.Conv3d
Sizes = tuple[int, ...]
_UNUSUAL = "its input, weight or settings are unusual"


class _Call(NamedTuple):
    """All that the decision depends on. Nothing in it has been checked."""

    shape: Sizes
    strides: Sizes
    dtype: torch.dtype
    autocast: torch.dtype | None
    weight_shape: Sizes
    weight_strides: Sizes
    weight_dtype: torch.dtype
    stride: Sizes
    padding: Sizes | str
    dilation: Sizes
    groups: int
    padding_mode: str


def plan_for(
    module: Module, input: Tensor, strides: Sizes, autocast: torch.dtype | None
) -> Plan | str:
    """The plan for a dense CPU tensor like `input` with these strides, or why there is none."""
    weight, bias = _compat.weight_and_bias(module)
    if type(weight) not in PLAIN_TYPES or not weight.is_cpu or weight.layout != torch.strided:
        return _UNUSUAL
    if bias is not None and not (
        type(bias) in PLAIN_TYPES
        and bias.is_cpu
        and (bias.shape, bias.dtype, bias.layout) == (weight.shape[:1], weight.dtype, weight.layout)
    ):
        return _UNUSUAL
    tensors = (input.shape, strides, input.dtype, autocast, weight.shape, weight.stride())
    settings = (module.stride, module.padding, module.dilation, module.groups, module.padding_mode)
    try:
        return decide(*tensors, weight.dtype, *settings)
    except TypeError:  # a setting was replaced with a list, or a number
        return _UNUSUAL


@lru_cache(maxsize=4096)
def decide(*fields: object) -> Plan | str:
    with _compat.outside_transforms():
        op = _describe(_Call._make(fields))
        if isinstance(op, str):
            return op
        backend = next((each for each in BACKENDS if each.claims(op)), None)
        if backend is None:
            size = " x ".join(map(str, op.size))
            return "it is grouped" if op.groups > 1 else f"its filter is {size}"
        if reason := backend.unsupported(op):
            return reason
        if not backend.is_profitable(op):
            return "torch's own is at least as fast on this shape"
        input, output, weight = op.input, op.output, op.weight
        native = stages.native_plan(backend.kernels(op), input, output, weight)
        like_output = torch.empty((), dtype=output.dtype, device="cpu").expand(output.shape)
    return Plan(backend, op, native, like_output)


def _describe(call: _Call) -> StageOp | str:
    if call.padding_mode != "zeros":
        return f"its padding_mode is {call.padding_mode!r}"
    if call.autocast not in (None, call.dtype):
        return "autocast changes its input's dtype"
    if call.dtype not in (torch.float32, torch.bfloat16):
        return f"it runs in {str(call.dtype).removeprefix('torch.')}"
    size, padding = call.weight_shape[2:], call.padding
    if isinstance(padding, str):
        if padding == "same" and any(n % 2 == 0 for n in size):
            return "its padding differs between the two sides"
        axes = zip(size, call.dilation, strict=False)
        padding = tuple(d * (n // 2) * (padding == "same") for n, d in axes)
    if not _is_valid(call, padding):
        return _UNUSUAL
    lengths = zip(call.shape[2:], size, call.stride, padding, call.dilation, strict=True)
    sides = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in lengths]
    if min(sides) < 1:
        return _UNUSUAL
    if (memory_format := _memory_format(call)) is None:
        return "its output would have another layout than its input"
    input = Geometry.of(call.shape, call.dtype, 0, memory_format)
    output = Geometry.of(
        (call.shape[0], call.weight_shape[0], *sides), call.dtype, 0, memory_format
    )
    weight = _weight_geometry(call.weight_shape, call.weight_strides)
    return StageOp(input, output, weight, call.stride, padding, call.dilation, call.groups)


def _is_valid(call: _Call, padding: Sizes) -> bool:
    """Any other call is left to torch, which knows what to raise."""
    per_axis = (call.shape[2:], call.weight_shape[2:], call.stride, padding, call.dilation)
    return (
        {len(each) for each in per_axis} in ({2}, {3})
        and all(type(n) is int for each in (*per_axis, [call.groups]) for n in each)
        and min(*call.shape, *call.weight_shape, *call.stride, *call.dilation) > 0 <= min(padding)
        and call.shape[1] == call.weight_shape[1] * call.groups
        and call.weight_shape[0] % call.groups == 0
        and call.weight_dtype in (call.dtype, call.autocast and torch.float32)
    )


def _memory_format(call: _Call) -> torch.memory_format | None:
    """That of torch's output, unless the input would have to be rearranged for it."""
    input = torch.empty_strided(call.shape, call.strides, device="meta")
    weight = torch.empty_strided(call.weight_shape, call.weight_strides, device="meta")
    own, channels_last = _compat.suggest_memory_format(input), CHANNELS_LAST[input.dim()]
    if channels_last not in (own, _compat.suggest_memory_format(weight)):
        return torch.contiguous_format
    # For one small volume torch uses a kernel that writes only NCDHW.
    if input.dim() == 5 and len(input) == 1 and math.prod(call.shape[:4]) <= 20480:
        return None
    fits = own == channels_last or input.is_contiguous(memory_format=channels_last)
    return channels_last if fits else None


def _weight_geometry(shape: Sizes, strides: Sizes) -> Geometry:
    """The kernels read a dense weight where it lies, and give its gradient the same strides."""
    weight = torch.empty_strided(shape, strides, device="meta")
    for memory_format in (torch.contiguous_format, CHANNELS_LAST[len(shape)]):
        if weight.is_contiguous(memory_format=memory_format):
            return stages.with_strides(Geometry.of(shape, torch.float32, 0, memory_format), strides)
    return Geometry.of(shape, torch.float32, 0, torch.contiguous_format)
