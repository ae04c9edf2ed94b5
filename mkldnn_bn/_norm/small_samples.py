"""Where a group or instance norm's samples are so small that torch's kernel is the faster."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .._native.geometry import Geometry


def is_profitable(shape: Sequence[int]) -> bool:
    """Each sample is a call of the kernels, and each of its channels has constants of its own."""
    batch, channels, positions = shape[0], shape[1], math.prod(shape[2:])
    small = positions < 32 or channels * positions < 4096
    return batch * channels > 0 and positions > 1 and not (small and batch * channels > 1024)


def gains_alone(geometry: Geometry) -> bool:
    """In NCHW, torch sums a group's short channels as one run."""
    batch, channels, *sides = geometry.shape
    return geometry.layout != "contiguous" or math.prod(sides) >= 512 or batch * channels <= 1024
