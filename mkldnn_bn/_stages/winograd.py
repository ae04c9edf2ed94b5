"""Dense convolutions with 3-wide filters, by Winograd's F(4 x 4, 3 x 3)."""

from __future__ import annotations

import math

import torch

from .._native import stages
from .convolution import Convolution

NAME = "winograd"
KIND = Convolution
GAINS_ALONE = True
_TILE = 4  # the side of the square of outputs that one transform makes


def claims(op: Convolution) -> bool:
    return op.groups == 1 and op.size in ((3, 3), (3, 3, 3), (1, 3, 3))


def unsupported(op: Convolution) -> str | None:
    if max(op.stride) > 1:
        return "it is strided"
    if max(op.dilation) > 1:
        return "it is dilated"
    if any(padding > size // 2 for padding, size in zip(op.padding, op.size, strict=True)):
        return "its padding makes the output larger than the input"
    if op.input.dtype != torch.float32:
        return "it runs in bfloat16"
    return None


def is_profitable(op: Convolution) -> bool:
    """Narrow inputs leave too few products to pay for the transforms. So do tiles that lie mostly
    outside the image, and, for a large weight, few tiles."""
    *others, height, width = (op.output.shape[0], *op.output.shape[2:])
    tiles = -(-height // _TILE) * -(-width // _TILE)
    outputs, inputs = op.weight.shape[:2]
    return (
        inputs >= 16
        and 2 * height * width >= tiles * _TILE**2
        and (tiles * math.prod(others) >= 16 or inputs * outputs <= 64 * 128)
    )


def kernels(op: Convolution) -> stages.Kernels:
    """An image is a volume of one plane."""
    depth_and_side, padding = (1, *op.size)[-3:-1], (0, *op.padding)[-3:]
    filter = (op.weight.shape[0], depth_and_side, padding, op.weight.layout == "channels_last")
    return stages.dense_kernels(op.input.shape, op.planar, *filter)
