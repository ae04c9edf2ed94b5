"""A copy, which is a pool with windows of one position. It is a stage for values that have no op
to ride on: it normalises, scales or measures them, and may change their layout."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._core.call import Gradients, Needs
from .._native import stages
from .._native.geometry import dense_geometry
from . import pooling
from .interface import UNUSUAL, Gain, Offer, Sizes


@dataclass(frozen=True)
class Copy(pooling.Pooling):
    needed: bool  # whatever it costs

    def torch_backward(self, dy: Tensor, input: Tensor, weight: Any, needs: Needs) -> Gradients:
        return dy, None, None


def describe(
    shape: Sizes, strides: Sizes, as_planar: bool, dtype: torch.dtype, needed: bool
) -> Copy | str:
    if dtype not in stages.DTYPES or len(shape) not in (3, 4, 5) or 0 in shape:
        return UNUSUAL
    input, ones = dense_geometry(shape, strides, dtype), (1,) * (len(shape) - 2)
    output = input.contiguous() if as_planar else input
    return Copy(input, output, None, ones, ones, (0,) * len(ones), False, False, False, needed)


def offer(op: Copy) -> Offer | str:
    if isinstance(found := pooling.offer(op), str):
        return found
    gains = op.needed or pooling.is_worth_a_call(op)
    return Offer("copy", found.kernels, Gain.WITH_NORM if gains else Gain.NONE)
