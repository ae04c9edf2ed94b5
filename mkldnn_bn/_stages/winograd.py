"""Dense convolutions with 3-wide filters, by Winograd's F(4 x 4, 3 x 3)."""

from __future__ import annotations

import math

import torch

from .._native import stages
from .interface import Convolution

NAME = "winograd"
GAINS_ALONE = True
_TILE = 4  # the side of the square of outputs that one transform makes


def claims(c: Convolution) -> bool:
    return c.groups == 1 and c.size in ((3, 3), (3, 3, 3), (1, 3, 3))


def unsupported(c: Convolution) -> str | None:
    if max(c.stride) > 1:
        return "it is strided"
    if max(c.dilation) > 1:
        return "it is dilated"
    if any(padding > size // 2 for padding, size in zip(c.padding, c.size, strict=True)):
        return "its padding makes the output larger than the input"
    if c.input.dtype != torch.float32:
        return "it runs in bfloat16"
    return None


def is_profitable(c: Convolution) -> bool:
    """Narrow inputs leave too few products to pay for the transforms. So do tiles that lie mostly
    outside the image, and, for a large weight, few tiles."""
    *others, height, width = (c.output.shape[0], *c.output.shape[2:])
    tiles = -(-height // _TILE) * -(-width // _TILE)
    outputs, inputs = c.weight.shape[:2]
    return (
        inputs >= 16
        and 2 * height * width >= tiles * _TILE**2
        and (tiles * math.prod(others) >= 16 or inputs * outputs <= 64 * 128)
    )


def kernels(c: Convolution) -> stages.Kernels:
    return stages.dense_kernels(c.input, c.weight, c.padding)
