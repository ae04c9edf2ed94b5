"""torch's profiler, without the lines that a CUDA build prints as it starts and stops."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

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
