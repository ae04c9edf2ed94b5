"""Dense convolutions with 1 x 1 filters. They share Winograd's matrix product."""

from __future__ import annotations

import torch

from .._native import stages
from .convolution import Convolution

NAME = "pointwise"
KIND = Convolution
GAINS_ALONE = False


def claims(op: Convolution) -> bool:
    return op.groups == 1 and op.size == (1, 1)


def unsupported(op: Convolution) -> str | None:
    if max(op.stride) > 1:
        return "it is strided"
    if max(op.padding) > 0:
        return "it is padded"
    if op.input.dtype != torch.float32:
        return "it runs in bfloat16"
    return None


def is_profitable(op: Convolution) -> bool:
    """A narrow input leaves most of a vector empty, and a large weight needs enough positions."""
    batch, inputs, height, width = op.input.shape
    return inputs >= 16 and height * width > 1 and batch * height * width >= 64


def kernels(op: Convolution) -> stages.Kernels:
    return stages.dense_kernels(op.input, op.weight, op.padding)
