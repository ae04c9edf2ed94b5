"""torch's profiler, without the lines that a CUDA build prints as it starts and stops."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

_STDERR = 2


@contextmanager
def _silenced() -> Iterator[None]:
    """The lines come from C++, so `contextlib.redirect_stderr` would miss them."""
    with open(os.devnull, "w") as nowhere, os.fdopen(os.dup(_STDERR), "w") as stderr:
        os.dup2(nowhere.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), _STDERR)


@contextmanager
def profile(**options: Any) -> Iterator[Any]:
    """What the model itself prints still shows."""
    with ExitStack() as stack:
        with _silenced():
            profiler = stack.enter_context(torch.autograd.profiler.profile(**options))
        try:
            yield profiler
        finally:
            with _silenced():
                stack.close()


class Event(NamedTuple):
    thread: int
    start: int  # in nanoseconds
    end: int
    name: str
    shapes: Callable[[], list[list[int]]]  # of its arguments

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / 1e9

    def holds(self, later: Event) -> bool:
        return self.thread == later.thread and later.start < self.end


def events_of(profiler: Any) -> list[Event]:
    """In the order that they began. torch's own `function_events` takes minutes over the ops of a
    convolution that it runs group by group."""
    events = [
        Event(each.start_thread_id(), each.start_ns(), each.end_ns(), each.name(), each.shapes)
        for each in profiler.kineto_results.events()
    ]
    return sorted(events, key=lambda event: (event.thread, event.start, -event.end))
