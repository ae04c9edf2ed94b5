"""Convolutions with one filter for each channel."""

from __future__ import annotations

import math

from .._native import stages
from .._native.geometry import dtype_name
from .convolution import Convolution

NAME = "depthwise"
KIND = Convolution
GAINS_ALONE = False
_MAX_WIDTH = 2048  # each thread keeps several whole rows
_MAX_SPANNED = 1 << 15  # positions in those rows


def claims(op: Convolution) -> bool:
    return op.groups == op.input.shape[1] == op.output.shape[1] > 1


def unsupported(op: Convolution) -> str | None:
    if op.size not in ((3, 3), (5, 5), (7, 7)):
        return "its filter is not 3 x 3, 5 x 5 or 7 x 7"
    if op.stride not in ((1, 1), (2, 2)):
        return "its stride is not 1 or 2 on both axes"
    if op.dilation != (1, 1) and (op.dilation[0] != op.dilation[1] or op.stride != (1, 1)):
        return "it is dilated, and either strided or not alike on both axes"
    span = (op.size[0] - 1) * op.dilation[0] + 1
    if max(op.padding) >= span:
        return "its padding is as wide as its filter"
    if op.weight.layout != "contiguous":
        return "its weight has unusual strides"
    if op.input.shape[3] > _MAX_WIDTH:
        return f"its input is more than {_MAX_WIDTH} wide"
    if span * (op.input.shape[3] + span) > _MAX_SPANNED:
        return "its dilation is too large for the input's width"
    return None


def is_profitable(op: Convolution) -> bool:
    """torch is at its best on undilated 3 x 3 filters in channels-last."""
    values, (_, channels, _, width) = math.prod(op.input.shape), op.input.shape
    if any(op.planar) or op.size[0] > 3 or op.dilation[0] > 1:
        return values >= 1 << 14 and channels >= (4 if any(op.planar) else 16)
    return values >= 1 << 19 and channels >= 16 and width <= 256


def kernels(op: Convolution) -> stages.Kernels:
    input = (op.input.shape, op.planar, dtype_name(op.input.dtype))
    return stages.depthwise_kernels(*input, op.size[0], op.stride[0], op.padding, op.dilation[0])
