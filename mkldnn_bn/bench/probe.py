"""Tries a step in a copy of the process, where a crash in native code harms nobody."""

from __future__ import annotations

import faulthandler
import os
import resource
import signal
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress

import torch


def crash_of(step: Callable[[], object], patience: float) -> str | None:
    """The signal that ends the step, if one does within `patience` seconds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
        child = os.fork()
    if child == 0:
        try:
            _run(step, patience)
        finally:
            os._exit(0)
    try:
        status = os.waitpid(child, 0)[1]
    except BaseException:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        raise
    crashed = os.WIFSIGNALED(status) and os.WTERMSIG(status) != signal.SIGALRM
    return signal.Signals(os.WTERMSIG(status)).name if crashed else None


def _run(step: Callable[[], object], patience: float) -> None:
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    silence = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(silence, stream)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, patience)
    cast = torch.autocast("cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu"))
    # OpenMP would wait for ever on the team of the thread that forked. A new one gets its own.
    thread = threading.Thread(target=_quietly, args=(cast(step),))
    thread.start()
    thread.join()


def _quietly(step: Callable[[], object]) -> None:
    with suppress(Exception):  # the real run will meet it too
        step()
