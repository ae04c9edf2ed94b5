"""Why a layer is not fused, and what would change that. `explain` shows these."""

from __future__ import annotations

import torch

from .._core import settings

USED_ELSEWHERE = "its output is used more than once; only a single use can be fused"
HOOKED = "a hook or a patch would see other values; remove it and convert again"
EXPOSED = "code that runs before the next step could modify its input; move that code before it"
SYNCHRONISED = "it shares statistics, so it cannot wait for other code; move that code before it"
MISFIT = "the tensor added to it has another shape, dtype or layout; make them alike"
ADDED_IN_PLACE = "it is added in place to another tensor; write `a = a + b`"
DROPPED = "dropout or stochastic depth follows it; it fuses in eval mode or with a rate of 0"
RETURNED = "its output is the model's, so nothing follows that could be fused"
GUARDED = "it is called in a try block or a nested function; call it outside"
UNREADABLE = "the code that calls it cannot be read or rewritten; call it from a plain forward"
WRITTEN = "the layer that it is added to fuses the sum, and needs this output for its backward"
OWN_ACTIVATION = "it has an activation of its own"


def goes_to(what: str) -> str:
    return f"its output goes to {what}, which has nothing to fuse"


def unknown_module(name: str) -> str:
    return f"{goes_to(name)}; if that is an activation of ours, see register_activation"


def not_rewritten(name: str, why: str) -> str:
    return f"{name} cannot be rewritten: {why}"


def note(layer: object, reason: str) -> None:
    """Keeps an obstacle that showed only when the model ran."""
    if not torch.compiler.is_compiling() and settings.current.obstacles is not None:
        settings.current.obstacles.setdefault(layer, reason)
