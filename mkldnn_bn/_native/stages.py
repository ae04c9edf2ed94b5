"""The native side of a stage: its kernels, and the tensors that they take."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from .geometry import Geometry, spec, vector_spec
from .library import _C
from .memory import copy_into

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
Kernels = _C.Stage
NativePlan = _C.StagePlan
Closer = _C.Closer
pool_kernels = _C.pool_stage
depthwise_kernels = _C.depthwise_stage
DenseKernels = _C.DenseStage
# The time of convolutions, by the shapes of their input and weight.
Seconds = defaultdict[tuple[tuple[int, ...], tuple[int, ...]], float]


class Leaves(NamedTuple):
    """The tensors that a stage's results depend on. Backward has the same record of their
    gradients, and one of whether each is needed."""

    input: Any = None
    moments: Any = None  # the input's
    norm_weight: Any = None
    norm_bias: Any = None
    weight: Any = None
    bias: Any = None
    gate: Any = None
    residual: Any = None


class Results(NamedTuple):
    """What a stage makes, or the gradients of that."""

    output: Any
    moments: Any = None  # the output's
    activated: Any = None  # what a prologue with a residual made of the input


@contextmanager
def timing() -> Iterator[Seconds]:
    """Once the block has ended, the result has the time of this thread's stages."""
    seconds: Seconds = defaultdict(float)
    _C.time_stages(True)
    try:
        yield seconds
    finally:
        for call in _C.time_stages(False):
            seconds[tuple(call.input), tuple(call.weight)] += call.seconds


def with_strides(geometry: Geometry, strides: tuple[int, ...]) -> Geometry:
    """The same memory. Only the strides of axes of length 1 may differ."""
    return replace(geometry, strides=strides, spec=spec(geometry.size, strides, geometry.dtype))


def moments_spec(channels: int) -> _C.TensorSpec:
    """Moments are one row: the count, and for each segment the means and the biased variances."""
    return vector_spec(1 + 2 * channels, torch.float64)


def native_plan(
    kernels: Kernels, name: str, input: Geometry, output: Geometry, weight: Geometry | None
) -> NativePlan:
    def moments(of: Geometry) -> tuple[_C.TensorSpec, _C.TensorSpec]:
        return moments_spec(of.shape[1]), moments_spec(of.shape[0] * of.shape[1])

    gate = (*input.shape[:2], *[1] * (len(input.shape) - 2))
    return NativePlan(
        kernels,
        name,
        input=input.spec,
        output=output.spec,
        weight=weight.spec if weight else vector_spec(0, input.dtype),
        bias=vector_spec(output.shape[1], input.dtype),
        gate=Geometry.of(gate, torch.float32, 0, torch.contiguous_format).spec,
        input_moments=moments(input),
        moments=moments(output),
        samples=input.shape[0],
        copy=copy_into,
    )
