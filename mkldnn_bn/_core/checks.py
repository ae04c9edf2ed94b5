"""Argument errors, shared by every route. They have the types that stock PyTorch raises."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from .call import Operands, Options

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_HALF = DTYPES[2:]
_VECTORS = ("weight", "bias", "running_mean", "running_var")


def tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(value).__name__}.")


def number(name: str, value: Any) -> Any:
    if isinstance(value, (Real, torch.SymFloat)) or (isinstance(value, Tensor) and not value.dim()):
        return float(value)
    raise TypeError(f"{name} must be a float, got {value!r}.")


def dtype(value: torch.dtype) -> None:
    if value not in DTYPES:
        raise NotImplementedError(
            f"input must be float32, float64, bfloat16 or float16, got {value}."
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


def call(operands: Operands, options: Options) -> tuple[Operands, Options]:
    """Checks all but the residual. Returns the call with what stock would coerce in plain form."""
    shape, shared = operands.input.shape, options.group is not None
    vectors = {name: getattr(operands, name) for name in _VECTORS}
    vectors = {name: vector for name, vector in vectors.items() if vector is not None}
    if len(shape) < 2 and (operands.input.numel() or shared):
        raise (RuntimeError if vectors else IndexError)(
            f"input must have at least 2 dimensions, (N, C, ...), got shape {list(shape)}."
        )
    count, channels = values_per_channel(shape), shape[1] if len(shape) > 1 else 0
    options = _options(options)
    if options.training and not shared:
        samples, pooled, _ = options.reduction
        batch_size(values_per_channel((samples, *shape[1:])) * pooled if samples else count, shape)
    if operands.mask is not None:
        _mask(operands.mask, operands.input, options)
    for name, vector in vectors.items():
        tensor(name, vector)
    if (count == 0 or channels == 0) and not shared:
        return operands, options  # stock asks nothing more of an empty batch
    dtype(operands.input.dtype)
    for name, vector in vectors.items():
        if vector.shape != (channels,):
            operands = operands._replace(**{name: _reshaped(name, vector, channels)})
    _types(vectors, operands.input)
    if operands.slope is not None:
        _slope(operands.slope, operands.input)
    _statistics(operands.running_mean, operands.running_var, options.training)
    return operands, options


def _types(vectors: dict[str, Tensor], input: Any) -> None:
    expected, device = None, input.device
    for name, vector in vectors.items():
        if expected is None:
            mixed = vector.dtype == torch.float32 and input.dtype in _HALF
            expected = torch.float32 if mixed else input.dtype
        if vector.dtype != expected or vector.device != device or vector.layout != torch.strided:
            raise RuntimeError(
                f"{name} must be a dense {expected} tensor on {device}, got "
                f"{vector.dtype} on {vector.device} with layout {vector.layout}. Parameters and "
                f"statistics share the input's dtype ({input.dtype}), or are all float32 for a "
                "half-precision input."
            )


def _mask(mask: Tensor, input: Any, options: Options) -> None:
    tensor("mask", mask)
    if mask.dtype != torch.bool or mask.layout != torch.strided:
        raise TypeError(f"mask must be a dense boolean tensor, got {mask.dtype}, {mask.layout}.")
    shape = (input.shape[0], *input.shape[2:])
    if mask.shape != shape or mask.device != input.device:
        raise ValueError(
            f"mask must have the input's shape without its channels, {list(shape)}, and be on "
            f"{input.device}, got {list(mask.shape)} on {mask.device}."
        )
    if options.reduction.samples:
        raise cannot_combine("mask", "ghost_batch_size")


def cannot_combine(first: str, second: str) -> ValueError:
    return ValueError(f"{first} cannot be combined with {second}. Leave one of them out.")


def ghost_batch_size(value: Any) -> int | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise TypeError(f"ghost_batch_size must be an int or None, got {value!r}.")
    if value is not None and value < 1:
        raise ValueError(f"ghost_batch_size must be at least 1, got {value}.")
    return None if value is None else int(value)


def renorm(value: Any) -> tuple[float, float] | None:
    if value is None:
        return None
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"renorm must be a pair (r_max, d_max) or None, got {value!r}.")
    r_max, d_max = number("r_max", value[0]), number("d_max", value[1])
    if not (r_max >= 1 and d_max >= 0):
        raise ValueError(f"renorm needs r_max >= 1 and d_max >= 0, got {value!r}.")
    return r_max, d_max


def _slope(slope: Tensor, input: Any) -> None:
    if slope.dim() > 1 or slope.numel() not in (1, input.shape[1]) or slope.device != input.device:
        raise RuntimeError(
            f"PReLU's weight must have 1 or {input.shape[1]} elements on {input.device}, got "
            f"shape {list(slope.shape)} on {slope.device}."
        )


def _options(options: Options) -> Options:
    if type(options.training) is not bool:
        raise TypeError(f"training must be a bool, got {options.training!r}.")
    if type(options.eps) is not float:
        options = options._replace(eps=number("eps", options.eps))
    if options.momentum is not None and type(options.momentum) is not float:
        options = options._replace(momentum=number("momentum", options.momentum))
    if options.training and options.eps <= 0:
        raise ValueError(f"batch_norm eps must be positive during training, but got {options.eps}.")
    if options.eps < 0:
        raise ValueError(f"batch_norm eps must be non-negative, but got {options.eps}.")
    return options


def _reshaped(name: str, vector: Tensor, channels: int) -> Tensor:
    if vector.numel() != channels or name.startswith("running"):
        raise RuntimeError(
            f"{name} should contain {channels} elements, one per channel of the input, "
            f"got shape {list(vector.shape)}."
        )
    return vector.reshape(channels)


def _statistics(mean: Tensor | None, var: Tensor | None, training: bool) -> None:
    if mean is None or var is None:
        missing = "running_mean" if mean is None else "running_var"
        if not training:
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


def residual(residual: Tensor, input: Any) -> torch.Size:
    """Returns the shape of the sum."""
    shape = input.shape
    if residual.device != input.device and not (residual.is_cpu and residual.dim() == 0):
        raise RuntimeError(f"residual must be on {input.device}, got {residual.device}.")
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
