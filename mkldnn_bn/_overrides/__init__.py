"""Puts our kernels under torch's own ops, for `enable`.

They are native, and run below autograd and every transform, and so also below hooks, subclasses and
compilers. The modules here only plan, once for each kind of call.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cache

from .. import _compat
from . import convolutions, dropout, norms, probe

# By the switch of `enable` that they belong to.
_OVERRIDES = {
    "convolutions": convolutions.OVERRIDES,
    "norms": norms.OVERRIDES,
    "dropout": dropout.OVERRIDES,
}
_serving: set[str] = set()


def is_serving() -> bool:
    return bool(_serving)


@cache
def _failure(check: Callable[[], None], ops: str) -> str:
    try:
        check()
    except RuntimeError as error:
        warnings.warn(
            f"mkldnn_bn leaves {ops} to torch: {error}. Use a torch that this release was tested "
            "with.",
            RuntimeWarning,
            stacklevel=2,
        )
        return str(error)
    return ""


def obstacle(kind: str) -> str:
    """Why these ops must stay torch's. Empty if they need not."""
    if _compat.LACKING:
        return f"this torch lacks {_compat.LACKING[0]}"
    found = _failure(probe.check, "the ops of unconverted models")
    return found or (_failure(dropout.check, "dropout") if kind == "dropout" else "")


def install(kind: str) -> bool:
    """Puts these gates in place if it can. Until they serve, they pass every call on."""
    if obstacle(kind):
        return False
    for override in _OVERRIDES[kind]:
        override.gate.install(override.op)
    return True


def serve(**wanted: bool) -> None:
    """Takes the switches of `_OVERRIDES`. The caller holds a lock.

    A kernel that is switched off stays in place, and passes every call on. torch's table of kernels
    is not safe to change while another thread reads it, and other libraries may have saved ours.
    """
    for kind, is_wanted in wanted.items():
        on = is_wanted and install(kind)
        for override in _OVERRIDES[kind]:
            override.gate.serve(on)
        (_serving.add if on else _serving.discard)(kind)


def forget_routes() -> None:
    """For tests that change how calls are planned."""
    for overrides in _OVERRIDES.values():
        for override in overrides:
            override.gate.forget_routes()
