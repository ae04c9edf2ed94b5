"""Runs a schedule. Every decision has been made, so each step is one call of a kernel or an op."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _compat, _norm
from .._core.call import Operands, Options
from .._native.stages import PLAIN, Ending
from .._norm import recompute
from .._stages import function, planning, snapshots
from ..layout import PLAIN_TYPES
from . import planner
from .nodes import Node, NormCall
from .planner import Chain, Schedule, Step

# The backward of any other activation reads the norm's input, and the term that was added to it.
_READ_NOTHING = ("none", "relu")


def run(schedule: Schedule, places: list[Any]) -> None:
    """`places` has the tape's nodes, and lets go of each as soon as it can."""
    for step, last_uses in zip(schedule.steps, schedule.last_uses, strict=True):
        _ACTIONS[step.action](step, places)
        for place in last_uses:
            places[place] = None


def _call_of(chain: Chain, places: list[Any], input: Any = None) -> tuple[Operands, Options]:
    """The norm's call, with the chain's activation."""
    norm = places[chain.norm]
    (source,), (_, operands, options, _) = norm.inputs, norm.norm
    input = source.tensor if input is None else input
    if input is not operands.input:
        operands = operands._replace(input=input)
    is_activated = chain.activation is not None
    activation = places[chain.activation].op.activation if is_activated else options.activation  # type: ignore[index]
    options = options._replace(
        activation=activation, moments=source.moments, prepared=norm.prepared
    )
    return operands, options


def _prepare(step: Step, places: list[Any]) -> None:
    norm = places[step.result]
    if norm.prepared is None:
        norm.prepared = _norm.prepare(*_call_of(Chain(step.result, step.result), places))
        norm.facts = norm.facts._replace(prepared=True)


def _write(step: Step, places: list[Any]) -> None:
    """A norm layer's own pass, with its add and its activation."""
    chain: Any = step.chain
    norm = places[chain.norm]
    call, (operands, options) = norm.norm, _call_of(chain, places)
    input, is_plain = operands.input, options.activation.name in _READ_NOTHING
    if call.is_planar and options.prepared is None and not input.is_contiguous():
        input, moments = planar_copy(input, call)
        options = options._replace(moments=moments)
    elif not (is_plain or step.owns_input or norm.facts.saves_input) and type(input) in PLAIN_TYPES:
        input = input.clone()  # backward reads it, and stock lets later code change it
    residual = None if chain.term is None else places[chain.term].tensor
    if chain.has_branch:
        options = options._replace(branch=places[chain.term].prepared)
    elif residual is not None and not (is_plain or step.owns_term) and torch.is_grad_enabled():
        residual = residual.clone()  # likewise
    slope = None if chain.activation is None else places[chain.activation].op.slope
    if input is not operands.input or residual is not None or slope is not None:
        operands = operands._replace(input=input, residual=residual, slope=slope)
    output = call.layer._run(operands, options)
    result = places[step.result]
    result.store(output.contiguous() if call.is_planar else output)
    if call.layer._fusion.save_memory and chain.add is None:
        result.rebuild = recompute.rebuilder(result.tensor, operands)


def planar_copy(input: Tensor, call: NormCall) -> tuple[Tensor, Tensor | None]:
    """The input in NCHW, and its moments if the same pass could take them."""
    if call.options.mode == "eager" and (plan := planning.plan_copy(input, True)):
        return snapshots.transposed(plan, input, call.layer._wanted_moments())
    return input.contiguous(), None


def _prologue(step: Step, chain: Chain, places: list[Any]) -> function.Prologue:
    norm = places[chain.norm]
    if step.in_parts:
        whole = norm.inputs[0].op
        parts, norm.inputs[0].moments = whole.read(norm.norm.layer._wanted_moments())
        operands, options = _call_of(chain, places, whole.stand_in())
        return function.Prologue(operands, options, parts=parts, geometries=whole.layout.parts)
    gate = None if step.gate is None else places[step.gate].op.tensor
    if gate is not None:
        # A stage saves it even where stock's product would not, and lets later code change it.
        gate = gate.to(torch.float32, copy=torch.is_grad_enabled()).view(-1)
    residual = None if chain.term is None else places[chain.term].tensor
    return function.Prologue(*_call_of(chain, places), gate, residual)


def _run_stage(step: Step, places: list[Any]) -> None:
    result, chain, ending = places[step.result], step.chain, PLAIN
    if step.reader is not None:
        layer = places[step.reader].norm.layer
        slope = None if step.result == step.stage else result.op.activation.parameter
        ending = Ending(layer._wanted_moments(), slope, layer)
    stage: Any = None if step.stage is None else places[step.stage]
    if chain is None:
        (source,) = stage.inputs
        results = function.run(stage.op.alone, stage.op.module, source.tensor, ending)
        if step.owns_input:
            was_read(source, results.output)
    elif stage is None:
        prologue, call = _prologue(step, chain, places), places[chain.norm].norm
        plan: Any = planning.plan_copy(prologue.operands.input, call.is_planar)
        results = function.run(plan, None, prologue)
    else:
        prologue = _prologue(step, chain, places)
        results = function.run(stage.op.after_norm, stage.op.module, prologue, ending)
        if chain.add is not None:
            places[chain.end].store(results.activated)
    result.store(results.output)
    result.moments = results.moments


def _as_written(step: Step, places: list[Any]) -> None:
    node = places[step.result]
    inputs, tensors = node.inputs, [each.tensor for each in node.inputs]
    if node.in_place and not step.owns_input:  # its other readers came before the change
        tensors[0] = tensors[0].clone()
    saves_input = node.facts.kind == "stage"
    node.store(node.function(*tensors))
    if saves_input and step.owns_input:
        was_read(inputs[0], node.tensor)


def was_read(node: Node, result: object) -> None:
    """The only reader of `node` has made `result`, and may have saved its tensor for backward."""
    if node.rebuild is not None and _compat.version_of(node.tensor) == 0:
        recompute.forget(result, node.tensor, node.rebuild)


_ACTIONS = {
    planner.PREPARE: _prepare,
    planner.WRITE: _write,
    planner.RUN_STAGE: _run_stage,
    planner.AS_WRITTEN: _as_written,
}
