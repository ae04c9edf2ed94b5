"""The native side of a stage: its kernels, and the tensors that they take."""

from __future__ import annotations

from dataclasses import replace

import torch

from .geometry import Geometry, dtype_name, spec, vector_spec
from .library import _C

Kernels = _C.Stage
NativePlan = _C.StagePlan
Closer = _C.Closer
pool_kernels = _C.pool_stage


def depthwise_kernels(input: Geometry, size: int, stride: int, padding: tuple[int, ...]) -> Kernels:
    planar = input.layout == "contiguous"
    return _C.depthwise_stage(input.shape, planar, dtype_name(input.dtype), size, stride, padding)


def dense_kernels(input: Geometry, weight: Geometry, padding: tuple[int, ...]) -> Kernels:
    """An image is a volume of one plane."""
    depth_and_side, padding = (1, *weight.shape[2:])[-3:-1], (0, *padding)[-3:]
    planar, channels_last = input.layout == "contiguous", weight.layout == "channels_last"
    return _C.dense_stage(
        input.shape, planar, weight.shape[0], depth_and_side, padding, channels_last
    )


def with_strides(geometry: Geometry, strides: tuple[int, ...]) -> Geometry:
    """The same memory. Only the strides of axes of length 1 may differ."""
    return replace(geometry, strides=strides, spec=spec(geometry.size, strides, geometry.dtype))


def moments_spec(channels: int) -> _C.TensorSpec:
    """Moments are one row: the count, the means and the biased variances."""
    return vector_spec(1 + 2 * channels, torch.float64)


def native_plan(
    kernels: Kernels, input: Geometry, output: Geometry, weight: Geometry | None
) -> NativePlan:
    return NativePlan(
        kernels,
        input=input.spec,
        output=output.spec,
        weight=weight.spec if weight else vector_spec(0, torch.float32),
        bias=vector_spec(output.shape[1], torch.float32),
        input_moments=moments_spec(input.shape[1]),
        moments=moments_spec(output.shape[1]),
    )
