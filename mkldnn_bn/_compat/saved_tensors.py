"""How a Function's backward gets what its forward saved."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .private import private

_clear = private("torch._C._FunctionBase.maybe_clear_saved_tensors")


def take(ctx: Any) -> list[Any]:
    """Unless the graph is retained, the list alone then holds them."""
    saved = list(ctx.saved_tensors)
    if _clear and isinstance(ctx, torch.autograd.function.BackwardCFunction):  # not compiled
        _clear(ctx)
    return saved


def take_without(ctx: Any, unread: Collection[int], message: str) -> list[Any]:
    """After `take` has raised `message`: the same, but those at `unread` may be stand-ins.

    torch unpacks all or none, and refuses if one has been changed in place. It does not check one
    that has hooks. So these drop as few as it takes, and raise again for a pass that reads one.
    """
    excused: set[int] = vars(ctx).setdefault("excused", set())

    def unpack(index: int) -> Tensor:
        if index not in excused:
            raise RuntimeError(message)
        return torch.empty(0)

    try:
        excused.update(unread)
        for index in sorted(unread):
            with suppress(RuntimeError):
                return take(ctx)
            if (saved := ctx._raw_saved_tensors[index]).unpack_hook is None:
                saved.register_hooks(lambda _, index=index: index, unpack)
        return take(ctx)
    finally:
        excused.clear()
