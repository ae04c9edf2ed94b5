"""The private torch calls that reach into `to_mkldnn()` tensors."""

from __future__ import annotations

import ctypes
import struct
from functools import lru_cache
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
        serialised = ops._get_mkldnn_serialized_md.default(tensor)
        address, nbytes = ops.data_ptr.default(tensor), ops._nbytes.default(tensor)
    except (AttributeError, RuntimeError):
        return None
    descriptor = ctypes.string_at(serialised.data_ptr(), min(serialised.nbytes, _DESCRIPTOR.size))
    layout = _read_layout(descriptor, tensor.shape, tensor.dtype)
    return MkldnnMemory(address, nbytes, *layout) if layout else None


@lru_cache(maxsize=1024)
def _read_layout(
    descriptor: bytes, shape: torch.Size, dtype: torch.dtype
) -> tuple[tuple[int, ...], int] | None:
    """The strides and the block."""
    if len(descriptor) < _DESCRIPTOR.size:
        return None
    fields = _DESCRIPTOR.unpack(descriptor)
    rank, blocks = len(shape), fields[53]
    understood = (
        fields[:2] == (1, rank)
        and fields[2 : 2 + rank] == shape
        and fields[14] == _DESCRIPTOR_DTYPES.get(dtype)
        and not any(fields[27:40])
        and fields[40] == 2  # strides and blocks, not a packed format
        and (blocks == 0 or (blocks == 1 and fields[66] == 1))
    )
    return (fields[41 : 41 + rank], fields[54] if blocks else 0) if understood else None


def mkldnn_empty_like(tensor: Tensor, plain: bool) -> Tensor:
    """A new tensor in the same layout, which `torch.empty_like` cannot make.

    torch itself must allocate it. A reshaped tensor keeps its source's memory alive only if that
    belongs to torch's wrapper, so any other owner means a use after free. The one way to have
    torch allocate a layout other than the `plain` one is a copy, which costs a pass over memory.
    """
    if plain:
        return torch.empty(tensor.shape, dtype=tensor.dtype, layout=tensor.layout, device="cpu")
    return tensor.detach().clone()


def mkldnn_batch_norm(input: Tensor, grad_output: Tensor | None, *vectors: Tensor) -> Tensor:
    """Has torch run oneDNN's primitive with given statistics and an eps of 0.

    It returns the output, or with a `grad_output` the input's gradient. The last two vectors then
    receive the gradients of the scale and the shift.
    """
    mean, var, scale, shift, grad_scale, grad_shift = vectors
    if grad_output is None:
        return torch.native_batch_norm(input.detach(), scale, shift, mean, var, False, 0.0, 0.0)[0]
    # For these tensors the op takes the variance where its schema names the inverse deviation.
    saved = (mean.to_mkldnn(), var.to_mkldnn())
    grad_input, by_scale, by_shift = torch.ops.aten.native_batch_norm_backward.default(
        grad_output.detach(), input.detach(), scale, None, None, *saved, True, 0.0, [True] * 3
    )
    grad_scale.copy_(by_scale)
    grad_shift.copy_(by_shift)
    return grad_input  # type: ignore[no-any-return]
