"""What `compare` returns."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .._core.table import format_table
from . import stored
from .timing import Timing

_LEAST_GAIN = 0.03  # which no spread is taken to be under
NOT_FINITE = "its outputs or gradients are not finite, so agreeing with it shows nothing"


@dataclass
class Row:
    name: str
    lines: list[str] = field(default_factory=list)  # of code, to have this variant
    timing: Timing | None = None
    peak_bytes: int = 0
    output_difference: float = 0.0
    gradient_difference: float = 0.0
    problem: str = ""  # why it failed, or that it disagrees with stock
    note: str = ""  # that float64 sides with it against stock, or that stock's results are NaN


def _beats(row: Row, other: Row) -> bool:
    """By more than the noise."""
    assert row.timing is not None
    assert other.timing is not None
    noise = max((row.timing.spread + other.timing.spread) / 2, _LEAST_GAIN)
    return other.timing.seconds > row.timing.seconds * (1 + noise)


@dataclass(repr=False)
class Comparison:
    """A row per variant, stock's first, and a verdict. `print` shows them as a table."""

    environment: dict[str, str]
    rows: list[Row]
    layers: int  # that normalise

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def speedup(self, row: Row) -> float | None:
        baseline = self.rows[0].timing
        return baseline.seconds / row.timing.seconds if baseline and row.timing else None

    def _usable(self) -> list[Row]:
        """The simplest first."""
        rows = (row for row in self.rows if row.timing and not row.problem)
        return sorted(rows, key=lambda row: len(row.lines))

    def best(self) -> Row:
        """The simplest variant that none is clearly faster than."""
        usable = self._usable()
        unbeaten = (row for row in usable if not any(_beats(other, row) for other in usable))
        return next(unbeaten, self.rows[0])

    @property
    def verdict(self) -> str:
        stock, best = self.rows[0], self.best()
        if stock.timing is None:
            return f"No verdict, because stock did not run: {stock.problem}"
        notes = (
            [] if self.layers else ["This model has no norm layer, so convert has nothing to fuse."]
        )
        if best is stock:
            return " ".join([*notes, "No variant is faster than stock by more than the noise."])
        fastest = max(self._usable(), key=lambda row: self.speedup(row) or 0)
        if fastest is not best:
            notes.append(f"{fastest.name!r} was faster, but by no more than the noise.")
        is_stock = all(line.startswith("model.") for line in best.lines)
        notes += ["The best choice needs nothing of this package."] * is_stock
        notes.append(f"A step is {self.speedup(best):.2f}x as fast as stock's with:")
        lines = ["import mkldnn_bn"] * (not is_stock) + best.lines
        text = "\n".join([" ".join(notes), "", *(f"    {line}" for line in lines)])
        if (lean := self._leanest(best)).peak_bytes < 0.9 * best.peak_bytes:
            saving, last_line = 1 - lean.peak_bytes / best.peak_bytes, lean.lines[-1]
            text += f"\n\n{last_line} takes {saving:.0%} off that peak memory."
        return text

    def _leanest(self, best: Row) -> Row:
        """Of those that differ from it only in `convert`, the simplest that needs least memory."""
        others = [line for line in best.lines if "convert(" not in line]
        usable = [best] + [
            row
            for row in self._usable()
            if row.lines[:-1] == others and "convert(" in "".join(row.lines[-1:])
        ]
        least = min(row.peak_bytes for row in usable)
        return next(row for row in usable if row.peak_bytes <= 1.05 * least)

    def __repr__(self) -> str:
        table = [["variant", "step ms", "spread", "speed-up", "peak MiB", "outputs", "gradients"]]
        for row in self.rows:
            cells = ["-"] * 6
            if row.timing is not None:
                cells = [f"{row.timing.seconds * 1e3:.2f}", f"{row.timing.spread:.0%}"]
                cells += [f"{self.speedup(row):.2f}x", f"{row.peak_bytes / 2**20:.1f}"]
                cells += [
                    f"{each:.0e}" for each in (row.output_difference, row.gradient_difference)
                ]
            table.append([row.name, *cells])
        facts = self.environment
        legend = (
            "A step is forward + backward. 'outputs' and 'gradients' are relative differences from "
            "stock.\nA row with '+' adds to the one above. 'spread' is the noise: the times' "
            "interquartile range.\n"
            + "All variants agree with stock. "
            * (not any(row.problem or row.note == NOT_FINITE for row in self.rows))
            + "The first row has the layout that you gave.\n"
            f"Stock ran on this allocator: {facts.get('allocator')}. "
            f"{facts['CPU']}."
        )
        problems = [f"{r.name}: {r.problem or r.note}" for r in self.rows if r.problem or r.note]
        return "\n\n".join([format_table(table), *problems, legend, self.verdict])

    def fields(self) -> dict[str, object]:
        """What is stored."""
        rows = [{**asdict(row), "timing": row.timing and row.timing._asdict()} for row in self.rows]
        for row in rows:  # JSON has no infinity
            row.update({key: None for key, value in row.items() if value == math.inf})
        return {"environment": self.environment, "layers": self.layers, "rows": rows}

    def save(self, path: str | os.PathLike[str]) -> None:
        stored.write(Path(path), stored.MODEL, **self.fields())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Comparison:
        return Comparison.of(stored.read(Path(path))[1], path)

    @staticmethod
    def of(document: stored.Fields, path: str | os.PathLike[str]) -> Comparison:
        rows = list(map(_row, document.objects("rows")))
        if rows[0].timing is None and any(row.timing for row in rows):
            raise ValueError(f"{path} lacks the field 'timing' in its first row.")
        return Comparison(document.environment(), rows, document.get("layers", int))


def _row(entry: stored.Fields) -> Row:
    differences = [
        entry.get(f"{name}_difference", float, int, None) for name in ("output", "gradient")
    ]
    output, gradient = (math.inf if each is None else each for each in differences)
    return Row(
        name=entry.get("name", str),
        lines=entry.get("lines", list),
        timing=None if entry.get("timing", dict, None) is None else entry.timing("timing"),
        peak_bytes=entry.number("peak_bytes"),
        output_difference=output,
        gradient_difference=gradient,
        problem=entry.get("problem", str),
        note=entry.get("note", str) if "note" in entry.names() else "",
    )
