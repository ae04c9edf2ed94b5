"""Dense convolutions with 1 x 1 filters. They share Winograd's matrix product."""

from __future__ import annotations

import math

import torch

from . import winograd
from .convolution import Convolution

NAME = "pointwise"
KIND = Convolution
GAINS_ALONE = False


def claims(op: Convolution) -> bool:
    return op.groups == 1 and max(op.size) == 1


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
    batch, inputs, positions = *op.input.shape[:2], math.prod(op.input.shape[2:])
    return inputs >= 16 and positions > 1 and batch * positions >= 64


kernels = winograd.kernels
