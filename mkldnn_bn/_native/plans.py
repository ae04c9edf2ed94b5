"""Forward and backward on the native kernels, in one process or across a group."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, distributed

from .._core import activations, checks, settings
from .._core.call import Call, Gradients, Needs, Saved
from . import memory
from .library import _C
from .memory import Geometry, addresses, vector_addresses

_BATCH, _RUNNING, _SHARED = range(3)  # where the statistics come from


@dataclass(slots=True)
class Step:
    """What forward hands to backward, besides the saved tensors."""

    geometry: Geometry
    problem: _C.Problem
    vector_dtype: torch.dtype
    engine: int
    buffer: ctypes.Array[ctypes.c_double]  # far quicker to make than a tensor
    count: float
    activation: str | None
    residual: bool
    group: Any
    # Whether this rank or another will need the gradient sums.
    shares_sums: bool = False

    @property
    def statistics(self) -> Tensor:
        """Float64 [2, channels]: mean, biased variance."""
        return torch.frombuffer(self.buffer, dtype=torch.float64).view(2, -1)


@lru_cache(maxsize=1024)
def _problem(
    geometry: Geometry,
    vector_dtype: torch.dtype,
    activation: str | None,
    negative_slope: float,
    source: int,
    eps: float,
) -> _C.Problem:
    # A rank with an empty batch runs no kernel, but still updates its running statistics.
    shape = geometry.native or _C.Shape(1, geometry.shape[1], 1, 0, 0, 0)
    code = activations.NAMES.index(activation) + 1 if activation else 0
    return _C.Problem(shape, checks.DTYPES.index(vector_dtype), code, negative_slope, source, eps)


def locate_vectors(call: Call, channels: int, dtype: torch.dtype) -> None:
    """Sets `call.addresses` if the vectors have the right size and dtype, and no gaps."""
    if dtype in checks.DTYPES:
        vectors = (call.weight, call.bias, call.running_mean, call.running_var)
        call.addresses = memory.vector_expectation(channels, dtype).addresses(vectors)


def plan(call: Call, geometry: Geometry, engine: str, statistics: Tensor | None = None) -> Step:
    """Describes a checked call whose input and residual are tensors."""
    dtype = geometry.dtype
    for candidate in (call.weight, call.bias, call.running_mean):
        if candidate is not None:
            dtype = candidate.dtype
            break
    source = _SHARED if call.group is not None else _BATCH if call.training else _RUNNING
    step = Step(
        geometry,
        _problem(geometry, dtype, call.activation, call.negative_slope, source, call.eps),
        dtype,
        settings.ENGINES.index(engine),
        _buffer_type(2 * geometry.shape[1])(),
        geometry.count,
        call.activation,
        call.residual is not None,
        call.group,
    )
    if statistics is not None:
        step.statistics.copy_(statistics)
    return step


@lru_cache(maxsize=256)
def _buffer_type(length: int) -> type[ctypes.Array[ctypes.c_double]]:
    return ctypes.c_double * length


def forward(step: Step, call: Call, masked: bool) -> tuple[Tensor, Tensor | None, bool]:
    """Returns the output, the mask if `masked`, and whether the batch was accepted.

    Updates the running statistics last, so that an error leaves them alone.
    """
    geometry, dtype = step.geometry, step.vector_dtype
    channels, shape = geometry.shape[1], geometry.native
    keep: list[Tensor] = []
    copies: list[Tensor] = []
    x, residual = addresses((call.input, call.residual), geometry, keep)
    weight, bias, mean, var = call.addresses or (
        *vector_addresses((call.weight, call.bias), channels, dtype, keep),
        *vector_addresses((call.running_mean, call.running_var), channels, dtype, copies),
    )
    if copies and call.training:
        _check_writable(call)
    result, output = memory.allocate_like(call.input, geometry)
    mask = memory.allocate_bytes(shape.mask_bytes()) if masked and shape else None
    statistics, momentum = ctypes.addressof(step.buffer), call.momentum or 0.0

    if step.group is not None:
        _share_statistics(step, x)
    accepted = True
    if shape:
        step.engine, accepted = _C.forward(
            step.problem,
            (x, residual, weight, bias, 0 if mask is None else mask.data_ptr(), statistics),
            (output.data_ptr(), mean, var),
            step.count,
            momentum,
            call.skip_nonfinite,
            step.engine,
            torch.get_num_threads(),
        )
    elif step.count and mean:
        accepted = _C.update_running_statistics(
            step.problem, (statistics, mean, var), step.count, momentum, call.skip_nonfinite
        )

    for copy in copies if call.training else ():
        original = call.running_mean if copy.data_ptr() == mean else call.running_var
        assert original is not None
        original.data.copy_(copy)
    if settings.current.records is not None:
        _record(settings.current.records, "forward", step, call.layer)
    return result, mask, accepted


def _check_writable(call: Call) -> None:
    for name in ("running_mean", "running_var"):
        if getattr(call, name).stride() == (0,):
            raise RuntimeError(
                f"{name} is updated in place, so it needs an element per channel, got an expanded "
                "tensor. Clone it."
            )


def _share_statistics(step: Step, input: int) -> None:
    """One collective, of each rank's [count, means, variances, wish for the gradient sums]."""
    geometry = step.geometry
    if settings.ENGINES[step.engine] == "onednn":
        raise RuntimeError(
            "engine 'onednn' cannot run this call: it has no backward from synchronised sums. "
            "Use engine 'auto' or 'simd'."
        )
    channels = geometry.shape[1]
    row = memory.empty((2 * channels + 2,), torch.float64).fill_(geometry.count)
    row[-1] = step.shares_sums
    if geometry.native:
        means = row.data_ptr() + row.itemsize
        _C.statistics(geometry.native, input, means, torch.get_num_threads())
    rows = _gather(row, step.group)
    step.count = _C.merge_statistics(
        rows.data_ptr(), len(rows), len(row), channels, ctypes.addressof(step.buffer)
    )
    step.shares_sums = any(rows[:, -1].tolist())
    checks.batch_size(int(step.count), geometry.shape)


def _gather(row: Tensor, group: Any) -> Tensor:
    """Every rank's `row`. All-to-all takes one hop, where gloo's all-gather takes one per rank."""
    ranks = distributed.get_world_size(group)
    rows = memory.empty((ranks, len(row)), row.dtype)
    distributed.all_to_all_single(rows, row.expand(ranks, -1).contiguous(), group=group)
    return rows


def backward(step: Step, saved: Saved, grad_output: Tensor, needs: Needs) -> Gradients:
    geometry, dtype = step.geometry, step.vector_dtype
    channels, shape = geometry.shape[1], geometry.native
    # Saved-tensor hooks may have changed anything about the saved tensors.
    keep: list[Tensor] = []
    x, residual, dy = addresses((saved.input, saved.residual, grad_output), geometry, keep)
    weight, bias = vector_addresses((saved.weight, saved.bias), channels, dtype, keep)
    mask = 0
    if saved.mask is not None and shape:
        (mask,) = vector_addresses((saved.mask,), shape.mask_bytes(), torch.uint8, keep)
    operands = (x, residual, weight, bias, mask, ctypes.addressof(step.buffer))

    grad_input = grad_weight = grad_bias = grad_residual = None
    dx = dw = db = dr = 0
    if needs[0]:
        grad_input, data = memory.allocate_like(saved.input, geometry)
        dx = data.data_ptr()
    if needs[1]:
        grad_weight = memory.empty((channels,), dtype)
        dw = grad_weight.data_ptr() if shape else grad_weight.zero_().data_ptr()
    if needs[2]:
        grad_bias = memory.empty((channels,), dtype)
        db = grad_bias.data_ptr() if shape else grad_bias.zero_().data_ptr()
    if needs[3] and step.activation is None:
        grad_residual = grad_output
    elif needs[3]:
        grad_residual, data = memory.allocate_like(saved.input, geometry)
        dr = data.data_ptr()

    if step.shares_sums:
        # Parameter gradients stay local: DistributedDataParallel averages them.
        sums = memory.empty((2 * channels,), torch.float64).zero_()
        _run_backward(step, operands, (dy, 0, 0, dw, db, sums.data_ptr()), False)
        sums = _gather(sums, step.group).sum(0)
        _run_backward(step, operands, (dy, dx, dr, 0, 0, sums.data_ptr()), True)
    else:
        _run_backward(step, operands, (dy, dx, dr, dw, db, 0), False)
    if settings.current.records is not None:
        _record(settings.current.records, "backward", step, None)
    return grad_input, grad_weight, grad_bias, grad_residual


def _run_backward(
    step: Step, operands: tuple[int, ...], gradients: tuple[int, ...], sums_given: bool
) -> None:
    if step.geometry.native:
        threads = torch.get_num_threads()
        step.engine = _C.backward(
            step.problem, operands, gradients, step.count, sums_given, step.engine, threads
        )


def _record(records: list[settings.Record], direction: str, step: Step, layer: object) -> None:
    geometry = step.geometry
    layout = memory.layout_name(geometry.block, geometry.memory_format)
    engine = settings.ENGINES[step.engine] if geometry.native else "simd"
    shape = tuple(geometry.shape)
    records.append(
        settings.Record(direction, engine, layout, shape, step.activation, step.residual, layer)
    )
