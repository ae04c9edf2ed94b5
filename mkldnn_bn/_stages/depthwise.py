"""Convolutions with one filter for each channel."""

from __future__ import annotations

import math

from .._compat import convolutions
from .._native import stages
from .._native.geometry import dtype_name
from . import routing
from .convolution import Convolution
from .interface import Gain, Offer

_MAX_SPANNED = 1 << 15  # each thread keeps several whole rows, with at most this many positions
_MAX_WIDTH = 2048  # of an image


def offer(op: Convolution) -> Offer | str | None:
    if not op.is_depthwise or op.breaks_torch:
        return None
    if reason := _unsupported(op):
        return reason
    kernels = stages.depthwise_kernels(
        op.input.shape,
        op.output.shape,
        op.planar,
        dtype_name(op.input.dtype),
        size=op.size,
        stride=op.stride,
        dilation=op.dilation,
        padding=op.padding,
    )
    cycles = (routing.direct_cycles(op),) * 2
    gain, passes = routing.gains(op, kernels, cycles)
    if convolutions.runs_depthwise_backward_as_dense(op.input.dtype, op.spans, op.stride):
        gain, passes = Gain.ALONE, passes._replace(backward=True)
    elif gain != Gain.ALONE:
        gain = Gain.WITH_NORM if _gains_with_norm(op) else Gain.NONE
    return Offer("depthwise", kernels, gain, passes, cycles)


def _unsupported(op: Convolution) -> str | None:
    width, (rows, columns) = op.input.shape[-1], (1, *op.spans)[-2:]
    if max(op.stride) > 2:
        return "it is depthwise, and its stride is more than 2"
    if op.stride[-1] > 1 and op.dilation[-1] > 1:
        return "it is depthwise, and both strided and dilated"
    if any(padding >= span for padding, span in zip(op.padding, op.spans, strict=True)):
        return "it is depthwise, and its padding is as wide as its filter"
    if op.weight.layout != "contiguous":
        return "its weight has unusual strides"
    if rows > 1 and width > _MAX_WIDTH:
        return f"its input is more than {_MAX_WIDTH} wide"
    if rows * (width + columns) > _MAX_SPANNED:
        return "its filter or its dilation is too large for the input's width"
    return None


def _gains_with_norm(op: Convolution) -> bool:
    """It is bound by memory, so the passes that it saves count for more than its own speed. torch
    is at its best on undilated 3 x 3 filters in channels-last."""
    values, channels, width = math.prod(op.input.shape), op.input.shape[1], op.input.shape[-1]
    if any(op.planar) or max(op.spans) > 3:
        return values >= 1 << 14 and channels >= (4 if any(op.planar) else 16)
    return values >= 1 << 19 and channels >= 16 and width <= 256
