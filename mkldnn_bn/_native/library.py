"""Loads the native module and holds its process-wide settings."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import torch  # noqa: F401  # first, so that both use torch's OpenMP runtime

try:
    import mkldnn_bn._C as _C
except ModuleNotFoundError as error:
    raise ImportError(
        f"mkldnn_bn has no compiled module in {Path(__file__).parents[1]}. If that is a source "
        "checkout, it hides the installed package: run Python from another directory, or build "
        "in place with `pip install -e .`."
    ) from error
except ImportError as error:
    if "libstdc++" not in str(error):
        raise
    raise ImportError(
        f"{error}. mkldnn_bn or its oneDNN needs a newer C++ library than the one that torch "
        "loaded. Name that library in LD_PRELOAD: with DNNL_ROOT, $DNNL_ROOT/lib/libstdc++.so.6."
    ) from error

__all__ = ["_C"]

ISAS = ("baseline", "avx2", "avx512")


class CacheInfo(NamedTuple):
    """The pool of output memory, in bytes."""

    live_bytes: int
    idle_bytes: int
    limit_bytes: int


def cache_info() -> CacheInfo:
    """How much pooled memory tensors hold, how much is idle, and the bound on the idle part."""
    return CacheInfo(*_C.pool_state())


def empty_cache() -> None:
    """Returns the pool's idle memory to the operating system."""
    _C.empty_pool()


def set_cache_limit(idle_bytes: int) -> None:
    """Bounds the memory that the pool keeps while no tensor uses it. 0 turns recycling off."""
    if not isinstance(idle_bytes, int):
        raise TypeError(f"idle_bytes must be an int, got {idle_bytes!r}.")
    if not 0 <= idle_bytes < 2**63:
        raise ValueError(f"idle_bytes must be between 0 and 2**63 - 1, got {idle_bytes}.")
    _C.set_pool_limit(idle_bytes)


def isa() -> str:
    return _C.current_isa()


def onednn_version() -> str | None:
    return _C.onednn_version() or None


def best_block() -> int:
    return _BEST_BLOCK


def _configure() -> None:
    cap = os.environ.get("MKLDNN_BN_MAX_ISA", "").lower() or ISAS[-1]
    if cap not in ISAS:
        raise ValueError(f"MKLDNN_BN_MAX_ISA must be one of {', '.join(ISAS)}, got {cap!r}.")
    allowed = ISAS[: ISAS.index(cap) + 1]
    _C.select_isa([name for name in _C.available_isas() if name in allowed][-1])
    _C.configure_onednn(cap)

    if limit := os.environ.get("MKLDNN_BN_CACHE_LIMIT_MB"):
        if not limit.isdecimal():
            raise ValueError(f"MKLDNN_BN_CACHE_LIMIT_MB must be a whole number, got {limit!r}.")
        set_cache_limit(int(limit) << 20)


_configure()
_BEST_BLOCK = 16 if isa() == "avx512" else 8
