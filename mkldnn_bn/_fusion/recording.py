"""Makes the node for each kind of op: what the planner must know of it, and its result's shape.

An op gets a node only if that shape is certain and something could fuse. Otherwise these return
None, or the reason, and the op runs at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .. import _norm
from .._core.activations import NONE
from .._core.call import NO_MOMENTS
from .._native.geometry import (
    Outline,
    dense_geometry,
    has_ambiguous_layout,
    hollow,
    lies_in,
    memory_format_of,
    outline_of,
)
from .._norm import small_samples
from .._stages import planning
from .._stages.interface import UNUSUAL, StagePlan
from ..layout import is_dense_cpu
from ..modules import Norm
from . import planner, reasons
from .concatenation import Concatenation
from .nodes import Node, NormCall, StageCall
from .ops import OpInfo
from .stock_norms import GroupNorm, InstanceNorm
from .surroundings import Surroundings

Function = Callable[..., Any]


def norm_call(layer: Norm, input: Any, surroundings: Surroundings) -> NormCall:
    return NormCall(layer, *layer._call(input), type(layer) is InstanceNorm, surroundings.mode)


def norm(call: NormCall, source: Node) -> Node:
    layer, operands, options, is_planar, mode = call
    input, is_differentiated = operands.input, torch.is_grad_enabled()
    splits, communicates = _norm.can_prepare(operands, options, mode), layer._communicates()
    measures = layer._wanted_moments()
    # A stage has constants for each sample, or for all of them.
    can_be_prologue = splits and options.reduction.samples <= 1
    transposes = can_be_prologue and is_planar and not input.is_contiguous()
    facts = planner.Norm(
        splits=splits,
        can_be_prologue=can_be_prologue,
        # With fixed statistics, its own pass need save only a bit for each value.
        takes_residual=not is_planar and (options.training or not is_differentiated),
        has_activation=options.activation != NONE,
        saves_input=not is_differentiated
        or torch.compiler.is_compiling()  # whose graph keeps what it needs
        or layer._keeps_input(operands),
        measures=measures,
        reads_parts=(measures != NO_MOMENTS or not options.training)
        and not (is_planar or communicates),
        transposes=transposes and mode == "eager" and planning.plan_copy(input, True) is not None,
        communicates=communicates,
        is_slow_alone=splits and type(layer) is GroupNorm and _has_short_channels(input),
    )
    return Node(facts, (source,), input, None, layer, call)


def _has_short_channels(input: Tensor) -> bool:
    return not small_samples.gains_alone(dense_geometry(input.shape, input.stride(), input.dtype))


def is_bare_norm(node: Node) -> bool:
    return node.facts.kind == "norm" and not node.facts.has_activation


def activation(source: Node, op: OpInfo, function: Function) -> Node | str:
    name, slope = op.activation
    kind = source.facts.kind
    if not (is_bare_norm(source) or kind == "add" or (kind == "stage" and op.slope is None)):
        return ""
    if kind == "stage" and source.facts.has_ambiguous_layout and not op.in_place:
        return ""  # its result's strides depend on the op, so it must run first
    if op.slope is not None and not _takes_slope(source.like, op.slope):
        return reasons.UNFIT_SLOPE
    is_invertible = name == "relu" or (name == "leaky_relu" and 1e-6 <= slope <= 1)
    facts = planner.Activation(name == "relu", is_invertible, op.slope is not None)
    return Node(facts, (source,), source.like, op, function, source.norm, op.in_place)


def _takes_slope(input: Any, slope: Tensor) -> bool:
    """PReLU must accept the input, and keep its dtype."""
    cast = torch.is_autocast_enabled("cpu") and input.dtype != torch.float64
    dtype = torch.get_autocast_dtype("cpu") if cast else slope.dtype
    fits = slope.dim() < 2 and slope.numel() in (1, input.shape[1])
    return fits and type(input) is Tensor and not input.is_mkldnn and input.dtype == dtype


def add(left: Node, right: Node, function: Function, in_place: bool) -> Node | str:
    """The sum must have the shape, dtype and strides of a norm's output."""
    if not (is_bare_norm(left) or is_bare_norm(right)):
        return reasons.goes_to("a second sum")
    first, second = left.like, right.like
    if not type(first) is type(second) is Tensor:
        return reasons.misfit("type")
    if first.shape != second.shape:
        return reasons.misfit("shape")
    if (first.dtype, first.device) != (second.dtype, second.device):
        return reasons.misfit("dtype" if first.dtype != second.dtype else "device")
    if first.layout != second.layout:
        return reasons.misfit("layout")
    layer, term = (left, right) if is_bare_norm(left) else (right, left)
    alike = first.layout != torch.strided or _lies_as(term, _format_of(layer))
    if not alike and layer is right:  # the first term decides the strides
        return reasons.misfit("layout")
    may_decide = term.norm is None and (not alike or (in_place and term is left))
    if may_decide and has_ambiguous_layout(term.like):
        return reasons.misfit("layout")
    joins = is_bare_norm(term) and _can_join(layer, term)
    facts = planner.Add(alike, joins)
    return Node(facts, (left, right), layer.like, None, function, layer.norm, in_place)


def _format_of(node: Any) -> torch.memory_format:
    return torch.contiguous_format if node.norm.is_planar else memory_format_of(node.like)


def _lies_as(node: Node, memory_format: torch.memory_format) -> bool:
    if node.norm is not None and not node.like.is_contiguous():
        return _format_of(node) == memory_format
    return lies_in(node.like, memory_format)


def _can_join(*norms: Any) -> bool:
    first, second = (each.norm.options.reduction.samples for each in norms)
    return first == second and all(each.facts.splits for each in norms)


def is_plain_chain(node: Node) -> bool:
    """Whether it is a norm with at most an activation, which a stage could apply."""
    first = node.inputs[0] if node.facts.kind == "activation" else node
    return first.facts.kind == "norm" and bool(first.facts.can_be_prologue)


def gate(left: Node, right: Node, function: Function) -> Node | None:
    """The factor must have one value for each sample and channel."""
    value, factor = (left, right) if right.tensor is not None else (right, left)
    if value.norm is None or not is_plain_chain(value) or not is_dense_cpu(factor.tensor):
        return None
    shape, given = value.like.shape, factor.tensor
    if given.shape != (*shape[:2], *[1] * (len(shape) - 2)) or given.dtype != value.like.dtype:
        return None
    if not given.is_contiguous() or not planning.plan_copy(value.like, value.norm.is_planar):
        return None
    return Node(planner.GATE, (left, right), value.like, factor, function, value.norm)


def stage(source: Node, module: nn.Module, function: Function, autocast: Any) -> Node | str:
    if type(source.like) is not Tensor or (input := outline_of(source.like)) is None:
        return reasons.NOT_DENSE
    reader, norm = planning.READERS[type(module)], source.norm
    if type(settings := reader.settings_of(module)) is str:
        return settings
    try:
        found = plan_stage(reader, input, norm and norm.is_planar, autocast, *settings)
    except TypeError:  # a setting was replaced with a list, or a number
        return UNUSUAL
    if isinstance(found, str):
        return found
    facts, like, alone, after_norm = found
    return Node(facts, (source,), like, StageCall(module, alone, after_norm), function)


@lru_cache(maxsize=4096, typed=True)
def plan_stage(
    reader: ModuleType, input: Outline, is_planar: bool | None, *settings: object
) -> tuple[planner.Stage, Tensor, StagePlan | None, StagePlan | None] | str:
    """`is_planar` is that of the norm that makes the input, and None if none does."""
    shape, strides, dtype = input.shape, input.strides, input.dtype
    if is_planar is not None:
        geometry = dense_geometry(shape, strides, dtype)
        strides = geometry.strides
    alone = after_norm = planning.decide(reader, shape, strides, bool(is_planar), dtype, *settings)
    if is_planar:
        strides = geometry.contiguous().strides
        alone = planning.decide(reader, shape, strides, False, dtype, *settings)
    plans = [each if type(each) is StagePlan else None for each in (alone, after_norm)]
    if (plan := plans[0] or plans[1]) is None:
        return str(after_norm)
    runs_alone = plans[0] is not None and not plan.op.needs_prologue
    facts = planner.Stage(
        takes_prologue=plans[1] is not None,
        takes_residual=not is_planar and plan.kernels.takes_residual,
        takes_epilogue=plan.op.weight is not None,
        gains_with_norm=runs_alone,
        gains_alone=runs_alone and plan.gains_alone,
        squeezes=plan.op.weight is None and math.prod(plan.op.output.shape[2:]) == 1,
        has_ambiguous_layout=has_ambiguous_layout(plan.like_output),
        weight_mib=0 if plan.op.weight is None else 4 * math.prod(plan.op.weight.shape) >> 20,
    )
    return facts, plan.like_output, plans[0], plans[1]


def cat(whole: Concatenation) -> Node:
    return Node(planner.CAT, (), hollow(whole.layout.whole), whole, whole.build)
