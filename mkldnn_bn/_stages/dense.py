"""Convolutions that are matrix products over the channels, of any geometry."""

from __future__ import annotations

import math

from .._native import stages
from .._native.geometry import dtype_name
from . import routing
from .convolution import Convolution
from .interface import Offer, Sizes

# How many times Winograd's estimated cost counts beside the direct one. Where the two are close,
# the direct one is the faster in practice. Tests change it.
HANDICAP = 1.15
# Each thread keeps a block's values for every tap, and for every phase of the stride.
_MAX_TAPS = 1024
_MAX_PHASES = 64
_MAX_SPAN_WITH_HOLES = 32


def offer(op: Convolution) -> Offer | str:
    stride = _stride(op)
    if math.prod(op.size) > _MAX_TAPS or (math.prod(stride) > _MAX_PHASES and not op.breaks_torch):
        return "its filter or its stride is very large"
    axes = zip(op.spans, op.stride, op.dilation, strict=True)
    if any(span > _MAX_SPAN_WITH_HOLES and min(rest) > 1 for span, *rest in axes):
        return "it is both strided and widely dilated"
    kernels = stages.DenseKernels(
        op.input.shape,
        op.output.shape,
        (False, False) if _is_linear(op) else op.planar,
        dtype_name(op.input.dtype),
        groups=op.groups,
        size=op.size,
        stride=stride,
        dilation=op.dilation,
        padding=op.padding,
        transposed=op.transposed,
        channels_last=op.weight.layout == "channels_last",
        handicap=HANDICAP if op.may_transform else math.inf,
    )
    name = "winograd" if kernels.transforms else "direct" if max(op.size) > 1 else "pointwise"
    return Offer(name, kernels, *routing.gains(op, kernels, kernels.cycles), kernels.cycles)


def _stride(op: Convolution) -> Sizes:
    """A filter that takes only one step needs no stride longer than the padded side."""
    longer = (op.output if op.transposed else op.input).shape[2:]
    axes = zip(op.stride, longer, op.padding, strict=True)
    return tuple(min(stride, side + 2 * padding + 1) for stride, side, padding in axes)


def _is_linear(op: Convolution) -> bool:
    """As in a squeeze-and-excite block. With one position, the two layouts are the same."""
    return max(*op.input.shape[2:], *op.output.shape[2:], *op.size, op.groups) == 1
