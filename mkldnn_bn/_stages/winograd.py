"""Dense convolutions with 3-wide filters, by Winograd's F(4 x 4, 3 x 3)."""

from __future__ import annotations

import torch

from .._native import stages
from .interface import Convolution

NAME = "winograd"
GAINS_ALONE = True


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
    return min(c.weight.shape[:2]) >= 16


def kernels(c: Convolution) -> stages.Kernels:
    return stages.dense_kernels(c.input, c.weight, c.padding)
