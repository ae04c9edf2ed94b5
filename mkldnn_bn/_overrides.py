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
# By the switch of `enable` that they belong to.
_KERNELS: dict[str, dict[str, Kernel]] = {
    "norms": {
        "native_batch_norm": batch_norm.forward,
        "native_batch_norm_backward": batch_norm.backward,
        "native_group_norm": group_norm.forward,
        "native_group_norm_backward": group_norm.backward,
    },
    "convolutions": {
        "convolution": convolution.forward,
        "convolution_backward": convolution.backward,
    },
}
_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_libraries: dict[str, torch.library.Library] = {}
_serving: set[str] = set()


def is_serving() -> bool:
    return bool(_serving)


def serve(**wanted: bool) -> None:
    """Takes `norms` and `convolutions`. The caller holds a lock."""
    for kind, on in wanted.items():
        if on and not _compat.LACKING and _compat.without_handlers:
            _register(kind)
            _serving.add(kind)
            continue
        _serving.discard(kind)
        # torch's table of kernels is not safe to change while another thread reads it. So with
        # other threads about, ours stay, and pass every call on.
        if threading.active_count() == 1:
            _libraries.pop(kind, None)
    _compat.wait_without_gil(bool(_libraries))


def _register(kind: str) -> None:
    if kind in _libraries:
        return
    kernels = {op: _ours_or_torchs(kind, op) for op in _KERNELS[kind]}
    library = _libraries[kind] = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op, kernel in kernels.items():
            library.impl(op, kernel, "CPU")


@cache
def _ours_or_torchs(kind: str, op: str) -> Kernel:
    """It must first be called while torch's kernel is still in place."""
    ours, torchs = _KERNELS[kind][op], torch.library.get_kernel(f"aten::{op}", "CPU")

    @_compat.never_compiled
    def kernel(*arguments: Any) -> Any:
        with _compat.without_handlers():
            result = ours(*arguments) if kind in _serving else None
            return torchs.call_boxed(_CPU, *arguments) if result is None else result

    return kernel
