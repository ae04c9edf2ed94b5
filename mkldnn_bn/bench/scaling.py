"""One model's comparisons on several thread counts."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from .._core.table import format_table
from . import stored
from .comparison import Comparison


@dataclass(repr=False)
class Scaling:
    comparisons: list[Comparison]

    @property
    def environment(self) -> dict[str, str]:
        return {**self.comparisons[0].environment, "threads": ", ".join(self.threads())}

    def threads(self) -> list[str]:
        return [each.environment.get("threads", "?") for each in self.comparisons]

    def points(self) -> list[tuple[str, float, float, str]]:
        """Where stock ran: the threads, its seconds, the best variant's, and that one's name."""
        found = zip(self.threads(), self.comparisons, strict=True)
        return [
            (threads, stock.seconds, ours.seconds, each.best().name)
            for threads, each in found
            if (stock := each.rows[0].timing) and (ours := each.best().timing)
        ]

    def __repr__(self) -> str:
        table = [["threads", "stock ms", "scaling", "best ms", "scaling", "speed-up", "variant"]]
        for threads, stock, ours, name in (points := self.points()):
            cells = [f"{stock * 1e3:.2f}", f"{points[0][1] / stock:.2f}x"]
            cells += [f"{ours * 1e3:.2f}", f"{points[0][2] / ours:.2f}x"]
            table.append([threads, *cells, f"{stock / ours:.2f}x", name])
        each = zip(self.threads(), self.comparisons, strict=True)
        parts = [f"Threads: {threads}\n\n{comparison}" for threads, comparison in each]
        legend = "'scaling' is over the first row, and 'speed-up' over stock on as many threads."
        return "\n\n".join([*parts, format_table(table), legend])

    def save(self, path: str | os.PathLike[str]) -> None:
        comparisons = [each.fields() for each in self.comparisons]
        stored.write(Path(path), stored.SCALING, comparisons=comparisons)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Scaling:
        _, document = stored.read(Path(path))
        return Scaling([Comparison.of(each, path) for each in document.objects("comparisons")])
