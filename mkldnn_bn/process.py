"""`enable` and `disable`, which hold for the whole process."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple

from . import _overrides
from ._native import arena, gates
from ._stages import winograd as transforms

_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class Parts(NamedTuple):
    """The arguments of `enable`."""

    winograd: bool = True
    convolutions: bool = True
    norms: bool = True
    dropout: bool = True
    arena: bool = True


_enabled = False
_parts = Parts()


def is_enabled() -> bool:
    return _enabled


class _Switch(ExitStack):
    """Its exit restores what was before."""

    def __repr__(self) -> str:
        return f"<mkldnn_bn is {'enabled' if _enabled else 'disabled'}>"


def switch(
    on: bool, *, parts: Parts | None = None, keep_idle: bool = False
) -> AbstractContextManager[object]:
    """`parts` stay as they are if that is None. With `keep_idle` the arena keeps its memory, for a
    caller that will soon switch back."""
    global _enabled, _parts
    with _lock:
        restore = _Switch()
        restore.callback(switch, _enabled, parts=_parts, keep_idle=keep_idle)
        parts = parts or _parts
        transforms.allow_everywhere(parts.winograd)
        arena.serve_torch(on and parts.arena, keep_idle)
        _overrides.serve(
            convolutions=on and parts.convolutions,
            norms=on and parts.norms,
            dropout=on and parts.dropout,
        )
        _enabled, _parts = on, parts
    return restore


def convolutions_whole() -> AbstractContextManager[None]:
    """The profiler sees each of this thread's convolutions as one op, even if torch runs it."""
    return _under_convolutions(gates.hide_inner_ops)


def convolutions_recorded() -> AbstractContextManager[None]:
    """Each of this thread's convolutions leaves a record, even without `enable`."""
    return _under_convolutions(gates.let_idle_gates_report)


@contextmanager
def _under_convolutions(set_flag: Callable[[bool], None]) -> Iterator[None]:
    with _lock:
        _overrides.install("convolutions")
    set_flag(True)
    try:
        yield
    finally:
        set_flag(False)


def enable(
    *,
    winograd: bool = True,
    convolutions: bool = True,
    norms: bool = True,
    dropout: bool = True,
    arena: bool = True,
) -> AbstractContextManager[object]:
    """Speeds up every model in the process, and changes none of them.

    torch's large CPU tensors come from our arena, so no page faults twice, and torch's own batch,
    group and instance norm run on our kernels. So do dropout's masks, and its convolutions where
    ours are faster. It takes effect at once. The end of a `with` block restores what was before.

    Args:
        winograd: if False, no convolution of any model is computed through Winograd's transforms.
        convolutions: if False, torch keeps its convolutions. A converted model's stay ours.
        norms: the same for its batch, group and instance norm.
        dropout: if False, torch draws its own masks, which have the same values as ours.
        arena: if False, torch's tensors come from its own allocator.

    Example:
        >>> with mkldnn_bn.enable():
        ...     loss = nn.Conv2d(3, 8, 3)(torch.randn(8, 3, 64, 64)).sum()
    """
    return switch(
        True, parts=Parts._make(map(bool, (winograd, convolutions, norms, dropout, arena)))
    )


def disable() -> AbstractContextManager[object]:
    """Undoes `enable`, and returns the arena's idle memory. Tensors that exist stay valid.

    Example:
        >>> _ = mkldnn_bn.enable()
        >>> _ = mkldnn_bn.disable()
    """
    return switch(False, parts=Parts())
