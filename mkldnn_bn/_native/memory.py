"""How tensors lie in memory: describing, allocating, reordering and addressing them."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .. import _compat
from .._compat.mkldnn import mkldnn_empty_like, mkldnn_memory
from .._core import checks
from . import arena
from .library import _C

CPU = torch.device("cpu")
Tensors = tuple[Tensor | None, ...]
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_COUNTER = _C.Expectation(Tensor, (), (), -2)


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
    count: int  # values per channel
    native: _C.Shape | None  # None if there are no values
    expectation: _C.Expectation

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(
        shape: tuple[int, ...], dtype: torch.dtype, block: int, memory_format: torch.memory_format
    ) -> Geometry:
        batch, channels, *spatial = shape
        size = (batch, -(-channels // block), *spatial, block) if block else tuple(shape)
        strides = torch.empty(size, device="meta", memory_format=memory_format).stride()
        nbytes = math.prod(size) * dtype.itemsize
        native, code = None, checks.DTYPES.index(dtype)
        if nbytes:
            layout = 2 if block else int(memory_format != torch.contiguous_format)
            native = _C.Shape(batch, channels, math.prod(spatial), layout, block, code)
        count = checks.values_per_channel(shape)
        expectation = _C.Expectation(Tensor, size, strides, code)
        facts = (shape, dtype, block, memory_format, size, strides, nbytes, count)
        return Geometry(*facts, native, expectation)


def layout_name(block: int, memory_format: torch.memory_format) -> str:
    if block:
        return f"blocked{block}"
    return "contiguous" if memory_format == torch.contiguous_format else "channels_last"


def memory_format_of(input: Tensor) -> torch.memory_format:
    """The format of stock's output."""
    if input.dim() not in _CHANNELS_LAST or input.is_contiguous():
        return torch.contiguous_format
    if input.is_contiguous(memory_format=_CHANNELS_LAST[input.dim()]):
        return _CHANNELS_LAST[input.dim()]
    return _compat.suggest_memory_format(input)


@lru_cache(maxsize=1024)
def _dense_geometry(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Geometry:
    memory_format = memory_format_of(torch.empty_strided(shape, strides, device="meta"))
    return Geometry.of(shape, dtype, 0, memory_format)


def _locate(tensor: Tensor) -> tuple[Geometry, int] | None:
    """The geometry and address of a `to_mkldnn()` tensor, if the kernels can read it in place."""
    memory = mkldnn_memory(tensor)
    if memory is None or memory.block not in (0, 8, 16):
        return None
    formats = [torch.contiguous_format]
    if not memory.block and tensor.dim() in _CHANNELS_LAST:
        formats.append(_CHANNELS_LAST[tensor.dim()])
    for memory_format in formats:
        geometry = Geometry.of(tensor.shape, tensor.dtype, memory.block, memory_format)
        dims = zip(geometry.size, geometry.strides, memory.strides, strict=False)
        if 0 < geometry.nbytes == memory.nbytes and all(n == 1 or a == b for n, a, b in dims):
            return geometry, memory.address
    return None


def geometry_of(tensor: Tensor) -> Geometry | None:
    """The layout to compute a dense or `to_mkldnn()` tensor in; None for an unknown one."""
    if not tensor.is_mkldnn:
        return _dense_geometry(tensor.shape, tensor.stride(), tensor.dtype)
    located = _locate(tensor)
    return located[0] if located else None


def _alias(owner: Tensor, geometry: Geometry, address: int) -> Tensor:
    buffer = (ctypes.c_char * geometry.nbytes).from_address(address)
    buffer.owner = owner  # type: ignore[attr-defined]
    flat = torch.frombuffer(buffer, dtype=geometry.dtype)
    return flat.as_strided_(geometry.size, geometry.strides)


@lru_cache(maxsize=1024)
def _template(size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """One element, expanded: `empty_like` of it is contiguous, and quicker than `torch.empty`."""
    with _compat.outside_transforms():
        return torch.empty((), dtype=dtype, device=CPU).expand(size)


def empty(size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A small or short-lived contiguous tensor from torch's allocator."""
    if min(size) > 1:  # or the template's strides of 0 would carry over
        return torch.empty_like(_template(size, dtype))
    return torch.empty(size, dtype=dtype, device=CPU)


def allocate_bytes(nbytes: int) -> Tensor:
    return arena.allocator(partial(empty, (nbytes,), torch.uint8), nbytes)()


def allocate(geometry: Geometry) -> Tensor:
    size, strides, dtype = geometry.size, geometry.strides, geometry.dtype
    make = partial(torch.empty_strided, size, strides, dtype=dtype, device=CPU)
    return arena.allocator(make, geometry.nbytes)()


def allocate_like(like: Tensor, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """A result of `like`'s kind, and the ordinary tensor through which to write it."""
    if not like.is_mkldnn:
        tensor = allocate(geometry)
        return tensor, tensor
    plain = not geometry.block and geometry.memory_format == torch.contiguous_format
    result = arena.allocator(partial(mkldnn_empty_like, like, plain), geometry.nbytes)()
    located = _locate(result)
    if located is None or located[0].strides != geometry.strides:
        raise RuntimeError(
            "The layout of a to_mkldnn() tensor changed between forward and backward. "
            "Saved-tensor hooks must give it back as it was."
        )
    return result, _alias(result, *located)


def conform(name: str, tensor: Tensor, geometry: Geometry) -> Tensor:
    """`tensor`'s values as an ordinary tensor that lies as `geometry` says; a copy if need be."""
    if tensor.is_mkldnn:
        checks.matches(name, tensor, geometry.shape, geometry.dtype)
        located = _locate(tensor)
        if located is None:
            source = Geometry.of(geometry.shape, geometry.dtype, 0, torch.contiguous_format)
            data = tensor.to_dense()
        else:
            source, data = located[0], _alias(tensor, *located)
        same = source.block == geometry.block and source.strides == geometry.strides
        return data if same else relayout(data, source, geometry)

    if geometry.expectation.addresses((tensor,)):
        return tensor
    checks.matches(name, tensor, geometry.size, geometry.dtype)
    return _copy(tensor, allocate(geometry))


def relayout(tensor: Tensor, source: Geometry, target: Geometry) -> Tensor:
    """A new tensor with the values of `tensor`, which lies as `source` says."""
    tensor = conform("input", tensor, source)
    if source.block and target.block:
        dense = Geometry.of(source.shape, source.dtype, 0, torch.contiguous_format)
        return relayout(relayout(tensor, source, dense), dense, target)
    result = allocate(target)
    if not source.block and not target.block:
        return result.copy_(tensor)
    if source.native and target.native:
        threads = torch.get_num_threads()
        _C.reorder(source.native, tensor.data_ptr(), target.native, result.data_ptr(), threads)
    return result


def addresses(tensors: Tensors, geometry: Geometry, keep: list[Tensor]) -> Sequence[int]:
    """Where the tensors' values lie as `geometry` says, with 0 for None. Copies go in `keep`."""
    # The first is the input. Asking a to_mkldnn() tensor would cost a C++ exception.
    opaque = tensors[0] is not None and tensors[0].is_mkldnn
    found = None if opaque else geometry.expectation.addresses(tensors)
    if found is not None:
        return found
    conformed = [t if t is None else conform("A tensor of this call", t, geometry) for t in tensors]
    keep += [tensor for tensor in conformed if tensor is not None]
    return [0 if tensor is None else tensor.data_ptr() for tensor in conformed]


@lru_cache(maxsize=1024)
def vector_expectation(length: int, dtype: torch.dtype) -> _C.Expectation:
    code = -1 if dtype == torch.uint8 else checks.DTYPES.index(dtype)
    return _C.Expectation(Tensor, (length,), (1,), code)


def vector_addresses(
    tensors: Tensors, length: int, dtype: torch.dtype, keep: list[Tensor]
) -> Sequence[int]:
    """The same for one-dimensional tensors."""
    found = vector_expectation(length, dtype).addresses(tensors)
    if found is not None:
        return found
    (tensor, *others) = tensors
    if others:
        return [vector_addresses((each,), length, dtype, keep)[0] for each in tensors]
    assert tensor is not None
    checks.matches("A saved vector", tensor, (length,), dtype)
    keep.append(_copy(tensor, empty((length,), dtype)))
    return [keep[-1].data_ptr()]


def increment(counter: Tensor) -> None:
    """`counter.add_(1)`, without the cost of the dispatcher."""
    found = _COUNTER.addresses((counter,)) if type(counter) is Tensor else None
    if found:
        ctypes.c_int64.from_address(found[0]).value += 1
        increment_version(counter)
    else:
        counter.add_(1)


def _copy(tensor: Tensor, destination: Tensor) -> Tensor:
    if _compat.is_zero_tensor(tensor):
        return destination.zero_()
    # torch's own copy would read past the end of a storage that was shrunk.
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + reach + 1) * tensor.itemsize
    if not tensor.is_cpu or (tensor.numel() and needed > len(tensor.untyped_storage())):
        raise RuntimeError(
            f"A tensor of shape {list(tensor.shape)} must have its values in CPU memory, got a "
            f"storage of {len(tensor.untyped_storage())} bytes on {tensor.device}."
        )
    return destination.copy_(tensor.detach())
