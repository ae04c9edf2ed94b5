"""Puts our kernels under torch's own ops, for `enable`.

They run below autograd and every transform, and so also below hooks, subclasses and compilers. One
that returns None passes the call on, so that it gets torch's result or torch's error.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from . import _compat
from ._norm import aten as batch_norm
from ._norm import aten_group as group_norm
from ._stages import aten as convolution

Kernel = Callable[..., Any]
_KERNELS: dict[str, Kernel] = {
    "native_batch_norm": batch_norm.forward,
    "native_batch_norm_backward": batch_norm.backward,
    "native_group_norm": group_norm.forward,
    "native_group_norm_backward": group_norm.backward,
    "convolution": convolution.forward,
    "convolution_backward": convolution.backward,
}
_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_library: torch.library.Library | None = None
_serving = False


def is_serving() -> bool:
    return _serving


def serve(on: bool) -> None:
    """The caller holds a lock."""
    global _library, _serving
    _serving = on and not _compat.LACKING and bool(_compat.without_handlers)
    if _serving and _library is None:
        kernels = {op: _ours_or_torchs(op) for op in _KERNELS}
        _library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for op, kernel in kernels.items():
                _library.impl(op, kernel, "CPU")
    elif not _serving and _library is not None and threading.active_count() == 1:
        # torch's table of kernels is not safe to change while another thread reads it. So with
        # other threads about, ours stay, and pass every call on.
        _library = None
    _compat.wait_without_gil(_library is not None)


@cache
def _ours_or_torchs(op: str) -> Kernel:
    """It must first be called while torch's kernel is still in place."""
    ours, torchs = _KERNELS[op], torch.library.get_kernel(f"aten::{op}", "CPU")

    @_compat.never_compiled
    def kernel(*arguments: Any) -> Any:
        with _compat.without_handlers():
            result = ours(*arguments) if _serving else None
            return torchs.call_boxed(_CPU, *arguments) if result is None else result

    return kernel
