"""What `explain` returns."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from . import report_text
from .time_shares import PYTHON


class _Fields(NamedTuple):
    name: str
    shape: tuple[int, ...] | None  # None if the layer was not called
    layout: str | None
    engine: str | None
    activation: str | None
    residual: bool
    reason: str  # why no activation or add was fused; empty if one was


class Row(_Fields):
    """Its other attributes stand outside the tuple, which programs unpack."""

    kind: str = "batch"  # or "group", "instance", "ghost", "masked", "renorm", "masked renorm"
    stage_before: str | None = None  # the back end of the fused op that makes its input
    stage_after: str | None = None  # and of the one that applies it while reading
    gate: bool = False  # its output is scaled on the way, as in squeeze-and-excite
    concatenation: bool = False  # its input is one, and is never built

    def fused_steps(self) -> list[str]:
        before = self.stage_before and f"{self.stage_before} before"
        after = self.stage_after and f"{self.stage_after} after"
        parts = ("concatenation" * self.concatenation, before, "residual" * self.residual)
        steps = (*parts, self.activation, "gate" * self.gate, after)
        return [step for step in steps if step]

    def describe(self) -> str:
        return " + ".join(self.fused_steps()) or f"no: {self.reason}"


class _ConvolutionFields(NamedTuple):
    name: str
    engine: str  # "winograd", "direct", "pointwise", "depthwise" or "torch"
    reason: str  # why it is torch's; empty if it is not


class ConvolutionRow(_ConvolutionFields):
    route: str = "torch"  # or "fused", or "enable"
    shape: tuple[int, ...] | None = None  # of its input; None if it was not called
    is_split: bool = False  # its backward is torch's if its forward is ours, or the other way
    is_unsafe: bool = False  # it is torch's, which can crash or be wrong on it
    share: float = 0.0  # of a step's time, forward and backward


@dataclass(frozen=True)
class Report:
    """A row per norm layer and per convolution, and suggestions. `print` shows a summary."""

    rows: tuple[Row, ...]
    suggestions: tuple[str, ...]
    convolutions: tuple[ConvolutionRow, ...] = ()
    time_shares: dict[str, float] = field(default_factory=dict, compare=False)  # by kind of op
    enabled_share: float = field(default=0.0, compare=False)  # ours, through `enable()`

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def fused_share(self) -> float:
        """The share of the normalised values that have a fused activation or add."""
        sizes = [(math.prod(row.shape), row) for row in self.rows if row.shape is not None]
        fused = sum(size for size, row in sizes if row.activation or row.residual)
        return fused / max(sum(size for size, _ in sizes), 1)

    @property
    def our_share(self) -> float:
        """The share of a step's time that runs on our kernels."""
        return sum(share for kind, share in self.time_shares.items() if kind.startswith("our"))

    @property
    def serial_share(self) -> float:
        """The share between ops, which more cores do not shorten. torch's own set-up adds to it."""
        return self.time_shares.get(PYTHON, 0.0)

    def __repr__(self) -> str:
        return report_text.describe(self)
