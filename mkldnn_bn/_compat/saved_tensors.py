"""How a Function's backward gets what its forward saved."""

from __future__ import annotations

from typing import Any

import torch

from .private import private

_clear = private("torch._C._FunctionBase.maybe_clear_saved_tensors")


def take(ctx: Any) -> list[Any]:
    """Unless the graph is retained, the list alone then holds them."""
    saved = list(ctx.saved_tensors)
    if _clear and isinstance(ctx, torch.autograd.function.BackwardCFunction):  # not compiled
        _clear(ctx)
    return saved
