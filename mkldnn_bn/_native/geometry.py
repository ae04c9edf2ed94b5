"""How a tensor lies in memory, in the terms of the kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._compat.mkldnn import mkldnn_memory
from .._core import checks
from . import arena
from .library import _C

CPU = torch.device("cpu")
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@lru_cache(maxsize=1024)
def spec(size: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> _C.TensorSpec:
    """Recognises tensors like that, and makes new ones, from the arena if they are large."""
    if math.prod(size) * dtype.itemsize >= _C.ARENA_MIN_BYTES:
        arena.install()
    return _C.TensorSpec(size, strides, dtype_name(dtype))


def vector_spec(length: int, dtype: torch.dtype) -> _C.TensorSpec:
    return spec((length,), (1,), dtype)


@dataclass(frozen=True, eq=False, slots=True)
class Outline:
    """A dense tensor without its values. Equal ones are one object, which a cache finds at once."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> Outline:
        return _outline(tensor.shape, tensor.stride(), tensor.dtype)


_outline = lru_cache(maxsize=4096)(Outline)
# `Outline.of`, but quicker. It gives None for a subclass, and for anything else that has no strides
# into CPU memory.
outline_of: Callable[[object], Outline | None] = partial(_C.outline_of, {}, Outline.of)


@dataclass(frozen=True, eq=False, slots=True)
class Geometry:
    """A logical tensor in one of the layouts that the kernels read."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    block: int  # 0 for the dense layouts
    memory_format: torch.memory_format
    size: tuple[int, ...]  # of the tensor that holds the values
    strides: tuple[int, ...]
    nbytes: int
    native: _C.Shape  # if there are no values, of a stand-in with one in each channel
    spec: _C.TensorSpec

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(
        shape: tuple[int, ...], dtype: torch.dtype, block: int, memory_format: torch.memory_format
    ) -> Geometry:
        checks.dtype(dtype)
        batch, channels, *spatial = shape
        size = (batch, -(-channels // block), *spatial, block) if block else tuple(shape)
        with _compat.outside_transforms():
            strides = torch.empty(size, device="meta", memory_format=memory_format).stride()
        native = _C.Shape(
            batch=max(batch, 1),
            channels=max(channels, 1),
            spatial=max(math.prod(spatial), 1),
            layout="blocked" if block else _layout_name(0, memory_format),
            block=block,
            dtype=dtype_name(dtype),
        )
        return Geometry(
            shape=tuple(shape),
            dtype=dtype,
            block=block,
            memory_format=memory_format,
            size=size,
            strides=strides,
            nbytes=math.prod(size) * dtype.itemsize,
            native=native,
            spec=spec(size, strides, dtype),
        )

    @property
    def layout(self) -> str:
        return _layout_name(self.block, self.memory_format)

    def contiguous(self) -> Geometry:
        return Geometry.of(self.shape, self.dtype, 0, torch.contiguous_format)


def _layout_name(block: int, memory_format: torch.memory_format) -> str:
    if block:
        return f"blocked{block}"
    return "contiguous" if memory_format == torch.contiguous_format else "channels_last"


def lies_in(tensor: Tensor, memory_format: torch.memory_format) -> bool:
    """`is_contiguous`, which under `vmap` knows only the contiguous format."""
    if memory_format != torch.contiguous_format and _compat.functorch_active():
        return tensor.movedim(1, -1).is_contiguous()
    return tensor.is_contiguous(memory_format=memory_format)


def has_ambiguous_layout(tensor: Tensor) -> bool:
    """Whether it has one position or one channel, and strides like those of channels-last.

    In that shape the two layouts order the values alike, and each op has its own way of choosing
    its result's strides. Those still decide the layout of larger tensors that come from it.
    """
    if len(shape := tensor.shape) not in CHANNELS_LAST or 1 not in shape[1:]:
        return False
    fits_both = shape[1] == 1 or math.prod(shape[2:]) == 1
    return fits_both and _compat.suggest_memory_format(tensor) != torch.contiguous_format


def is_ambiguous_slice(tensor: Any) -> bool:
    """Whether it has an ambiguous layout and is not contiguous. torch's batch norm then gives its
    output an ambiguous layout too."""
    return (
        isinstance(tensor, Tensor) and has_ambiguous_layout(tensor) and not tensor.is_contiguous()
    )


def copy_for_norm(input: Tensor) -> Tensor:
    """A plain `clone` of an expanded tensor could give the norm's output another layout."""
    is_planar = input.layout == torch.strided and memory_format_of(input) == torch.contiguous_format
    return input.clone(memory_format=torch.contiguous_format) if is_planar else input.clone()


def memory_format_of(input: Tensor) -> torch.memory_format:
    """The format of stock's output."""
    if input.dim() not in CHANNELS_LAST or input.is_contiguous():
        return torch.contiguous_format
    if lies_in(input, CHANNELS_LAST[input.dim()]):
        return CHANNELS_LAST[input.dim()]
    return _compat.suggest_memory_format(input)


@lru_cache(maxsize=1024)
def dense_geometry(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Geometry:
    with _compat.outside_transforms():
        memory_format = memory_format_of(torch.empty_strided(shape, strides, device="meta"))
    return Geometry.of(shape, dtype, 0, memory_format)


@lru_cache(maxsize=1024)
def hollow(geometry: Geometry) -> Tensor:
    """A CPU tensor with its shape, strides and dtype, and no memory. It reads as zeros."""
    with _compat.outside_transforms(), torch.inference_mode(False):
        zeros = _compat.zero_tensor(geometry.size, dtype=geometry.dtype, device=CPU)
        return zeros.as_strided(geometry.size, geometry.strides)


def locate(tensor: Tensor) -> tuple[Geometry, int] | None:
    """The geometry and address of a `to_mkldnn()` tensor, if the kernels can read it in place."""
    if (memory := mkldnn_memory(tensor)) is None:
        return None
    geometry = _opaque_geometry(tensor.shape, tensor.dtype, *memory[1:])
    return (geometry, memory.address) if geometry else None


@lru_cache(maxsize=1024)
def _opaque_geometry(
    shape: torch.Size, dtype: torch.dtype, nbytes: int, strides: tuple[int, ...], block: int
) -> Geometry | None:
    if block not in (0, 8, 16):
        return None
    formats = [torch.contiguous_format]
    if not block and len(shape) in CHANNELS_LAST:
        formats.append(CHANNELS_LAST[len(shape)])
    for memory_format in formats:
        geometry = Geometry.of(shape, dtype, block, memory_format)
        dims = zip(geometry.size, geometry.strides, strides, strict=False)
        if 0 < geometry.nbytes == nbytes and all(n == 1 or a == b for n, a, b in dims):
            return geometry
    return None


def geometry_of(tensor: Tensor) -> Geometry | None:
    """The layout to compute a dense or `to_mkldnn()` tensor in; None for an unknown one."""
    if not tensor.is_mkldnn:
        return dense_geometry(tensor.shape, tensor.stride(), tensor.dtype)
    located = locate(tensor)
    return located[0] if located else None
