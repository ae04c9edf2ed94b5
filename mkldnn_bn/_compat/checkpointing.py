"""What the saved-tensor hooks that are active say about activation checkpointing."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .. import _compat
from .private import private

T = TypeVar("T")
_top_hooks = private("torch._C._autograd._top_saved_tensors_default_hooks")


@dataclass
class _Memory:
    """What the runs of one checkpoint share."""

    decisions: dict[int, bool] = field(default_factory=dict)
    modes: set[str] = field(default_factory=set)  # of the first run
    values: list[Any] = field(default_factory=list)
    layouts: list[Any] = field(default_factory=list)


_memories: WeakKeyDictionary[Any, _Memory] = WeakKeyDictionary()


def may_have_hooks() -> bool:
    return not _top_hooks or _top_hooks(True) is not None


def _current() -> tuple[_Memory, bool] | None:
    """Inside a checkpoint without re-entry, its memory, and whether this run is its first."""
    if torch.compiler.is_compiling() or not _top_hooks or (hooks := _top_hooks(True)) is None:
        return None
    pack = inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = zip(pack.__code__.co_freevars, pack.__closure__, strict=True)
    variables = {name: cell.cell_contents for name, cell in cells}
    frame = variables.get("frame") or variables.get("target_frame_ref", lambda: None)()
    return frame and (_memories.setdefault(frame, _Memory()), "frame" in variables)


def decisions() -> dict[int, bool] | None:
    """Inside such a checkpoint, a dict that all its runs share."""
    current = _current()
    return current and current[0].decisions


def check_is_no_repeat() -> None:
    if not torch.compiler.is_compiling() and _compat.graph_task() != -1:
        raise RuntimeError(
            "renorm cannot repeat its forward inside backward, because the running statistics have "
            "changed since. Use checkpoint(..., use_reentrant=False), outside "
            "torch.compile and outside any other checkpoint."
        )


def remembered(compute: Callable[[], T]) -> T:
    """In a checkpoint's later run, what `compute` gave in the first, whose inputs have moved on."""
    if (current := _current()) is None:
        check_is_no_repeat()
        return compute()
    memory, is_first = current
    if is_first:
        check_is_no_repeat()  # an outer checkpoint's later run makes this one anew
        # A selective checkpoint counts on both runs' ops being alike.
        with _compat.outside_transforms():
            memory.values.append(compute())
    return memory.values[_next_position("values")]  # type: ignore[no-any-return]


def relaid(tensor: Any) -> Any:
    """In a checkpoint's later run, `tensor` with the strides that it had in the first.

    Saved-tensor hooks may give the checkpoint its inputs back in another layout, in which other ops
    would fuse, and other tensors be saved.
    """
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not is_dense or (current := _current()) is None:
        return tensor
    (memory, is_first), position = current, _next_position("layouts")
    if is_first:
        memory.layouts.append((tensor.shape, tensor.stride()))
    shape, strides = memory.layouts[position] if position < len(memory.layouts) else (None, ())
    if shape != tensor.shape or strides == tensor.stride() or 0 in strides:
        return tensor
    return tensor.new_empty_strided(shape, strides).copy_(tensor)


def _next_position(name: str) -> int:
    """Counts within one run, which has hooks of its own."""
    return next(vars(_top_hooks(True)[0]).setdefault(f"mkldnn_bn_{name}", itertools.count()))  # type: ignore[no-any-return]


def mode() -> str:
    """`_compat.mode()`, or in a checkpoint's later run the mode of its first.

    The routes save different tensors, and a dispatch mode may be active for only one of the runs.
    """
    actual = _compat.mode()
    if actual not in ("eager", "intercepted") or (current := _current()) is None:
        return actual
    memory, is_first = current
    if is_first:
        memory.modes.add(actual)
    return next(iter(memory.modes)) if len(memory.modes) == 1 else actual
