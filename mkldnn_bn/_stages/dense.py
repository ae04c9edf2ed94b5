"""Convolutions that are matrix products over the channels, of any geometry."""

from __future__ import annotations

import math

import torch

from .._native import library, stages
from .convolution import Convolution
from .interface import Gain, Offer, Sizes

# How many times Winograd's estimated cost counts beside the direct one. Where the two are close,
# the direct one is the faster in practice. Tests change it.
HANDICAP = 1.15
# Each thread keeps a block's values for every tap, and for every phase of the stride.
_MAX_TAPS = 1024
_MAX_PHASES = 64
_MAX_SPAN_WITH_HOLES = 32
# In cycles: what torch's calls cost more than ours, and what a stage saves for each vector. With a
# norm it also saves memory, which is worth a little time.
_TORCHS_CALL = 400_000
_NORM_PASSES = 15
# Less work than this is not worth a plan.
_LEAST_CYCLES = 100_000
_LEAST_CYCLES_ALONE = 200_000


def offer(op: Convolution) -> Offer | str:
    if op.input.dtype != torch.float32:
        return "it runs in bfloat16"
    stride = _stride(op)
    if math.prod(op.size) > _MAX_TAPS or (math.prod(stride) > _MAX_PHASES and not op.crashes_torch):
        return "its filter or its stride is very large"
    axes = zip(op.spans, op.stride, op.dilation, strict=True)
    if any(span > _MAX_SPAN_WITH_HOLES and min(rest) > 1 for span, *rest in axes):
        return "it is both strided and widely dilated"
    kernels = stages.DenseKernels(
        op.input.shape,
        op.output.shape,
        (False, False) if _is_linear(op) else op.planar,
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
    return Offer(name, kernels, Gain.ALONE if op.crashes_torch else _gain(op, kernels))


def _stride(op: Convolution) -> Sizes:
    """A filter that takes only one step needs no stride longer than the padded side."""
    longer = (op.output if op.transposed else op.input).shape[2:]
    axes = zip(op.stride, longer, op.padding, strict=True)
    return tuple(min(stride, side + 2 * padding + 1) for stride, side, padding in axes)


def _is_linear(op: Convolution) -> bool:
    """As in a squeeze-and-excite block. With one position, the two layouts are the same."""
    return max(*op.input.shape[2:], *op.output.shape[2:], *op.size, op.groups) == 1


def _visible_share(op: Convolution) -> float:
    """Roughly that of the taps which do not lie in the padding. torch skips the others."""
    axes = zip(
        op.size, op.dilation, (op.output if op.transposed else op.input).shape[2:], strict=True
    )
    return math.prod(
        sum(max(1 - abs(tap - (size - 1) / 2) * dilation / side, 0) for tap in range(size)) / size
        for size, dilation, side in axes
    )


def _gain(op: Convolution, kernels: stages.DenseKernels) -> Gain:
    """From an estimate of each side's cycles for forward and backward. The factors were fitted to
    the times of random convolutions and of those in benchmarks/families.py, on AVX2 and on
    AVX-512."""
    (batch, inputs, *sides), (_, outputs, *output_sides) = op.input.shape, op.output.shape
    positions = batch * math.prod(sides if op.transposed else output_sides)
    narrowest, lanes = min(inputs, outputs), library.lanes()
    if _is_linear(op) and batch >= 8 and narrowest >= 4:
        return Gain.ALONE  # most of torch's time goes to reordering the weight
    if positions < 16 or max(*sides, *output_sides) == 1 or (max(op.size) == 1 and narrowest < 8):
        return Gain.NONE  # torch makes one plain matrix product of these
    if max(op.size) > max(sides) and narrowest < 64 and not op.transposed:
        return Gain.NONE  # most of the products would be with padding
    if max(op.dilation) >= 6 and not kernels.transforms and narrowest // op.groups < 128:
        return Gain.NONE  # our patches would be read in runs of a few positions
    # In vectors. torch fills those of each group's channels with zeros.
    weights = math.prod(op.weight.shape) / lanes
    values = (math.prod(op.input.shape) + math.prod(op.output.shape)) / lanes
    widths = (inputs // op.groups, outputs // op.groups)
    filling = sum(-(-width // lanes) * lanes / width for width in widths) / 2
    is_stem = inputs in (1, 3)  # torch has kernels for those, and their input needs no gradient
    products = positions * weights * _visible_share(op) * (0.9 if is_stem else 1.6 * filling)
    # torch reorders every NCHW tensor into a blocked layout and back.
    torchs = products + (68 if all(op.planar) else 12) * values + 72 * weights
    forward, backward = kernels.cycles
    ours = forward + (forward if is_stem else 2 * backward)
    ours += (100 if kernels.transforms else 30) * weights
    if torchs >= _LEAST_CYCLES_ALONE and torchs + _TORCHS_CALL >= 1.05 * ours:
        return Gain.ALONE
    gains = torchs >= _LEAST_CYCLES and torchs + _TORCHS_CALL + _NORM_PASSES * values >= 0.92 * ours
    return Gain.WITH_NORM if gains else Gain.NONE
