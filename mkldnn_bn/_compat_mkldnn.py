"""The private torch calls that reach into `to_mkldnn()` tensors."""

from __future__ import annotations

import ctypes
import struct
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor


class MkldnnMemory(NamedTuple):
    """Where a `to_mkldnn()` tensor's values lie. Strides count elements, per logical dimension."""

    address: int
    nbytes: int
    strides: tuple[int, ...]
    block: int  # of the channels; 0 for a plain layout
    descriptor: bytes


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
    return MkldnnMemory(
        address, nbytes, fields[41 : 41 + rank], fields[54] if blocks else 0, descriptor
    )


@cache
def _stable_abi() -> Any:
    """torch's C interface, or None."""
    try:
        return ctypes.PyDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
    except OSError:
        return None


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_ALLOCATE = ctypes.c_void_p(-1)  # oneDNN's DNNL_MEMORY_ALLOCATE: it allocates, and owns the memory


def mkldnn_empty_like(tensor: Tensor, memory: MkldnnMemory) -> Tensor:
    """A new tensor in the same layout, which `torch.empty_like` cannot make."""
    abi, handle, rank = _stable_abi(), ctypes.c_void_p(), tensor.dim()
    try:
        failed = abi.aoti_torch_create_tensor_from_blob_v2(
            _ALLOCATE,
            ctypes.c_int64(rank),
            (ctypes.c_int64 * rank)(*tensor.shape),
            (ctypes.c_int64 * rank)(*memory.strides),
            ctypes.c_int64(0),  # storage offset
            getattr(abi, f"aoti_torch_dtype_{str(tensor.dtype).removeprefix('torch.')}")(),
            abi.aoti_torch_device_type_cpu(),
            -1,  # device index
            ctypes.byref(handle),
            abi.aoti_torch_layout__mkldnn(),
            memory.descriptor,
            ctypes.c_int64(len(memory.descriptor)),
        )
        if not failed:
            # The form for one handle never frees it.
            capsules = [_new_capsule(handle, None, None)]
            return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs(capsules)[0]
    except AttributeError:
        pass
    return tensor.detach().clone()  # which costs a pass over memory
