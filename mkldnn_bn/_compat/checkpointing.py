"""What the saved-tensor hooks that are active say about activation checkpointing."""

from __future__ import annotations

import inspect
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .private import private

_top_hooks = private("torch._C._autograd._top_saved_tensors_default_hooks")
_decisions: WeakKeyDictionary[Any, dict[int, bool]] = WeakKeyDictionary()


def may_have_hooks() -> bool:
    return not _top_hooks or _top_hooks(True) is not None


def decisions() -> dict[int, bool] | None:
    """Inside a checkpoint without re-entry, a dict that all its runs share."""
    if torch.compiler.is_compiling() or not _top_hooks or (hooks := _top_hooks(True)) is None:
        return None
    pack = inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    variables = inspect.getclosurevars(pack).nonlocals
    frame = variables.get("frame") or variables.get("target_frame_ref", lambda: None)()
    return None if frame is None else _decisions.setdefault(frame, {})
