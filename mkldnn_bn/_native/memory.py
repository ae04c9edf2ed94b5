"""Brings tensors into the layout that a plan expects."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .. import _compat
from .._compat.mkldnn import mkldnn_batch_norm, mkldnn_empty_like
from .._core import checks
from . import arena
from .geometry import Geometry, locate, vector_spec
from .library import _C


def _alias(owner: Tensor, geometry: Geometry, address: int) -> Tensor:
    """An ordinary tensor on the memory of a `to_mkldnn()` tensor, which it keeps alive."""
    buffer = (ctypes.c_char * geometry.nbytes).from_address(address)
    buffer.owner = owner  # type: ignore[attr-defined]
    flat = torch.frombuffer(buffer, dtype=geometry.dtype)
    return flat.as_strided_(geometry.size, geometry.strides)


class OpaqueResults:
    """Makes the results for a `to_mkldnn()` input, which the kernels reach through aliases.

    With a `gradient`, they are those of backward.
    """

    def __init__(self, input: Tensor, geometry: Geometry, gradient: Tensor | None = None) -> None:
        self._input, self._gradient, self._geometry = input, gradient, geometry
        self._owners: dict[Tensor | None, Tensor] = {}
        # Whether torch's own op takes these tensors: see src/onednn/host.h.
        self.can_host = input.dim() in (4, 5) and (gradient is None or gradient.is_mkldnn)

    def __call__(self) -> Tensor:
        plain = self._geometry.layout == "contiguous"
        return self._made_by(partial(mkldnn_empty_like, self._input, plain))

    def run_primitive(self, vectors: memoryview) -> Tensor:
        table = torch.frombuffer(vectors, dtype=torch.float32).view(6, -1)
        rows = table[:, : self._geometry.shape[1]].unbind()
        return self._made_by(partial(mkldnn_batch_norm, self._input, self._gradient, *rows))

    def _made_by(self, make: Callable[[], Tensor]) -> Tensor:
        owner = arena.allocator(make, self._geometry.nbytes)()
        located = locate(owner)
        if located is None or located[0].strides != self._geometry.strides:
            raise RuntimeError(
                "The layout of a to_mkldnn() tensor changed between forward and backward. "
                "Saved-tensor hooks must give it back as it was."
            )
        alias = _alias(owner, *located)
        self._owners[alias] = owner
        return alias

    def owner(self, result: Tensor | None) -> Tensor | None:
        return self._owners.get(result, result)


def conform(tensor: Tensor, geometry: Geometry) -> Tensor:
    """`tensor`'s values as an ordinary tensor that lies as `geometry` says; a copy if need be."""
    if tensor.is_mkldnn:
        checks.matches("A tensor of this call", tensor, geometry.shape, geometry.dtype)
        located = locate(tensor)
        if located is None:
            source, data = geometry.contiguous(), tensor.detach().to_dense()
        else:
            source, data = located[0], _alias(tensor, *located)
        same = source.block == geometry.block and source.strides == geometry.strides
        return data if same else relayout(data, source, geometry)

    if geometry.spec.fits(tensor):
        return tensor
    return copy_into(tensor, geometry.spec.make())


def conform_vector(tensor: Tensor | None, length: int, dtype: torch.dtype) -> Tensor | None:
    spec = vector_spec(length, dtype)
    return tensor if tensor is None or spec.fits(tensor) else copy_into(tensor, spec.make())


def relayout(tensor: Tensor, source: Geometry, target: Geometry) -> Tensor:
    """A new tensor with the values of `tensor`, which lies as `source` says."""
    tensor = conform(tensor, source)
    if source.block and target.block:
        dense = source.contiguous()
        return relayout(relayout(tensor, source, dense), dense, target)
    if not source.block and not target.block:
        return target.spec.make().copy_(tensor)
    if not source.nbytes:
        return target.spec.make()
    return _C.reorder(tensor, source.native, source.spec, target.native, target.spec)


def copy_into(tensor: Tensor, destination: Tensor) -> Tensor:
    checks.matches("A tensor of this call", tensor, destination.shape, destination.dtype)
    if tensor.is_mkldnn:
        return destination.copy_(tensor.detach().to_dense())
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
