"""Says whether our kernels or torch's are the faster for a convolution, in each pass.

The kernels estimate their own cycles, and torch's are taken to be those of a direct sum. What that
misses is learned from the nearest of some thousand timed convolutions, which benchmarks/routing.py
records. Where none is near, the answer is torch. Nothing is timed in a user's process, because the
bits of a result would then depend on the machine's load.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from .._compat import convolutions
from .._compat.convolutions import Products
from .._native import library
from .._native.stages import DenseKernels, Kernels
from .convolution import Convolution
from .interface import Gain, Passes

FOLDER = Path(__file__).with_name("timed")
_NEIGHBOURS = 6
_FARTHEST = 3.0  # about three doublings of one size
# A cautious guess is lower by these parts of the neighbours' spread, and of the nearest's distance.
_BY_SPREAD, _BY_DISTANCE = 0.5, 0.07
_TORCHS_CALL, _OUR_CALL = 150_000, 30_000  # in cycles
# Timed alone, torch's op finds its set-up in the cache. In a step it does not, and that takes one
# core up to half a millisecond, however many there are. So a pass is ours if it is nearly as fast,
# or if it loses fewer than these cycles.
_NEARLY, _SET_UP = 0.92, 350_000
# What a stage saves for each vector of its input and output in float32, if a norm is next to it. It
# then also saves memory, which is worth a little time.
_NORM_PASSES = 25
_WITH_NORM = 0.92
# The build for tests has AVX-512's width, and so its routes.
_ALIKE = {"portable16": "avx512"}
# The tables are for float32. In half precision our time is about the same, and torch's is this many
# times as long: 2.5 in whole steps on Ice Lake, and about half in single layers on Zen 5.
# Nothing of ours has been timed beside AMX.
_IN_HALF = {
    Products.UNFOLDED: math.inf,
    Products.WIDENED: 2.5,
    Products.PAIRS: 0.5,
    Products.TILES: 0.0,
}


class Timed(NamedTuple):
    """One convolution of a table."""

    kind: str
    place: tuple[float, ...]
    # For each pass, the logarithm of the measured speed-up over the estimated one.
    surprises: tuple[float, ...]

    def line(self) -> str:
        return ",".join([self.kind, *(f"{each:.3g}" for each in (*self.place, *self.surprises))])

    @staticmethod
    def parse(line: str) -> Timed:
        kind, *numbers = line.split(",")
        values = tuple(map(float, numbers))
        return Timed(kind, values[:-3], values[-3:])


def _widths(op: Convolution) -> tuple[int, int]:
    return op.input.shape[1] // op.groups, op.output.shape[1] // op.groups


def _positions(op: Convolution) -> int:
    """Those at which the whole filter is applied."""
    return op.input.shape[0] * math.prod((op.input if op.transposed else op.output).shape[2:])


def _thinning(op: Convolution) -> int:
    """The positions that it takes in for each of those. It is the stride, unless a filter with no
    padding spans most of an axis."""
    longer = op.output if op.transposed else op.input
    return max(math.prod(op.stride), math.prod(longer.shape) // longer.shape[1] // _positions(op))


def kind_of(op: Convolution, kernels: Kernels) -> str:
    """Both sides have other kernels for another kind, so only its own timings count."""
    grouping = "dense" if op.groups == 1 else "depthwise" if _widths(op) == (1, 1) else "grouped"
    if isinstance(kernels, DenseKernels) and kernels.transforms:
        grouping = "winograd" if op.groups == 1 else "grouped winograd"
    elif isinstance(kernels, DenseKernels) and kernels.has_separate_groups:
        grouping = "separate groups"
    return f"{grouping}{' transposed' * op.transposed} {'nchw' if op.planar[1] else 'nhwc'}"


def place_of(op: Convolution) -> tuple[float, ...]:
    """Its sizes, in doublings, each weighted by how much it changes the speed-up."""
    taps, (inputs, outputs) = math.prod(op.size), _widths(op)
    sizes = [
        (_positions(op), 0.35),
        (min(op.input.shape[-1], 128), 0.4),
        (inputs, 0.4),
        (outputs, 0.4),
        (min(inputs, 16), 0.7),  # a narrow side fills only a part of a vector
        (min(outputs, 16), 0.7),
        (op.groups, 0.35),
        (taps, 0.5),
        (min(taps, 2), 2),
        (_thinning(op), 0.6),
        (min(max(op.stride), 2), 1),
        (max(op.dilation), 0.7),
        (2 ** len(op.size), 0.8),
    ]
    return tuple(round(weight * math.log2(size), 1) for size, weight in sizes)


def _vectors(op: Convolution) -> float:
    return (math.prod(op.input.shape) + math.prod(op.output.shape)) / library.lanes()


def direct_cycles(op: Convolution) -> float:
    """Of one pass, for a kernel that fills its vectors."""
    weights = math.prod(op.weight.shape) / library.lanes()
    return weights * (0.55 * _positions(op) + 10) + 8 * _vectors(op)


def estimates(op: Convolution, cycles: Sequence[float]) -> list[tuple[float, float]]:
    """torch's cycles and ours for each pass, given ours from the input and from the output."""
    (forward, backward), torchs = cycles, direct_cycles(op)
    both = min(2 * backward, backward + forward)
    passes = ((torchs, forward), (2 * torchs, both), (torchs, forward))
    return [(theirs + _TORCHS_CALL, ours + _OUR_CALL) for theirs, ours in passes]


class Guess(NamedTuple):
    """Of a surprise."""

    likely: float
    cautious: float


def surprises_near(place: Sequence[float], timed: Iterable[Timed]) -> list[Guess] | None:
    """For each pass, from the nearest timed convolutions. None if there is none."""
    distances = ((math.dist(place, each.place), each.surprises) for each in timed)
    nearest = heapq.nsmallest(_NEIGHBOURS, distances)
    if not nearest or nearest[0][0] > _FARTHEST:
        return None
    weights = [1 / (0.3 + distance) ** 2 for distance, _ in nearest]

    def mean(values: Iterable[float]) -> float:
        return sum(map(math.prod, zip(weights, values, strict=True))) / sum(weights)

    found = []
    for values in zip(*(surprises for _, surprises in nearest), strict=True):
        centre = mean(values)
        spread = math.sqrt(mean((each - centre) ** 2 for each in values))
        found.append(Guess(centre, centre - _BY_SPREAD * spread - _BY_DISTANCE * nearest[0][0]))
    return found


@cache
def _timings(isa: str) -> dict[str, list[Timed]]:
    """By kind. An instruction set that has not been timed has none, and all stays torch's."""
    path = FOLDER / f"{_ALIKE.get(isa, isa)}.csv"
    table: dict[str, list[Timed]] = {}
    for timed in map(Timed.parse, path.read_text().splitlines() if path.exists() else ()):
        table.setdefault(timed.kind, []).append(timed)
    return table


def _slowness(op: Convolution, is_depthwise: bool) -> float:
    """torch's time in this dtype, over that in float32."""
    if op.input.dtype == torch.float32:
        return 1.0
    return _IN_HALF[convolutions.products_in(op.input.dtype, is_depthwise)]


def gains(op: Convolution, kernels: Kernels, cycles: Sequence[float]) -> tuple[Gain, Passes]:
    """As a stage, which runs forward and backward or neither, and in each of torch's own ops."""
    table = _timings(library.isa())
    slowness = _slowness(op, not isinstance(kernels, DenseKernels))
    surprises = surprises_near(place_of(op), table.get(kind_of(op, kernels), ()))
    if surprises is None or slowness in (0, math.inf):
        is_ours = bool(table) and slowness > 1
        return Gain.ALONE if is_ours else Gain.NONE, Passes(is_ours, is_ours, is_ours)
    torchs, ours = zip(*estimates(op, cycles), strict=True)
    torchs = tuple(slowness * each for each in torchs)
    likely, at_worst = (
        [own / math.exp(surprise) for own, surprise in zip(ours, guesses, strict=True)]
        for guesses in zip(*surprises, strict=True)
    )
    pairs = zip(torchs, at_worst, strict=True)
    passes = Passes._make(max(a / _NEARLY, a + _SET_UP) >= b for a, b in pairs)
    is_stem = op.input.shape[1] <= 4 and math.prod(op.size) < 64 and not op.transposed

    def step(cycles: Sequence[float]) -> float:
        return cycles[0] + cycles[2 if is_stem else 1]  # a stem's input needs no gradient

    if step(torchs) + 2 * _SET_UP >= step(at_worst):
        return Gain.ALONE, passes
    saved = _NORM_PASSES * _vectors(op) * op.input.dtype.itemsize / 4
    with_norm = step(torchs) + saved >= _WITH_NORM * step(likely)
    return Gain.WITH_NORM if with_norm else Gain.NONE, passes
