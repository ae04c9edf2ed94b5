"""The arena that large tensors come from, and its settings."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from torch import Tensor

from .library import _C

_TORCH_LIBRARY = "libc10.so"


class CacheInfo(NamedTuple):
    """The arena's memory, in bytes."""

    live_bytes: int
    idle_bytes: int
    limit_bytes: int


def cache_info() -> CacheInfo:
    """How much of the arena tensors hold, how much is idle, and the bound on the idle part.

    Example:
        >>> mkldnn_bn.cache_info().idle_bytes <= mkldnn_bn.cache_info().limit_bytes
        True
    """
    return CacheInfo(*_C.arena_state())


def empty_cache() -> None:
    """Returns the arena's idle memory to the operating system.

    Example:
        >>> mkldnn_bn.empty_cache()
        >>> mkldnn_bn.cache_info().idle_bytes
        0
    """
    _C.empty_arena()


def set_cache_limit(idle_bytes: int | None) -> None:
    """Bounds the memory that the arena keeps while no tensor uses it.

    0 turns recycling off. None gives the default, half of what the process could still take.

    Example:
        >>> mkldnn_bn.set_cache_limit(4 << 30)
        >>> mkldnn_bn.set_cache_limit(None)
    """
    if not isinstance(idle_bytes, int | None):
        raise TypeError(f"idle_bytes must be an int or None, got {idle_bytes!r}.")
    if not 0 <= (idle_bytes or 0) < 2**63:
        raise ValueError(f"idle_bytes must be between 0 and 2**63 - 1, got {idle_bytes}.")
    _C.set_arena_limit(idle_bytes)


@cache
def install() -> str:
    """Puts our allocator in front of torch's, on first use. Returns why it could not, if so."""
    failure = _C.install_allocator(_TORCH_LIBRARY)
    if failure:
        warnings.warn(
            f"mkldnn_bn leaves memory to torch's own allocator, which is slower: {failure}. "
            "Preload tcmalloc, or use a torch that this release was tested with.",
            RuntimeWarning,
            stacklevel=2,
        )
    return failure


def serve_torch(on: bool, keep_idle: bool) -> None:
    """Whether all of torch's large CPU tensors come from the arena, or only our results."""
    if on:
        install()
    _C.serve_everything(on)
    if not (on or keep_idle):
        _C.drain_arena()


def allocator(make: Callable[[], Tensor], nbytes: int) -> Callable[[], Tensor]:
    """`make`, a function that has torch allocate `nbytes`, with the arena under it."""
    if nbytes < _C.ARENA_MIN_BYTES:
        return make
    install()
    return partial(_C.in_arena, make, nbytes)


if _limit := os.environ.get("MKLDNN_BN_CACHE_LIMIT_MB"):
    if not _limit.isdecimal():
        raise ValueError(f"MKLDNN_BN_CACHE_LIMIT_MB must be a whole number, got {_limit!r}.")
    set_cache_limit(int(_limit) << 20)
