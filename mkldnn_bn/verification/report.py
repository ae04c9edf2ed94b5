"""What `verify` found."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .._core.table import format_table

_SHOWN = 12  # rows, so that the report fits a screen


class Row(NamedTuple):
    """One call of our kernels, with the worst of its results."""

    name: str  # the module's, or else the kind of op
    shape: tuple[int, ...]  # of its input
    direction: str  # "forward" or "backward"
    error: float
    limit: float
    result: str  # which one has that error, such as "weight's gradient"
    engine: str
    switch: str  # the call that leaves this op to torch

    @property
    def ok(self) -> bool:
        return self.error <= self.limit


class Verification:
    """Iterating over it gives a row for each call, in the order in which they ran."""

    def __init__(self) -> None:
        self.rows: list[Row] = []

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def ok(self) -> bool:
        """Whether every call was within its limit."""
        return all(row.ok for row in self.rows)

    def __repr__(self) -> str:
        if not self.rows:
            return (
                "No norm, convolution or pool ran on mkldnn_bn's kernels, so there was nothing to "
                "check. They run after enable(), and in a converted model."
            )
        worst: dict[tuple[object, ...], Row] = {}
        for row in sorted(self.rows, key=lambda row: -row.error / row.limit):
            worst.setdefault(row[:3], row)
        shown, wrong = list(worst.values())[:_SHOWN], sum(not row.ok for row in self.rows)
        table = [["layer", "input", "direction", "engine", "worst result", "error", "limit"]]
        table += [
            [
                row.name,
                "x".join(map(str, row.shape)),
                row.direction,
                row.engine,
                row.result,
                f"{row.error:.0e}" + " WRONG" * (not row.ok),
                f"{row.limit:.0e}",
            ]
            for row in shown
        ]
        if not wrong:
            verdict = f"All {len(self)} calls of mkldnn_bn's kernels agree with float64."
            return f"{verdict} The furthest off:\n\n{format_table(table[:6])}"
        for cells, switch in zip(
            table, ["avoid it with", *(row.switch for row in shown)], strict=True
        ):
            cells.append(switch)
        verdict = f"{wrong} of {len(self)} calls of mkldnn_bn's kernels disagree with float64."
        return f"{verdict} Please report this as a fault.\n\n{format_table(table)}"
