"""Loads the native module and holds its process-wide settings."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

import torch  # first, so that both use torch's OpenMP runtime

from .. import _compat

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

TORCH_LIBRARY = "libtorch_python.so"
ISAS = ("baseline", "avx2", "avx512")


def isa() -> str:
    return _C.current_isa()


def lanes() -> int:
    """The float32 values in one of the kernels' vectors."""
    return _C.lanes()


def onednn_version() -> str | None:
    return _C.onednn_version() or None


def best_block() -> int:
    return _BEST_BLOCK


def _configure() -> None:
    example = torch.empty(0, device="cpu")
    try:
        _C.use_torch(TORCH_LIBRARY, torch.Tensor, torch.nn.Parameter, example)
    except RuntimeError as error:
        _compat.do_without(f"tensors that we can use ({error})")
    with suppress(RuntimeError):  # which costs only our names in a profile
        _C.use_profiler(TORCH_LIBRARY)
    cap = os.environ.get("MKLDNN_BN_MAX_ISA", "").lower() or ISAS[-1]
    if cap not in ISAS:
        raise ValueError(f"MKLDNN_BN_MAX_ISA must be one of {', '.join(ISAS)}, got {cap!r}.")
    allowed = ISAS[: ISAS.index(cap) + 1]
    _C.select_isa([name for name in _C.available_isas() if name in allowed][-1])
    _C.configure_onednn(cap)


_configure()
_BEST_BLOCK = 16 if isa() == "avx512" else 8
