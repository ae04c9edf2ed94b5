"""Runs a schedule. Every decision has been made, so each step is one call of a kernel or an op.

Consecutive calls of the kernels form a run. Whatever else reads a tensor must first close that.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _compat, _norm, _runs
from .._core.activations import Activation
from .._core.call import Operands
from .._native.geometry import copy_for_norm
from .._native.plans import Run
from .._norm import eager, recompute
from .._norm.eager import PreparedNorm
from .._stages import function, planning, snapshots
from ..layout import PLAIN_TYPES
from . import planner, upsampling
from .nodes import Node, NormCall
from .planner import Chain, Schedule, Step

# The backward of any other activation reads the norm's input, and the term that was added to it.
_READ_NOTHING = ("none", "relu")


class _NoRun:
    """For Dynamo, which knows no native object, and whose schedules have no call of a run."""

    def end(self) -> None:
        pass

    close = end


def run(schedule: Schedule, places: list[Any], is_traced: bool) -> None:
    """`places` has the tape's nodes, and lets go of each as soon as it can."""
    run: Any = _NoRun() if is_traced else _runs.start()
    try:
        for step, ends_run, last_uses in zip(*schedule[:3], strict=True):
            _ACTIONS[step.action](step, places, run)
            if ends_run:
                run.end()
            for place in last_uses:
                places[place] = None
    finally:
        run.close()


def _activation_of(chain: Chain, places: list[Any]) -> Activation:
    if chain.activation is None:
        return places[chain.norm].norm.options.activation  # type: ignore[no-any-return]
    return places[chain.activation].op.activation  # type: ignore[no-any-return]


def _prepared(norm: Any, run: Run, input: Tensor | None = None) -> PreparedNorm:
    if norm.prepared is None:
        (source,), (_, operands, options, _, mode) = norm.inputs, norm.norm
        operands = Operands(source.tensor if input is None else input, *operands[1:])
        norm.prepared = eager.prepare_again(operands, options, source.moments, run)
        if norm.prepared is None:
            run.close()
            options = options._replace(mode=mode, moments=source.moments)
            norm.prepared = _norm.prepare(operands, options)
    return norm.prepared  # type: ignore[no-any-return]


def _prepare(step: Step, places: list[Any], run: Run) -> None:
    norm = places[step.result]
    _prepared(norm, run)
    norm.facts = norm.facts._replace(prepared=True)


def _can_join(norm: Any) -> bool:
    """Whether its own pass can be a call of the run. In halves it must not measure its input, which
    in one piece it finishes while that is in cache."""
    layer, _, options, is_planar, _ = norm.norm
    is_usual = layer._run is _norm.run and not (is_planar or layer._fusion.save_memory)
    has_statistics = norm.prepared or norm.inputs[0].moments is not None or not options.training
    return bool(norm.facts.splits and is_usual and has_statistics)


def _write(step: Step, places: list[Any], run: Run) -> None:
    """A norm layer's own pass, with its add and its activation."""
    chain: Any = step.chain
    norm, activation = places[chain.norm], _activation_of(chain, places)
    call, input, moments = norm.norm, norm.inputs[0].tensor, norm.inputs[0].moments
    slope = None if chain.activation is None else places[chain.activation].op.slope
    residual = None if chain.term is None else places[chain.term].tensor
    branch = places[chain.term].prepared if chain.has_branch else None
    # Backward reads these, and stock lets later code change them.
    is_plain = activation.name in _READ_NOTHING
    copies_input = not (is_plain or step.owns_input or norm.facts.saves_input)
    copies_term = residual is not None and not (is_plain or step.owns_term)
    joins = slope is None and not (copies_input or copies_term) and _can_join(norm)
    prepared = _prepared(norm, run) if joins else norm.prepared
    if not joins:
        run.close()
        if call.is_planar and prepared is None and not input.is_contiguous():
            input, moments = planar_copy(input, call)
        elif copies_input and type(input) in PLAIN_TYPES:
            input = copy_for_norm(input)
        if copies_term and torch.is_grad_enabled():
            residual = residual.clone()  # type: ignore[union-attr]
    operands = (prepared or call).operands
    if input is not operands.input or residual is not None or slope is not None:
        operands = operands._replace(input=input, residual=residual, slope=slope)
    result = places[step.result]
    if joins:
        return result.store(eager.finish(prepared, operands, activation, branch, run))  # type: ignore[no-any-return]
    if prepared is None:
        options = call.options._replace(activation=activation, mode=call.mode, moments=moments)
        output = call.layer._run(operands, options)
    else:
        output = eager.finish(prepared, operands, activation, branch, _runs.of_one_call())
    result.store(output.contiguous() if call.is_planar else output)
    if call.layer._fusion.save_memory and chain.add is None:
        result.rebuild = recompute.rebuilder(result.tensor, operands)


def planar_copy(input: Tensor, call: NormCall) -> tuple[Tensor, Tensor | None]:
    """The input in NCHW, and its moments if the same pass could take them."""
    if call.mode == "eager" and (plan := planning.plan_copy(input, True)):
        return snapshots.transposed(plan, input, call.layer._wanted_moments())
    return input.contiguous(), None


def _prologue(step: Step, chain: Chain, places: list[Any], run: Run) -> function.Prologue:
    norm, activation = places[chain.norm], _activation_of(chain, places)
    (source,) = norm.inputs
    if step.in_parts:
        whole = source.op
        parts, source.moments = whole.read(norm.norm.layer._wanted_moments())
        call = (_prepared(norm, run, whole.stand_in()), activation, source.moments)
        return function.Prologue(*call, parts=parts, geometries=whole.layout.parts)
    gate = None
    if step.gate is not None:
        gate, escaped = places[step.gate].op.tensor, places[step.gate].op.escaped
        # A stage saves it even where stock's product would not, and lets later code change it.
        if (escaped and torch.is_grad_enabled()) or gate.dtype is not torch.float32:
            gate = gate.to(torch.float32, copy=True)
    residual = None if chain.term is None else places[chain.term].tensor
    return function.Prologue(_prepared(norm, run), activation, source.moments, gate, residual)


def _run_stage(step: Step, places: list[Any], run: Run) -> None:
    result, chain = places[step.result], step.chain
    ending: tuple[Any, ...] = ()
    if step.reader is not None:
        reader = places[step.reader]
        slope = None if step.result == step.stage else result.op.activation.parameter
        ending = (reader.facts.measures, slope, reader.norm.layer)
    stage: Any = None if step.stage is None else places[step.stage]
    if chain is None:
        (source,) = stage.inputs
        upsampling.watch_parts_of(source.tensor)
        # A node can forget only the first tensor that it has saved.
        if forgets := step.owns_input and source.rebuild is not None:
            run.close()
        output, moments, _ = function.run(
            run, stage.op.alone, stage.op.module, source.tensor, *ending
        )
        if forgets:
            run.close()
            was_read(source, output)
    elif stage is None:
        prologue, call = _prologue(step, chain, places, run), places[chain.norm].norm
        plan: Any = planning.plan_copy(prologue.prepared.operands.input, call.is_planar)
        output, moments, _ = function.run(run, plan, None, prologue)
    else:
        prologue, (module, _, plan) = _prologue(step, chain, places, run), stage.op
        output, moments, activated = function.run(run, plan, module, prologue, *ending)
        if chain.add is not None:
            places[chain.end].store(activated)
    result.store(output)
    result.moments = moments


def _as_written(step: Step, places: list[Any], run: Run) -> None:
    run.close()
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
