"""`enable` and `disable`, which hold for the whole process."""

from __future__ import annotations

import os
import threading
from contextlib import AbstractContextManager, ExitStack

from . import _overrides
from ._native import arena
from ._stages import winograd as transforms

_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
_enabled = False


def is_enabled() -> bool:
    return _enabled


class _Switch(ExitStack):
    """Its exit restores what was before."""

    def __repr__(self) -> str:
        return f"<mkldnn_bn is {'enabled' if _enabled else 'disabled'}>"


def switch(
    on: bool, *, winograd: bool | None = None, keep_idle: bool = False
) -> AbstractContextManager[object]:
    """`winograd` stays as it is if it is None. With `keep_idle` the arena keeps its memory, for a
    caller that will soon switch back."""
    global _enabled
    with _lock:
        restore = _Switch()
        before = transforms.is_allowed_everywhere()
        restore.callback(switch, _enabled, winograd=before, keep_idle=keep_idle)
        transforms.allow_everywhere(before if winograd is None else winograd)
        arena.serve_torch(on, keep_idle)
        _overrides.serve(on)
        _enabled = on
    return restore


def enable(*, winograd: bool = True) -> AbstractContextManager[object]:
    """Speeds up every model in the process, and changes none of them.

    torch's large CPU tensors come from our arena, so no page faults twice, and torch's own batch,
    group and instance norm run on our kernels. So do its float32 convolutions, where ours are
    faster. It takes effect at once. The end of a `with` block restores what was before.

    Args:
        winograd: if False, no convolution of any model is computed through Winograd's transforms.

    Example:
        >>> with mkldnn_bn.enable():
        ...     loss = nn.Conv2d(3, 8, 3)(torch.randn(8, 3, 64, 64)).sum()
    """
    return switch(True, winograd=bool(winograd))


def disable() -> AbstractContextManager[object]:
    """Undoes `enable`, and returns the arena's idle memory. Tensors that exist stay valid.

    Example:
        >>> _ = mkldnn_bn.enable()
        >>> _ = mkldnn_bn.disable()
    """
    return switch(False, winograd=True)
