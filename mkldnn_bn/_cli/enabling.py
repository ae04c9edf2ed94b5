"""What `run` does in a process that has imported torch."""

from __future__ import annotations

import atexit
import os
import sys
from collections import Counter
from multiprocessing.util import Finalize, register_after_fork

import torch

from .. import _overrides, process
from .._core import settings
from .._native import arena, library
from .._stages.interface import LEFT
from ..verification import Verifier

_VERIFIED_CALLS = 4  # of each shape, in each direction


class _Tally(list[settings.Record]):
    """Counts the records, and keeps none."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.convolutions: Counter[bool] = Counter()  # by whether we ran them

    def append(self, record: settings.Record) -> None:
        if record.engine != LEFT:
            what = "dropout mask" if record.kind == settings.MASK else record.engine
            self.counts[f"{what}{' norm' * record.is_norm} {record.direction}"] += 1
        if record.direction == "forward" and record.is_convolution:
            self.convolutions[record.engine != LEFT] += 1

    def report(self) -> None:
        if counts := self.convolutions:
            _say(f"ran {counts[True]} convolutions, and left {counts[False]} to torch")
        calls = ", ".join(f"{count} x {kind}" for kind, count in sorted(self.counts.items()))
        _say(f"ran {calls}" if calls else "ran nothing on our kernels")


def _say(text: str) -> None:
    print(f"mkldnn_bn [{os.getpid()}]: {text}", file=sys.stderr, flush=True)


class _Watchers:
    """What `--verify` and `--verbose` find in this process."""

    def __init__(self, options: list[str]) -> None:
        self._options = options
        self._start()
        atexit.register(self._report)
        register_after_fork(self, _Watchers._start_in_child)

    def _start(self) -> None:
        self._process = os.getpid()
        self._verifier = Verifier(_VERIFIED_CALLS)
        self._tally = _Tally()
        if "--verify" in self._options:
            settings.verify_everywhere(self._verifier)
        if "--verbose" in self._options:
            settings.record_everywhere(self._tally)

    def _start_in_child(self) -> None:
        """One that `multiprocessing` has forked ends without `atexit`."""
        if os.getpid() != self._process:
            self._start()
            Finalize(None, self._report_any_calls, exitpriority=0)

    def _report_any_calls(self) -> None:
        """A data loader's workers have none."""
        if self._verifier.found or self._tally.counts or self._tally.convolutions:
            self._report()

    def _report(self) -> None:
        if "--verbose" in self._options:
            self._tally.report()
        if "--verify" in self._options:
            _say(str(self._verifier.found))


def start(options: list[str]) -> None:
    """Takes the options of `run`."""
    wanted = {name: f"--no-{name}" not in options for name in process.Parts._fields}
    process.enable(**wanted)
    if "--verbose" in options:
        parts = ["the arena"] * (wanted["arena"] and not arena.install())
        parts += [f"the {library.isa()} kernels"] * _overrides.is_serving()
        _say(f"enabled {' and '.join(parts) or 'nothing'} under torch {torch.__version__}")
    if "--verbose" in options or "--verify" in options:
        _Watchers(options)
