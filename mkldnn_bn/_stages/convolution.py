"""A call of `nn.Conv2d` or `nn.Conv3d`, as the back ends for convolutions see it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from .._core.call import Gradients, Needs
from .._native import stages
from .._native.geometry import CHANNELS_LAST, Geometry
from ..layout import PLAIN_TYPES
from .interface import UNUSUAL, Sizes, StageOp


@dataclass(frozen=True)
class Convolution(StageOp):
    """Its padding is zeros."""

    weight: Geometry
    dilation: Sizes
    groups: int

    def torch_backward(self, dy: Tensor, input: Tensor, weight: Any, needs: Needs) -> Gradients:
        geometry = (self.stride, self.padding, self.dilation, False, [0] * len(self.size))
        gradients: Gradients = torch.ops.aten.convolution_backward(
            dy, input, weight, self.output.shape[1:2], *geometry, self.groups, needs
        )
        return gradients


class _Call(NamedTuple):
    """All that the decision depends on. Nothing in it has been checked."""

    shape: Sizes
    strides: Sizes
    as_planar: bool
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


def settings_of(module: Any) -> tuple[object, ...] | None:
    """The fields of `_Call` that follow the input's. None unless its tensors are ordinary."""
    weight, bias = _compat.weight_and_bias(module)
    if type(weight) not in PLAIN_TYPES or not weight.is_cpu or weight.layout != torch.strided:
        return None
    if bias is not None and not (
        type(bias) in PLAIN_TYPES
        and bias.is_cpu
        and (bias.shape, bias.dtype, bias.layout) == (weight.shape[:1], weight.dtype, weight.layout)
    ):
        return None
    geometry = (module.stride, module.padding, module.dilation, module.groups, module.padding_mode)
    return weight.shape, weight.stride(), weight.dtype, *geometry


def describe(*fields: Any) -> Convolution | str:
    call = _Call._make(fields)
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
        return UNUSUAL
    lengths = zip(call.shape[2:], size, call.stride, padding, call.dilation, strict=True)
    sides = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in lengths]
    if min(sides) < 1:
        return UNUSUAL
    source, target = _memory_formats(call)
    # For one small volume torch uses a kernel that writes only NCDHW.
    if (
        target == torch.channels_last_3d
        and call.shape[0] == 1
        and math.prod(call.shape[:4]) <= 20480
    ):
        return "torch chooses its output's layout by rules of its own"
    input = Geometry.of(call.shape, call.dtype, 0, source)
    output = Geometry.of((call.shape[0], call.weight_shape[0], *sides), call.dtype, 0, target)
    weight = _weight_geometry(call.weight_shape, call.weight_strides)
    return Convolution(
        input, output, weight, size, call.stride, padding, call.dilation, call.groups
    )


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


def _memory_formats(call: _Call) -> tuple[torch.memory_format, torch.memory_format]:
    """That of the input as it lies, and that of torch's output."""
    input = torch.empty_strided(call.shape, call.strides, device="meta")
    weight = torch.empty_strided(call.weight_shape, call.weight_strides, device="meta")
    own = _compat.suggest_memory_format(input)
    leads = own != torch.contiguous_format and not call.as_planar
    target = own if leads else _compat.suggest_memory_format(weight)
    return target if input.is_contiguous(memory_format=target) else own, target


def _weight_geometry(shape: Sizes, strides: Sizes) -> Geometry:
    """The kernels read a dense weight where it lies, and give its gradient the same strides."""
    weight = torch.empty_strided(shape, strides, device="meta")
    for memory_format in (torch.contiguous_format, CHANNELS_LAST[len(shape)]):
        if weight.is_contiguous(memory_format=memory_format):
            return stages.with_strides(Geometry.of(shape, torch.float32, 0, memory_format), strides)
    return Geometry.of(shape, torch.float32, 0, torch.contiguous_format)
