"""Checks that a case's contenders agree, times them, and stores the results."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from .. import _native, process
from .._cli import info
from . import stored
from .cases import Case, Contenders, Step, disagreement
from .timing import Timing, interleave, progress

FORMAT_VERSION = stored.LAYERS
# This catches a contender that computes something else; the tests hold the tolerances. Stock
# rounds to half precision before its activation, and sums long channels in float32.
_AGREEMENT = {"float32": 2e-3, "float64": 1e-6, "bfloat16": 5e-2, "float16": 2e-2}
_ALLOCATOR_VARIABLES = ("LD_PRELOAD", "MALLOC_MMAP_MAX_", "MALLOC_TRIM_THRESHOLD_")


class Disagreement(RuntimeError):
    pass


@dataclass
class Result:
    case: Case
    timings: dict[str, Timing]
    # Why a peer was not timed.
    skipped: dict[str, str] = field(default_factory=dict)

    def ratio(self, name: str) -> float:
        """A contender's time over ours."""
        return self.timings[name].seconds / self.timings["ours"].seconds


@dataclass
class Run:
    environment: dict[str, str]
    results: list[Result]

    def save(self, path: Path) -> None:
        results = [
            {
                **asdict(result.case),
                "timings": {name: timing._asdict() for name, timing in result.timings.items()},
                "skipped": result.skipped,
            }
            for result in self.results
        ]
        stored.write(path, FORMAT_VERSION, environment=self.environment, results=results)

    @staticmethod
    def load(path: Path) -> Run:
        _, document = stored.read(path)
        return Run(document.environment(), list(map(_result, document.objects("results"))))


def _result(entry: stored.Fields) -> Result:
    shape = entry.get(
        "shape", list, valid=lambda sizes: sizes and all(type(n) is int and n > 0 for n in sizes)
    )
    case = Case(
        tuple(shape),
        layout=entry.get("layout", str),
        dtype=entry.get("dtype", str),
        activation=entry.get("activation", str, None),
        mode=entry.get("mode", str),
        threads=entry.get("threads", int, None),
        norm=entry.get("norm", str) if "norm" in entry.names() else "batch",
    )
    timings = entry.object("timings")
    names = (*timings.names(), "ours", "stock", "floor")
    return Result(case, {name: timings.timing(name) for name in names}, entry.texts("skipped"))


def environment() -> dict[str, str]:
    tuned = [f"{name}={os.environ[name]}" for name in _ALLOCATOR_VARIABLES if name in os.environ]
    return {**info.environment(), "allocator": " ".join(tuned) or "default"}


def measure(case: Case, peers: Sequence[str], seconds: float) -> Result:
    """Times ours, stock, the floor and whichever `peers` can run the case."""
    contenders = Contenders(case)
    steps: dict[str, Step] = {"stock": contenders.stock(), "floor": contenders.floor()}
    expected = steps["stock"]()
    skipped = {}
    for name in ("ours", *peers):
        try:
            step = getattr(contenders, name)()
            difference = disagreement(step(), expected, [expected[0], contenders.dy])
        except RuntimeError as error:
            if name == "ours":
                raise
            skipped[name] = str(error).strip().splitlines()[0]
            continue
        if difference > _AGREEMENT[case.dtype]:
            raise Disagreement(f"{name} and stock differ by {difference:.1e} on {case}.")
        steps[name] = step
    del expected
    return Result(case, interleave(steps, seconds), skipped)


def run(cases: Sequence[Case], peers: Sequence[str], seconds: float) -> Run:
    """Measures each case for about `seconds`."""
    results, threads = [], torch.get_num_threads()
    try:
        with process.disable():  # or stock would run on our arena
            for case in progress(cases):
                torch.set_num_threads(case.threads or threads)
                results.append(measure(case, peers, seconds))
                _native.empty_cache()
    finally:
        torch.set_num_threads(threads)
    return Run(environment(), results)
