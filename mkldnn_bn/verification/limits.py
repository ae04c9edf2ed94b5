"""How far a result may be from its formula. docs/accuracy.md explains these limits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

_LIMITS = {
    torch.float64: 1e-10,
    torch.float32: 1e-5,
    torch.bfloat16: 2**-8 + 1e-5,
    torch.float16: 2**-11 + 1e-5,
}
_ONEDNN_LIMIT, _ONEDNN_FEW_VALUES = 1e-4, 2048  # up to so many in a channel, it has the usual one
# Where terms cancel, their sum may be off by this part of their magnitudes: a few roundings.
ROUNDING = 2**-20


class Expected(NamedTuple):
    """A formula's value in float64."""

    value: Tensor
    # What no float32 program could avoid: the rounding of terms that cancel, and the other side of
    # a kink or of a near tie. It costs as much again, so it is worked out only when it matters.
    slack: Callable[[], Tensor]


class Result(NamedTuple):
    """One tensor that a call made."""

    name: str
    actual: Tensor
    expected: Expected
    dtype: torch.dtype | None = None  # that it was computed in, if not its own

    def limit(self, engine: str, shape: tuple[int, ...]) -> float:
        """For a call whose input has that shape."""
        is_long_sum = engine == "onednn" and math.prod(shape) > _ONEDNN_FEW_VALUES * shape[1]
        return max(_LIMITS[self.dtype or self.actual.dtype], _ONEDNN_LIMIT * is_long_sum)


def exactly(value: Tensor) -> Expected:
    return Expected(value, lambda: torch.zeros_like(value))


def error_of(result: Result, limit: float, factors: Iterable[Tensor]) -> float:
    """The largest difference, over the formula's largest magnitude. Above `limit`, only what the
    slack does not explain counts. `factors` are what the call may multiply by its padding."""
    actual, expected = result.actual.double(), result.expected.value
    kind = torch.finfo(result.dtype or result.actual.dtype)
    counts = expected.abs() <= kind.max
    if not (actual.isfinite() | ~counts).all():
        # Whether NaN times the padding's zeros counts is each implementation's choice.
        if all(each.isfinite().all() for each in factors):
            return math.inf
        counts &= actual.isfinite()
    if not counts.any():
        return 0.0
    # Below the smallest normal number, a dtype has fewer digits.
    scale = max(float(expected.abs().where(counts, 0).max()), kind.tiny)
    difference = (actual - expected).abs().where(counts, 0)
    if (error := float(difference.max()) / scale) <= limit:
        return error
    unexplained = difference - result.expected.slack().nan_to_num(math.inf)
    return max(float(unexplained.max()), 0.0) / scale
