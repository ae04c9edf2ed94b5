"""`enable` and `disable`, which hold for the whole process."""

from __future__ import annotations

import os
import threading
from contextlib import AbstractContextManager, ExitStack

from ._native import arena
from ._norm import aten

_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
_enabled = False


def is_enabled() -> bool:
    return _enabled


def switch(on: bool, *, keep_idle: bool = False) -> AbstractContextManager[object]:
    """With `keep_idle` the arena keeps its memory, for a caller that will soon switch back."""
    global _enabled
    with _lock:
        restore = ExitStack()
        restore.callback(switch, _enabled, keep_idle=keep_idle)
        arena.serve_torch(on, keep_idle)
        aten.serve(on)
        _enabled = on
    return restore


def enable() -> AbstractContextManager[object]:
    """Speeds up every model in the process, and changes none of them.

    torch's large CPU tensors come from our arena, so no page faults twice, and torch's own batch,
    group and instance norm run on our kernels. It takes effect at once.
    In a `with` statement, the block's end restores what was before.

    Example:
        >>> with mkldnn_bn.enable():
        ...     loss = nn.Conv2d(3, 8, 3)(torch.randn(8, 3, 64, 64)).sum()
    """
    return switch(True)


def disable() -> AbstractContextManager[object]:
    """Undoes `enable`, and returns the arena's idle memory. Tensors that exist stay valid.

    Example:
        >>> _ = mkldnn_bn.enable()
        >>> _ = mkldnn_bn.disable()
    """
    return switch(False)
