"""Convolutions with one filter for each channel."""

from __future__ import annotations

import math

from .._native import stages
from .interface import Convolution

NAME = "depthwise"
GAINS_ALONE = False
_MAX_WIDTH = 2048  # each thread keeps several whole rows


def claims(c: Convolution) -> bool:
    return c.groups == c.input.shape[1] == c.output.shape[1] > 1


def unsupported(c: Convolution) -> str | None:
    if c.size not in ((3, 3), (5, 5), (7, 7)):
        return "its filter is not 3 x 3, 5 x 5 or 7 x 7"
    if c.stride not in ((1, 1), (2, 2)):
        return "its stride is not 1 or 2 on both axes"
    if c.dilation != (1, 1):
        return "it is dilated"
    if max(c.padding) >= c.size[0]:
        return "its padding is as wide as its filter"
    if c.weight.layout != "contiguous":
        return "its weight has unusual strides"
    if c.input.shape[3] > _MAX_WIDTH:
        return f"its input is more than {_MAX_WIDTH} wide"
    return None


def is_profitable(c: Convolution) -> bool:
    """torch is at its best on 3 x 3 filters in channels-last."""
    values, (_, channels, _, width) = math.prod(c.input.shape), c.input.shape
    if c.planar or c.size[0] > 3:
        return values >= 1 << 14 and channels >= (4 if c.planar else 16)
    return values >= 1 << 19 and channels >= 16 and width <= 256


def kernels(c: Convolution) -> stages.Kernels:
    return stages.depthwise_kernels(c.input, c.size[0], c.stride[0], c.padding)
