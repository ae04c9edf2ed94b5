"""What `explain` returns."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .._core.table import format_table

_MAX_LINES = 24  # a longer report groups the rows that are alike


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

    @property
    def before_depthwise(self) -> bool:
        return self.stage_after == "depthwise"

    @property
    def after_depthwise(self) -> bool:
        return self.stage_before == "depthwise"

    def describe(self) -> str:
        before = self.stage_before and f"{self.stage_before} before"
        after = self.stage_after and f"{self.stage_after} after"
        parts = ("concatenation" * self.concatenation, before, "residual" * self.residual)
        steps = (*parts, self.activation, "gate" * self.gate, after)
        return " + ".join(filter(None, steps)) or f"no: {self.reason}"


class ConvolutionRow(NamedTuple):
    name: str
    engine: str  # "winograd", "pointwise", "depthwise" or "torch"
    reason: str  # why it is torch's; empty if it is not


@dataclass(frozen=True)
class Report:
    """A row per norm layer and per convolution, and suggestions. `print` shows tables."""

    rows: tuple[Row, ...]
    suggestions: tuple[str, ...]
    convolutions: tuple[ConvolutionRow, ...] = ()
    time_shares: dict[str, float] = field(default_factory=dict, compare=False)  # by kind of op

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

    def _groups(self) -> list[list[Row]]:
        groups: dict[object, list[Row]] = {}
        for index, row in enumerate(self.rows):
            alike = (re.sub(r"\d+(?=\.)", "*", row.name), row.kind, *row[2:4], row.describe())
            groups.setdefault(alike if len(self.rows) > _MAX_LINES else index, []).append(row)
        return list(groups.values())

    def _convolution_table(self) -> list[str]:
        groups: dict[tuple[str, str], list[str]] = {}
        for row in self.convolutions:
            groups.setdefault(row[1:], []).append(row.name)
        table = [("convolution", "engine", "why not ours")]
        for (engine, reason), (first, *others) in groups.items():
            table.append((first + f" and {len(others)} more" * bool(others), engine, reason))
        return [format_table(table), ""] if groups else []

    def _time_table(self) -> list[str]:
        rows = [
            (kind, f"{share:.0%}") for kind, share in self.time_shares.items() if share >= 0.005
        ]
        return [format_table([("kind of op", "share of a step's time"), *rows]), ""] if rows else []

    def __repr__(self) -> str:
        table = [("layer", "kind", "shape", "layout", "engine", "fused")]
        for first, *others in self._groups():
            name = (first.name or "(model)") + f" and {len(others)} alike" * bool(others)
            shape = "-" if first.shape is None else str(first.shape)
            shape += ", ..." * any(other.shape != first.shape for other in others)
            table.append(
                (
                    name,
                    first.kind,
                    shape,
                    first.layout or "-",
                    first.engine or "-",
                    first.describe(),
                )
            )
        count = sum(row.activation is not None for row in self.rows)
        summary = (
            f"{len(self.rows)} norm layers, {count} with a fused activation. "
            f"{self.fused_share:.0%} of their values have a fused activation or add."
        )
        tables = [format_table(table), "", *self._convolution_table(), *self._time_table()]
        return "\n".join([*tables, summary, *self.suggestions])
