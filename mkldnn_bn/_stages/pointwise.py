"""Dense convolutions with 1 x 1 filters. They share Winograd's matrix product."""

from __future__ import annotations

import torch

from .._native import stages
from .interface import Convolution

NAME = "pointwise"
GAINS_ALONE = False


def claims(c: Convolution) -> bool:
    return c.groups == 1 and c.size == (1, 1)


def unsupported(c: Convolution) -> str | None:
    if max(c.stride) > 1:
        return "it is strided"
    if max(c.padding) > 0:
        return "it is padded"
    if c.input.dtype != torch.float32:
        return "it runs in bfloat16"
    return None


def is_profitable(c: Convolution) -> bool:
    """A narrow input leaves most of a vector empty, and a large weight needs enough positions."""
    batch, inputs, height, width = c.input.shape
    return inputs >= 16 and height * width > 1 and batch * height * width >= 64


def kernels(c: Convolution) -> stages.Kernels:
    return stages.dense_kernels(c.input, c.weight, c.padding)
