"""Max and average pooling of signals, images and volumes, global pooling included."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .._core.call import Gradients, Needs
from .._native import stages
from .._native.geometry import Geometry, dtype_name
from .interface import UNUSUAL, Gain, Offer, Sizes, StageOp

# Each thread keeps several whole rows.
_MAX_WIDTH = 2048
_MAX_LENGTH = 1 << 14  # of a signal, which is one row
_MAX_ROWS = 16  # for a maximum, or for windows that overlap

_MAXIMA, _AVERAGES, _ADAPTIVE = (
    {getattr(nn, f"{name}{rank}d"): rank for rank in (1, 2, 3)}
    for name in ("MaxPool", "AvgPool", "AdaptiveAvgPool")
)
RANKS: dict[type, int] = _MAXIMA | _AVERAGES | _ADAPTIVE


@dataclass(frozen=True)
class Pooling(StageOp):
    maximum: bool
    ceil_mode: bool
    counts_padding: bool

    @property
    def needs_prologue(self) -> bool:
        """torch's global average is a mean, which also saves nothing."""
        is_global = math.prod(self.output.shape[2:]) == 1
        return not self.maximum and (is_global or (len(self.size) == 3 and not self.planar[0]))

    @property
    def input_gradient_reads_input(self) -> bool:
        return self.maximum

    def torch_backward(self, dy: Tensor, input: Tensor, weight: Any, needs: Needs) -> Gradients:
        is_signal, window = len(self.size) == 1, (self.size, self.stride, self.padding)
        if is_signal:  # for which torch has no ops of their own
            dy, input = dy.unsqueeze(2), input.unsqueeze(2)
            window = ((1, *self.size), (1, *self.stride), (0, *self.padding))
        name = f"{'max' if self.maximum else 'avg'}_pool{input.dim() - 2}d"
        if self.maximum:
            arguments = (input, *window, 1, self.ceil_mode)
            _, indices = getattr(torch.ops.aten, f"{name}_with_indices")(*arguments)
            dx = getattr(torch.ops.aten, f"{name}_with_indices_backward")(dy, *arguments, indices)
        else:
            options = (self.ceil_mode, self.counts_padding, None)
            dx = getattr(torch.ops.aten, f"{name}_backward")(dy, input, *window, *options)
        return dx.squeeze(2) if is_signal else dx, None, None


def settings_of(module: Any) -> tuple[object, ...] | str:
    """The arguments of `describe` that follow the input's, or why the module is torch's.

    Each is one value, because a cache would take the tuples (7, 7) and (7.0, 7.0) for equal.
    """
    rank = RANKS[type(module)]
    if type(module) in _ADAPTIVE:
        return rank, *_per_axis(module.output_size, rank)
    if maximum := type(module) in _MAXIMA:
        if module.return_indices or module.dilation not in (1, (1,) * rank):
            return "it is dilated, or returns indices"
    elif getattr(module, "divisor_override", None) is not None:
        return "it has a divisor_override"
    window = (module.kernel_size, module.stride, module.padding)
    flags = (maximum, module.ceil_mode, not maximum and module.count_include_pad)
    return rank, *[n for each in window for n in _per_axis(each, rank)], *flags


def _per_axis(value: Any, rank: int) -> tuple[Any, ...]:
    return value if type(value) is tuple and len(value) == rank else (value,) * rank


def describe(
    shape: Sizes,
    strides: Sizes,
    as_planar: bool,
    dtype: torch.dtype,
    autocast: torch.dtype | None,
    rank: int,
    *settings: Any,
) -> Pooling | str:
    numbers, flags = settings[: 3 * rank], settings[3 * rank :] or (False,) * 3
    if len(shape) != rank + 2 or 0 in shape or any(type(flag) is not bool for flag in flags):
        return UNUSUAL
    if any(type(n) is not int or not 0 <= n < 2**31 for n in numbers):
        return UNUSUAL
    # Autocast takes some pools of volumes to float32.
    if dtype not in stages.DTYPES or (dtype != torch.float32 and rank == 3):
        return f"it runs in {dtype_name(dtype)}"
    if len(numbers) == rank:
        axes = list(zip(shape[2:], numbers, strict=True))
        if any(count < 1 or length % count for length, count in axes):
            return "its windows differ in size"
        numbers = tuple(length // count for length, count in axes) * 2 + (0,) * rank
    size, stride, padding = numbers[:rank], numbers[rank : 2 * rank], numbers[2 * rank :]
    maximum, ceil_mode, counts_padding = flags
    input = torch.empty_strided(shape, strides, device="meta")
    try:
        pool = getattr(torch.ops.aten, f"avg_pool{rank}d")
        sides = pool(input, size, stride, padding, ceil_mode).shape
    except (RuntimeError, ZeroDivisionError):  # torch knows what to raise
        return UNUSUAL
    if min(*size, *stride) < 1 or any(2 * p > k for p, k in zip(padding, size, strict=True)):
        return UNUSUAL
    memory_format = _compat.suggest_memory_format(input)
    # torch pools a signal as an image of one row, and keeps channels-last only for a 3-D maximum.
    if rank == 1 and not input.is_contiguous():
        return "its input is not contiguous"
    if rank == 3 and not maximum and memory_format != torch.contiguous_format:
        as_planar = as_planar or len(settings) > rank or math.prod(sides[2:]) > 1
    source = Geometry.of(shape, dtype, 0, memory_format)
    target = Geometry.of(sides, dtype, 0, torch.contiguous_format if as_planar else memory_format)
    return Pooling(source, target, None, size, stride, padding, maximum, ceil_mode, counts_padding)


def offer(op: Pooling) -> Offer | str:
    widest = _MAX_LENGTH if len(op.size) == 1 else _MAX_WIDTH
    if op.input.shape[-1] > widest:
        return f"its input is more than {widest} wide"
    if len(op.size) > 1:
        overlap = op.size[-2] > op.stride[-2] and op.output.shape[-2] > 1
        if (op.maximum or overlap) and op.size[-2] > _MAX_ROWS:
            return f"its window is more than {_MAX_ROWS} high"
    kernels = stages.pool_kernels(
        op.input.shape,
        op.output.shape,
        op.planar,
        dtype_name(op.input.dtype),
        size=op.size,
        stride=op.stride,
        padding=op.padding,
        maximum=op.maximum,
        counts_padding=op.counts_padding,
    )
    # In NCHW, torch finds maxima one value at a time.
    alone = op.maximum and all(op.planar) and op.input.shape[1] >= 16
    gain = Gain.NONE if not _gains(op) else Gain.ALONE if alone else Gain.WITH_NORM
    return Offer("pooling", kernels, gain)


def is_worth_a_call(op: Pooling) -> bool:
    """A narrow input leaves most of a vector empty, and a tiny image has too few values."""
    _, channels, *sides = op.input.shape
    is_wide = channels >= (4 if any(op.planar) else 16)
    return is_wide and math.prod(op.input.shape) >= 1 << 14 and math.prod(sides) >= 16


def _gains(op: Pooling) -> bool:
    """In channels-last, torch's windows are quick: we match them only on an image too large for the
    cache, in float32, and where few of them overlap. There the stage is worth its memory."""
    if not is_worth_a_call(op):
        return False
    if any(op.planar) or math.prod(op.output.shape[2:]) == 1:
        return True
    is_large = math.prod(op.input.shape) >= 1 << 22 and op.input.dtype == torch.float32
    return (is_large or len(op.size) > 2) and math.prod(op.size) <= 9 * math.prod(op.stride)
