"""Max and average pooling of images, global pooling included."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .._core.call import Gradients, Needs
from .._native import stages
from .._native.geometry import Geometry
from .interface import UNUSUAL, Sizes, StageOp

_MAX_WIDTH = 2048  # each thread keeps several whole rows
_MAX_ROWS = 16  # of those, for a maximum or for windows that overlap


@dataclass(frozen=True)
class Pooling(StageOp):
    maximum: bool
    ceil_mode: bool
    counts_padding: bool

    def torch_backward(self, dy: Tensor, input: Tensor, weight: Any, needs: Needs) -> Gradients:
        aten, window = torch.ops.aten, (self.size, self.stride, self.padding)
        if not self.maximum:
            options = (self.ceil_mode, self.counts_padding, None)
            return aten.avg_pool2d_backward(dy, input, *window, *options), None, None
        arguments = (input, *window, 1, self.ceil_mode)
        _, indices = aten.max_pool2d_with_indices(*arguments)
        return aten.max_pool2d_with_indices_backward(dy, *arguments, indices), None, None


def settings_of(module: Any) -> tuple[object, ...] | None:
    """The arguments of `describe` that follow the input's."""
    if type(module) is nn.AdaptiveAvgPool2d:
        return (module.output_size,)
    window = (None, module.kernel_size, module.stride, module.padding, module.ceil_mode)
    if type(module) is nn.AvgPool2d:
        plain = module.divisor_override is None
        return (*window, False, module.count_include_pad) if plain else None
    plain = module.dilation in (1, (1, 1)) and not module.return_indices
    return (*window, True, False) if plain else None


def _pair(value: Any) -> Sizes:
    """Empty for anything but one or two whole numbers."""
    pair = value if type(value) is tuple else (value, value)
    return pair if len(pair) == 2 and all(type(n) is int for n in pair) else ()


def describe(
    shape: Sizes,
    strides: Sizes,
    as_planar: bool,
    dtype: torch.dtype,
    autocast: torch.dtype | None,
    adaptive: Any,
    *settings: Any,
) -> Pooling | str:
    if len(shape) != 4 or 0 in shape:
        return UNUSUAL
    if dtype != torch.float32:  # in which torch rounds the values before it compares them
        return f"it runs in {str(dtype).removeprefix('torch.')}"
    if not settings:
        axes = list(zip(shape[2:], _pair(adaptive), strict=False))
        if not axes or any(count < 1 or length % count for length, count in axes):
            return "its windows differ in size"
        size = tuple(length // count for length, count in axes)
        settings = (size, size, 0, False, False, False)
    size, stride, padding = map(_pair, settings[:3])
    flags = settings[3:]
    if not (size and stride and padding) or any(type(flag) is not bool for flag in flags):
        return UNUSUAL
    ceil_mode, maximum, counts_padding = flags
    input = torch.empty_strided(shape, strides, device="meta")
    try:
        sides = torch.ops.aten.avg_pool2d(input, size, stride, padding, ceil_mode).shape
    except (RuntimeError, ZeroDivisionError):  # torch knows what to raise
        return UNUSUAL
    if min(*size, *stride) < 1 or min(padding) < 0:
        return UNUSUAL
    memory_format = _compat.suggest_memory_format(input)
    source = Geometry.of(shape, dtype, 0, memory_format)
    target = Geometry.of(sides, dtype, 0, torch.contiguous_format if as_planar else memory_format)
    return Pooling(source, target, None, size, stride, padding, maximum, ceil_mode, counts_padding)


NAME = "pooling"
KIND = Pooling
GAINS_ALONE = False


def claims(op: Pooling) -> bool:
    return True


def unsupported(op: Pooling) -> str | None:
    if op.input.shape[-1] > _MAX_WIDTH:
        return f"its input is more than {_MAX_WIDTH} wide"
    overlap = op.size[0] > op.stride[0] and op.output.shape[2] > 1
    if (op.maximum or overlap) and op.size[0] > _MAX_ROWS:
        return f"its window is more than {_MAX_ROWS} high"
    return None


def is_profitable(op: Pooling) -> bool:
    """A narrow input leaves most of a vector empty."""
    return (
        op.input.shape[1] >= (4 if any(op.planar) else 16) and math.prod(op.input.shape) >= 1 << 14
    )


def kernels(op: Pooling) -> stages.Kernels:
    *planes, width = op.output.shape[2:]  # those of a volume lie one below the other
    windows = ((math.prod(planes), width), op.size[-2:], op.stride[-2:], op.padding)
    return stages.pool_kernels(op.input.shape, op.planar, *windows, op.maximum, op.counts_padding)
