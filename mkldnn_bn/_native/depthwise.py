"""Plans for depthwise convolutions: one per signature, cached."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.call import Gradients, Needs
from .geometry import Geometry, dtype_name, spec, vector_spec
from .library import _C
from .memory import conform, conform_vector

FORWARD, BACKWARD = "mkldnn_bn::depthwise", "mkldnn_bn::depthwise_backward"


class Filter(NamedTuple):
    size: int
    stride: int
    padding: tuple[int, ...]

    def output_size(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        axes = zip(shape[2:], self.padding, strict=True)
        return tuple((n + 2 * padding - self.size) // self.stride + 1 for n, padding in axes)


class Plan:
    def __init__(self, input: Geometry, filter: Filter) -> None:
        channels, size = input.shape[1], filter.output_size(input.shape)
        self.input, self.filter = input, filter
        self.output = Geometry.of((*input.shape[:2], *size), input.dtype, 0, input.memory_format)
        self.taps = Geometry.of(
            (channels, 1, filter.size, filter.size), torch.float32, 0, torch.contiguous_format
        )
        self.problem = _C.Depthwise(
            shape=input.shape,
            output=size,
            padding=filter.padding,
            size=filter.size,
            stride=filter.stride,
            planar=input.layout == "contiguous",
            dtype=dtype_name(input.dtype),
        )
        self._native = _C.DepthwisePlan(
            self.problem,
            input=input.spec,
            output=self.output.spec,
            filter=self.taps.spec,
            bias=vector_spec(channels, torch.float32),
            statistics=spec((1 + 2 * channels,), (1,), torch.float64),
        )

    def forward(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        layer: _C.NormState | None,
        measure: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and, with `measure`, its count, means and biased variances."""
        bias = conform_vector(bias, self.input.shape[1], torch.float32)
        tensors = (conform(input, self.input), conform(weight, self.taps), bias)
        return self._native.forward(*tensors, layer, measure)

    def backward(
        self,
        input: Tensor,
        weight: Tensor,
        grad_output: Tensor,
        layer: _C.NormState | None,
        needs: Needs,
    ) -> Gradients:
        """For the input, the layer's weight and bias, and the convolution's."""
        tensors = (conform(input, self.input), conform(weight, self.taps))
        return self._native.backward(*tensors, conform(grad_output, self.output), layer, needs)


plan_of = lru_cache(maxsize=1024)(Plan)
