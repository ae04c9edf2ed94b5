"""`enable` and `disable`, which hold for the whole process."""

from __future__ import annotations

import os
import threading
from contextlib import AbstractContextManager, ExitStack

from ._native import arena

_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
_enabled = False


def is_enabled() -> bool:
    return _enabled


def _switch(on: bool) -> AbstractContextManager[object]:
    global _enabled
    with _lock:
        restore = ExitStack()
        restore.callback(_switch, _enabled)
        arena.serve_torch(on)
        _enabled = on
    return restore


def enable() -> AbstractContextManager[object]:
    """Takes torch's large CPU tensors from our arena, in every thread, so no page faults twice.

    It takes effect at once. In a `with` statement, the block's end restores what was before.

    Example:
        >>> with mkldnn_bn.enable():
        ...     loss = nn.Conv2d(3, 8, 3)(torch.randn(8, 3, 64, 64)).sum()
    """
    return _switch(True)


def disable() -> AbstractContextManager[object]:
    """Undoes `enable`, and returns the arena's idle memory. Tensors that exist stay valid.

    Example:
        >>> _ = mkldnn_bn.enable()
        >>> _ = mkldnn_bn.disable()
    """
    return _switch(False)
