"""Argument errors, shared by every route. They have the types that stock PyTorch raises."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .call import Call

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)  # in the native order
_HALF = DTYPES[2:]
_VECTORS = ("weight", "bias", "running_mean", "running_var")


def tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(value).__name__}.")


def number(name: str, value: Any) -> Any:
    if isinstance(value, (Real, torch.SymFloat)) or (isinstance(value, Tensor) and not value.dim()):
        return float(value)
    raise TypeError(f"{name} must be a float, got {value!r}.")


def dtype(input: Tensor) -> None:
    if input.dtype not in DTYPES:
        raise NotImplementedError(
            f"input must be float32, float64, bfloat16 or float16, got {input.dtype}."
        )


def batch_size(count: int, shape: Sequence[int]) -> None:
    if count == 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {list(shape)}. "
            "Use a larger batch, or eval mode."
        )


def values_per_channel(shape: Sequence[int]) -> int:
    count = shape[0]
    for size in shape[2:]:
        count = count * size
    return count


def call(call: Call, data: Tensor, shape: Sequence[int]) -> None:
    """Checks all but the residual, and turns what stock would coerce into its plain form.

    `data` holds the input's values and `shape` is its logical shape.
    """
    if len(shape) < 2 and (data.numel() or call.group is not None):
        no_vectors = call.weight is None and call.bias is None and call.running_mean is None
        raise (IndexError if no_vectors else RuntimeError)(
            f"input must have at least 2 dimensions, (N, C, ...), got shape {list(shape)}."
        )
    count, channels = values_per_channel(shape), shape[1] if len(shape) > 1 else 0
    _options(call)
    if call.training and call.group is None:
        batch_size(count, shape)
    vectors = (call.weight, call.bias, call.running_mean, call.running_var)
    if (count == 0 or channels == 0) and call.group is None:
        # Stock asks nothing more of an empty batch.
        for name, vector in zip(_VECTORS, vectors, strict=True):
            if vector is not None:
                tensor(name, vector)
        return
    if call.addresses is None:
        _vectors(call, vectors, data, channels)
    _statistics(call)


def _vectors(call: Call, vectors: tuple[Any, ...], data: Tensor, channels: int) -> None:
    dtype(data)
    expected, device = None, data.device
    for index, vector in enumerate(vectors):
        if vector is None:
            continue
        if not isinstance(vector, Tensor) or vector.shape != (channels,):
            _reshape(call, _VECTORS[index], channels)
        if expected is None:
            mixed = vector.dtype == torch.float32 and data.dtype in _HALF
            expected = torch.float32 if mixed else data.dtype
        if vector.dtype != expected or vector.device != device or vector.layout != torch.strided:
            raise RuntimeError(
                f"{_VECTORS[index]} must be a dense {expected} tensor on {device}, got "
                f"{vector.dtype} on {vector.device} with layout {vector.layout}. Parameters and "
                f"statistics share the input's dtype ({data.dtype}), or are all float32 for a "
                "half-precision input."
            )


def _options(call: Call) -> None:
    if type(call.training) is not bool:
        raise TypeError(f"training must be a bool, got {call.training!r}.")
    if type(call.eps) is not float:
        call.eps = number("eps", call.eps)
    if call.momentum is not None and type(call.momentum) is not float:
        call.momentum = number("momentum", call.momentum)
    if call.training and call.eps <= 0:
        raise ValueError(f"batch_norm eps must be positive during training, but got {call.eps}.")
    if call.eps < 0:
        raise ValueError(f"batch_norm eps must be non-negative, but got {call.eps}.")


def _reshape(call: Call, name: str, channels: int) -> None:
    vector = getattr(call, name)
    tensor(name, vector)
    if vector.numel() != channels or name.startswith("running"):
        raise RuntimeError(
            f"{name} should contain {channels} elements, one per channel of the input, "
            f"got shape {list(vector.shape)}."
        )
    setattr(call, name, vector.reshape(channels))


def _statistics(call: Call) -> None:
    mean, var = call.running_mean, call.running_var
    if mean is None or var is None:
        missing = "running_mean" if mean is None else "running_var"
        if not call.training:
            raise RuntimeError(f"{missing} must be defined in evaluation mode, got None.")
        if mean is not var:
            raise ValueError(
                "running_mean and running_var must either both be None or neither be None, "
                f"got None for {missing} alone."
            )
    elif (mean.requires_grad or var.requires_grad) and torch.is_grad_enabled():
        raise RuntimeError(
            "batch_norm is not differentiable with respect to running_mean and running_var, got "
            f"requires_grad={mean.requires_grad} and {var.requires_grad}. Detach them."
        )


def residual(residual: Tensor, data: Tensor, shape: Sequence[int]) -> torch.Size:
    """Returns the shape of the sum."""
    if residual.device != data.device and not (residual.is_cpu and residual.dim() == 0):
        raise RuntimeError(f"residual must be on {data.device}, got {residual.device}.")
    if residual.layout != torch.strided or residual.is_complex():
        raise RuntimeError(
            f"residual must be dense and real, got {residual.dtype} with layout {residual.layout}."
        )
    for size, other in zip(shape[::-1], residual.shape[::-1], strict=False):
        if size != other and size != 1 and other != 1:
            raise RuntimeError(
                f"residual must broadcast with the input's shape {list(shape)}, "
                f"got {list(residual.shape)}."
            )
    result: torch.Size = torch.broadcast_shapes(shape, residual.shape)
    return result


def matches(name: str, value: Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
    if value.shape != shape or value.dtype != dtype:
        raise RuntimeError(
            f"{name} must have shape {list(shape)} and dtype {dtype}, "
            f"got {list(value.shape)} and {value.dtype}."
        )
