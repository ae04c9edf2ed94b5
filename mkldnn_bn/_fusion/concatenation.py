"""A concatenation along channels that a norm layer and a stage read in parts.

`torch.cat` copies, so later code may change what it was given. Each part is therefore copied too,
but only once for all the layers that read it, and that pass measures its moments.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import _compat
from .._core.call import NO_MOMENTS, OF_BATCH
from .._native.geometry import CHANNELS_LAST, Geometry
from .._stages import planning, snapshots
from .._stages.interface import Sizes, StagePlan
from ..layout import is_dense_cpu
from . import originals

NAMES = ("cat", "concat", "concatenate")
_ORIGINALS = originals.of(torch, *NAMES)
_WIDEST_VECTOR = 16  # a vector of channels must not span two parts
# Each part costs a call, so on average they must have more values than this. Tests change it.
SMALL_PART = 1 << 15


class Layout(NamedTuple):
    whole: Geometry
    parts: tuple[Geometry, ...]
    copies: tuple[StagePlan, ...]


def is_cat(callee: object) -> bool:
    return any(callee is each for _, _, each in _ORIGINALS) and originals.intact(_ORIGINALS)


def plain_dim(
    parts: Sequence[Any], args: tuple[object, ...], kwargs: dict[str, object]
) -> int | None:
    """That of `cat(parts, *args, **kwargs)`, if the call only reads ordinary CPU tensors."""
    if len(args) + len(kwargs) != 1 or not parts or not all(map(is_dense_cpu, parts)):
        return None
    dim = args[0] if args else kwargs.get("dim")
    return dim if type(dim) is int else None


def layout_of(parts: Sequence[Tensor], dim: int) -> Layout | None:
    """None unless stages can read this concatenation in parts."""
    if sum(part.numel() for part in parts) <= SMALL_PART * len(parts):
        return None
    return _decide(dim, *[(part.shape, part.stride(), part.dtype) for part in parts])


@lru_cache(maxsize=1024)
def _decide(dim: int, *parts: tuple[torch.Size, Sizes, torch.dtype]) -> Layout | None:
    batch, sides = parts[0][0][:1], parts[0][0][2:]
    if len(sides) not in (2, 3) or dim not in (1, -len(sides) - 1) or math.prod(sides) < 2:
        return None
    if any((s[:1], s[2:]) != (batch, sides) or s[1] < 2 or 0 in s for s, _, _ in parts):
        return None
    if any(s[1] % _WIDEST_VECTOR for s, _, _ in parts[:-1]):
        return None
    if len({dtype for _, _, dtype in parts}) > 1:
        return None
    copies: Any = tuple(planning.plan_snapshot(*part) for part in parts)
    if not all(copies):
        return None
    for memory_format in (torch.contiguous_format, CHANNELS_LAST[len(sides) + 2]):
        geometries = tuple(Geometry.of(s, dtype, 0, memory_format) for s, _, dtype in parts)
        if all(g.strides == p[1] for g, p in zip(geometries, parts, strict=True)):
            shape = (*batch, sum(s[1] for s, _, _ in parts), *sides)
            return Layout(Geometry.of(shape, parts[0][2], 0, memory_format), geometries, copies)
    return None


class _Snapshot(NamedTuple):
    values: Tensor
    moments: Tensor | None
    taken_for: tuple[object, ...]
    epoch: object


class Snapshots:
    """The copies that one forward pass has made."""

    def __init__(self) -> None:
        self._of = WeakIdKeyDictionary()

    def take(self, part: Tensor, copy: StagePlan, measure: int, epoch: object) -> _Snapshot:
        """`epoch` changes whenever unknown code has run, which may write through `.data`."""
        differentiated = torch.is_grad_enabled() and part.requires_grad
        modes = (differentiated, torch.is_inference_mode_enabled())
        state = (measure, modes, part.grad_fn, _compat.version_of(part))
        found: _Snapshot | None = self._of.get(part)
        if found is not None and found.taken_for == state and found.epoch is epoch:
            return found
        if found is not None and found.taken_for == state and torch.equal(found.values, part):
            found = found._replace(epoch=epoch)
        elif measure == NO_MOMENTS:
            found = _Snapshot(part.clone(), None, state, epoch)
        else:
            found = _Snapshot(*snapshots.take(copy, part, measure), state, epoch)
        self._of[part] = found
        return found


class Concatenation(NamedTuple):
    parts: tuple[Tensor, ...]
    layout: Layout
    snapshots: Snapshots
    epoch: object

    def build(self) -> Tensor:
        return torch.cat(self.parts, 1)

    def stand_in(self) -> Tensor:
        """It has the concatenation's shape and strides, and memory that nothing touches."""
        whole = self.layout.whole.spec.make()
        return whole.requires_grad_(any(part.requires_grad for part in self.parts))

    def read(self, measure: int) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """The tensors for a stage to read, and the moments of them all."""
        if measure == NO_MOMENTS and not torch.is_grad_enabled():
            return self.parts, None
        pairs = zip(self.parts, self.layout.copies, strict=True)
        taken = [self.snapshots.take(part, copy, measure, self.epoch) for part, copy in pairs]
        values, rows, *_ = zip(*taken, strict=True)
        if measure == NO_MOMENTS:
            return values, None
        segments = 1 if measure == OF_BATCH else len(values[0])
        order = _order(segments, *[each.shape[1] for each in self.layout.parts])
        return values, torch.cat(rows).index_select(0, order)


@lru_cache(maxsize=1024)
def _order(segments: int, *channels: int) -> Tensor:
    """Where each of the whole's moments lies when those of the parts follow one another."""
    with torch.inference_mode(False):
        lengths = [1 + 2 * segments * count for count in channels]
        rows = torch.arange(sum(lengths), device="cpu").split(lengths)
        tables = [row[1:].view(2 * segments, -1) for row in rows]
        return torch.hstack([rows[0][:1], torch.hstack(tables).flatten()])
