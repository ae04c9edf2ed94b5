"""Times contenders in turn, so that a noisy machine slows them all alike."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")


class Timing(NamedTuple):
    seconds: float  # the median
    spread: float  # the interquartile range over the median
    samples: int

    @staticmethod
    def of(samples: Sequence[float]) -> Timing:
        import statistics  # not with the package, since a program may have a module of that name

        low, median, high = statistics.quantiles(samples, method="inclusive")
        return Timing(median, (high - low) / median, len(samples))


def _time(step: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        step()
    return (time.perf_counter() - start) / calls


def interleave(
    steps: Mapping[str, Callable[[], object]],
    seconds: float,
    rounds: int = 5,
    calls: int | None = None,
    before: Callable[[], object] = lambda: None,
    *,
    prepare: Callable[[str], object] = lambda _: None,
    max_rounds: float = math.inf,
    sample_seconds: float = 1e-3,
) -> dict[str, Timing]:
    """Runs at least `rounds` rounds of every step, and more until `seconds` have passed.

    The order rotates, and reverses with each full turn, since a step inherits the caches and the
    heap of the one before it. A sample is `calls` calls; by default, as many as last
    `sample_seconds`, which one call ahead of the rounds shows.
    `before()` and `prepare(name)` run ahead of each sample, and are not timed.
    """
    repeats = {
        name: calls or max(1, int(sample_seconds / _time(step, 1))) for name, step in steps.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in steps}
    names, done, deadline = list(steps), 0, time.perf_counter() + seconds
    while done < rounds or (time.perf_counter() < deadline and done < max_rounds):
        turns, first = divmod(done, len(names))
        for name in (names[first:] + names[:first])[:: -1 if turns % 2 else 1]:
            before()
            prepare(name)
            samples[name].append(_time(steps[name], repeats[name]))
        done += 1
    return {name: Timing.of(values) for name, values in samples.items()}


def show(status: str | None) -> None:
    """Says on standard error how far a run is; with None, that it is over."""
    if sys.stderr.isatty():
        print(f"\r\033[K{status or ''}", end="", file=sys.stderr, flush=True)
    elif status:
        print(status, file=sys.stderr, flush=True)


def progress(items: Sequence[Item]) -> Iterator[Item]:
    for index, item in enumerate(items, 1):
        show(f"[{index}/{len(items)}] {item}")
        yield item
    show(None)
