"""Says which calls of `aten::convolution` and its backward run on our back ends."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._core import settings
from .._native.gates import Route
from .._native.stages import Leaves, Results
from .._stages import planning
from .._stages.interface import LEFT, StagePlan
from .override import Outcome, Override


def _forward_plan(input: Tensor, weight: Tensor, bias: Any, *geometry: Any) -> StagePlan | None:
    plan = None if input is None else planning.plan_convolution(input, weight, bias, geometry)
    return plan if type(plan) is StagePlan and plan.passes.forward else None


def _backward_plan(
    dy: Tensor, input: Tensor, weight: Tensor, bias_shape: object, *rest: Any
) -> StagePlan | None:
    *geometry, needs = rest
    if dy is None or input is None:  # which only C++ can pass
        return None
    plan = planning.plan_convolution(input, weight, None, tuple(geometry))
    if type(plan) is not StagePlan or len(needs) != 3 or not any(needs):
        return None
    gains = plan.passes.backward if needs[0] else plan.passes.backward_to_weight
    return plan if gains and (dy.shape, dy.dtype) == (plan.op.output.shape, input.dtype) else None


def _forward(*arguments: Any) -> Route | None:
    plan = _forward_plan(*arguments)
    return plan.native.route(False) if plan else None


def _backward(*arguments: Any) -> Route | None:
    plan = _backward_plan(*arguments)
    return plan.native.route(True) if plan else None


def _record(direction: str, plan: StagePlan | None, input: Tensor, is_unsafe: bool = False) -> None:
    if (records := settings.current.records) is not None:
        engine, layout = (plan.name, plan.op.input.layout) if plan else (LEFT, "dense")
        call = (direction, engine, layout, tuple(input.shape), None, False, None, "convolution")
        records.append(settings.Record(*call, is_unsafe=is_unsafe))


def _watch_forward(outcome: Outcome | None, *arguments: Any) -> None:
    plan, (input, weight, bias) = outcome and _forward_plan(*arguments), arguments[:3]
    if settings.current.records is not None:
        is_left = outcome is None and weight is not None  # only C++ can pass no weight
        is_unsafe = is_left and planning.breaks_torch(input, weight, arguments[3:])
        _record("forward", plan, input, is_unsafe)
    if (verifier := settings.current.verifier) is None:
        return
    if outcome and plan:
        leaves = Leaves(input, weight=weight, bias=bias)
        verifier.stage_forward(plan, leaves, None, None, Results(*outcome[0]), settings.STOCK)
    else:
        verifier.passed_on(input, weight)


def _watch_backward(outcome: Outcome | None, *arguments: Any) -> None:
    plan, (dy, input, weight) = outcome and _backward_plan(*arguments), arguments[:3]
    _record("backward", plan, input)
    if outcome and plan and (verifier := settings.current.verifier) is not None:
        dx, dw, db = outcome[0]
        leaves, found = Leaves(input, weight=weight), Leaves(dx, weight=dw, bias=db)
        verifier.stage_backward(plan, leaves, Results(None), Results(dy), None, None, found)


OVERRIDES = (
    Override("aten::convolution", "TWTLLLbLi", _forward, _watch_forward),
    Override("aten::convolution_backward", "TTWLLLLbLiB", _backward, _watch_backward),
)
