"""The private torch calls that reach into `to_mkldnn()` tensors."""

from __future__ import annotations

import ctypes
import struct
from typing import NamedTuple

import torch
from torch import Tensor


class MkldnnMemory(NamedTuple):
    """Where a `to_mkldnn()` tensor's values lie. Strides count elements, per logical dimension."""

    address: int
    nbytes: int
    strides: tuple[int, ...]
    block: int  # of the channels; 0 for a plain layout


# The head of oneDNN's serialised memory descriptor: version, rank, dims, dtype, padded dims,
# padded offsets and offset, format kind, strides, inner block count, their sizes, their dims.
_DESCRIPTOR = struct.Struct("=ii12qi4x12q13qi4x12qi4x12q12q")
_DESCRIPTOR_DTYPES = {torch.float16: 1, torch.bfloat16: 2, torch.float32: 3}


def mkldnn_memory(tensor: Tensor) -> MkldnnMemory | None:
    """None unless the descriptor, a private struct of torch's oneDNN, agrees with the tensor."""
    ops = torch.ops.mkldnn
    try:
        serialised = ops._get_mkldnn_serialized_md(tensor)
        descriptor = ctypes.string_at(serialised.data_ptr(), serialised.nbytes)
        fields = _DESCRIPTOR.unpack_from(descriptor)
        address, nbytes = ops.data_ptr(tensor), ops._nbytes(tensor)
    except (AttributeError, RuntimeError, struct.error):
        return None
    rank, blocks = tensor.dim(), fields[53]
    understood = (
        fields[:2] == (1, rank)
        and fields[2 : 2 + rank] == tensor.shape
        and fields[14] == _DESCRIPTOR_DTYPES.get(tensor.dtype)
        and not any(fields[27:40])
        and fields[40] == 2  # strides and blocks, not a packed format
        and (blocks == 0 or (blocks == 1 and fields[66] == 1))
    )
    if not understood:
        return None
    return MkldnnMemory(address, nbytes, fields[41 : 41 + rank], fields[54] if blocks else 0)


def mkldnn_empty_like(tensor: Tensor, plain: bool) -> Tensor:
    """A new tensor in the same layout, which `torch.empty_like` cannot make.

    torch itself must allocate it. A reshaped tensor keeps its source's memory alive only if that
    belongs to torch's wrapper, so any other owner means a use after free. The one way to have
    torch allocate a layout other than the `plain` one is a copy, which costs a pass over memory.
    """
    if plain:
        return torch.empty(tensor.shape, dtype=tensor.dtype, layout=tensor.layout, device="cpu")
    return tensor.detach().clone()
