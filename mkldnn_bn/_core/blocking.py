"""Conversion between dense and blocked layouts in ordinary torch ops."""

from torch import Tensor
from torch.nn import functional as F


def to_blocked(input: Tensor, block: int) -> Tensor:
    batch, channels, *spatial = input.shape
    groups = -(-channels // block)
    padded = F.pad(input, [0, 0] * len(spatial) + [0, groups * block - channels])
    grouped = padded.reshape(batch, groups, block, *spatial)
    return grouped.permute(0, 1, *range(3, grouped.dim()), 2).contiguous().clone()


def to_dense(data: Tensor, channels: int) -> Tensor:
    batch, groups, *spatial, block = data.shape
    grouped = data.permute(0, 1, data.dim() - 1, *range(2, data.dim() - 1))
    padded = grouped.reshape(batch, groups * block, *spatial)
    return padded.narrow(1, 0, channels).contiguous().clone()
