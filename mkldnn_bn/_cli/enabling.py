"""What `run` does in a process that has imported torch."""

from __future__ import annotations

import atexit
import os
import sys
from collections import Counter

import torch

from .. import process
from .._core import settings
from .._native import arena, library
from .._norm import aten


class _Tally(list[settings.Record]):
    """Counts the records, and keeps none."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def append(self, record: settings.Record) -> None:
        self.counts[f"{record.engine} {record.direction}"] += 1

    def report(self) -> None:
        calls = ", ".join(f"{count} x {kind}" for kind, count in sorted(self.counts.items()))
        _say(f"ran {calls}" if calls else "ran nothing on our kernels")


def _say(text: str) -> None:
    print(f"mkldnn_bn [{os.getpid()}]: {text}", file=sys.stderr, flush=True)


def start(verbose: bool) -> None:
    process.enable()
    if not verbose:
        return
    parts = ["the arena"] * (not arena.install())
    parts += [f"the {library.isa()} norm kernels"] * aten.is_serving()
    _say(f"enabled {' and '.join(parts) or 'nothing'} under torch {torch.__version__}")
    settings.record_everywhere(tally := _Tally())
    atexit.register(tally.report)
