"""Sends a call down the route that suits its tensors and the mode that torch is in."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _compat, _native
from .._core import activations, checks, settings
from .._core.call import Call
from ..layout import (
    PLAIN_TYPES,
    BlockedTensor,
    as_dense,
    blocked_geometry,
    check_blocked,
    is_plain,
    to_blocked,
)
from . import eager, ops, reference, running, standard


def run(call: Call) -> Any:
    """The output, of the same kind as the input."""
    input = call.input
    blocked = isinstance(input, BlockedTensor)
    if blocked:
        check_blocked(input)
    elif not isinstance(input, Tensor):
        checks.tensor("input", input)
    data = input.data if blocked else input

    if (
        is_plain(data)
        and _others_are_plain(call)
        and not data.is_nested
        and (data.layout == torch.strided or data.is_mkldnn)
    ):
        output = _run_in_place(call, data)
        if output is not None:
            return BlockedTensor(output, input.shape, input.block) if blocked else output

    call.input = as_dense(input)
    output = _run_dense(call)
    if blocked:
        return to_blocked(output, input.block)
    return output.to_mkldnn() if input.layout == _compat.MKLDNN else output


def _others_are_plain(call: Call) -> bool:
    residual = call.residual.data if isinstance(call.residual, BlockedTensor) else call.residual
    for tensor in (call.weight, call.bias, call.running_mean, call.running_var, residual):
        if tensor is not None and type(tensor) not in PLAIN_TYPES and isinstance(tensor, Tensor):
            return False
    return True


def _prepare(call: Call, data: Tensor, shape: torch.Size) -> None:
    checks.call(call, data, shape)
    if call.training and not settings.current.update_statistics:
        call.running_mean = call.running_var = call.counter = call.addresses = None


def _run_in_place(call: Call, data: Tensor) -> Tensor | None:
    """Runs the kernels in the input's own layout; None, having changed nothing, if they cannot."""
    input, residual = call.input, call.residual
    shape = input.shape
    if len(shape) > 1:
        _native.locate_vectors(call, shape[1], data.dtype)
    _prepare(call, data, shape)
    if data.numel() == 0 and call.group is None:
        return None
    if input is data:
        geometry = _native.geometry_of(data)
        if geometry is None:
            return None
    else:
        geometry = blocked_geometry(shape, data.dtype, input.block)

    if residual is not None:
        if isinstance(residual, BlockedTensor):
            check_blocked(residual)
        if not _is_alike(residual, input):
            residual = _fitted(as_dense(residual, "residual"), data, shape)
            if residual is None:
                return None
            if data.is_mkldnn:
                residual = residual.contiguous().to_mkldnn()
        call.residual = residual if input is data else to_blocked(residual, input.block).data
    call.input = data
    return eager.run(call, geometry)


def _is_alike(residual: Any, input: Any) -> bool:
    if isinstance(input, BlockedTensor):
        same_kind = isinstance(residual, BlockedTensor)
    else:
        same_kind = isinstance(residual, Tensor) and residual.layout == input.layout
    return bool(
        same_kind
        and residual.shape == input.shape
        and residual.dtype == input.dtype
        and residual.device == input.device
    )


def _fitted(residual: Tensor, data: Tensor, shape: torch.Size) -> Tensor | None:
    """`residual` in the input's shape and dtype, or None if adding it would change either."""
    if checks.residual(residual, data, shape) != shape:
        return None
    if residual.dim() and torch.promote_types(residual.dtype, data.dtype) != data.dtype:
        return None
    return residual.to(data.dtype).expand(shape)


def _needs_standard_ops(call: Call) -> bool:
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return True
    return (
        not call.input.is_cpu or type(call.input) not in PLAIN_TYPES or not _others_are_plain(call)
    )


def _run_dense(call: Call) -> Tensor:
    residual = None if call.residual is None else as_dense(call.residual, "residual")
    activation = call.activation
    if _needs_standard_ops(call):
        if residual is not None and not torch.jit.is_tracing():
            checks.residual(residual, call.input, call.input.shape)
        output = _run_standard(call)
    else:
        _prepare(call, call.input, call.input.shape)
        if residual is not None:
            call.residual = _fitted(residual, call.input, call.input.shape)
        if residual is None or call.residual is not None:
            return _run_fitted(call)
        call.activation = None
        output = _run_fitted(call)
    return activations.apply(output, residual, activation, call.negative_slope)


def _run_standard(call: Call) -> Tensor:
    if call.training and not settings.current.update_statistics:
        call.running_mean = call.running_var = call.counter = None
    _record(call, "standard")
    if call.group is not None and not call.input.is_meta:
        raise _cannot_share()
    return standard.batch_norm(
        call.input,
        call.running_mean,
        call.running_var,
        call.counter,
        call.weight,
        call.bias,
        call.training,
        call.momentum,
        call.eps,
        call.skip_nonfinite,
    )


def _run_fitted(call: Call) -> Tensor:
    """Runs a checked, dense CPU call whose residual has the input's shape and dtype."""
    input = call.input
    if call.group is None and input.numel() == 0:
        if call.counter is not None:
            call.counter.add_(1)
        return reference.empty(call)

    compiling = torch.compiler.is_compiling()
    transformed = not compiling and _compat.transform_active()
    if call.group is not None and transformed:
        raise _cannot_share()
    if call.group is not None or is_plain(input):
        geometry = _native.geometry_of(input)
        assert geometry is not None
        return eager.run(call, geometry)

    if transformed:
        _record(call, "reference")
    output, statistics = reference.forward(call) if transformed else ops.run(call)
    if call.training:
        _update_running(call, statistics, transformed)
    return output


def _update_running(call: Call, statistics: Tensor, transformed: bool) -> None:
    buffers = [b for b in (call.running_mean, call.running_var, call.counter) if b is not None]
    if call.running_mean is None:
        values = [counter + 1 for counter in buffers]
    else:
        count = checks.values_per_channel(call.input.shape)
        batch = [statistics[0], statistics[1] * count / (count - 1)]
        old = [buffer.detach() for buffer in buffers[:2]]
        values = running.next_values(old, call.counter, batch, call.momentum, call.skip_nonfinite)
    if transformed:
        running.store_under_transform(buffers, values)
    else:
        for buffer, value in zip(buffers, values, strict=True):
            buffer.copy_(value)


def _cannot_share() -> NotImplementedError:
    return NotImplementedError(
        "SyncBatchNorm shares statistics only for ordinary CPU tensors, outside torch.func, "
        "forward mode, tracing and export. Use eval mode, or an ordinary layer."
    )


def _record(call: Call, route: str) -> None:
    if torch.compiler.is_compiling() or settings.current.records is None:
        return
    shape, residual = tuple(call.input.shape), call.residual is not None
    settings.current.records.append(
        settings.Record("forward", route, "dense", shape, call.activation, residual, call.layer)
    )
