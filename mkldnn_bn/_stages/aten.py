"""Our back ends under torch's own `aten::convolution` and its backward, for `enable`.

Each returns None for a call that is unusual in any way, or on which torch is as fast.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import settings
from .._core.call import Gradients
from .._native.stages import PLAIN, Leaves, Results
from . import planning
from .interface import StagePlan

LEFT = "torch"  # in a record, the engine of a convolution that we passed on


def _plan(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> StagePlan | None:
    if input.dtype is not torch.float32:
        return None
    plan = planning.plan_convolution(input, weight, bias, geometry)
    return plan if type(plan) is StagePlan else None


def _record(direction: str, plan: StagePlan | None, input: Tensor) -> None:
    if (records := settings.current.records) is not None:
        place = (plan.name, plan.op.input.layout) if plan else (LEFT, "dense")
        records.append(
            settings.Record(direction, *place, tuple(input.shape), None, False, None, "convolution")
        )


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor | None:
    plan = _plan(input, weight, bias, *geometry)
    plan = plan if plan is not None and plan.passes.forward else None
    _record("forward", plan, input)
    if plan is None:
        return None
    output: Tensor = plan.forward(
        Leaves(input, weight=weight, bias=bias), None, PLAIN, settings.STOCK
    ).output
    return output


def backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, bias_shape: Sequence[int] | None, *rest: Any
) -> Gradients | None:
    *geometry, needs = rest
    plan = _plan(input, weight, None, *geometry)
    if plan is not None:
        output = plan.op.output
        fits = grad_output.shape == output.shape and grad_output.dtype is torch.float32
        gains = plan.passes.backward if needs[0] else plan.passes.backward_to_weight
        plan = plan if gains and fits and grad_output.is_cpu and any(needs) else None
    _record("backward", plan, input)
    if plan is None:
        return None
    wanted = Leaves(needs[0], weight=needs[1], bias=needs[2])
    found = plan.backward(Leaves(input, weight=weight), Results(None), Results(grad_output), wanted)
    return found.input, found.weight, found.bias
