"""Takes a call down the route that suits its tensors and the mode that torch is in.

A route is a module whose `run(operands, options)` returns the output.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._compat import checkpointing
from .._core import activations, checks, settings
from .._core.call import BATCH, Operands, Options
from .._native.geometry import geometry_of, outline_of
from ..layout import PLAIN_TYPES, BlockedTensor, as_dense, check_kind, like
from . import eager, empty, ops, reference, renorm, shared, standard, subclass

_PLAIN = frozenset((*PLAIN_TYPES, type(None)))


def choose(operands: Operands, options: Options, mode: str) -> Any:
    """The one place that picks a route. It asks nothing of operands that may still be invalid."""
    data = operands.input
    if type(data) not in PLAIN_TYPES:
        check_kind(data, "input")
        data = data.data if isinstance(data, BlockedTensor) else data
    plain = operands.mask is None and options.reduction == BATCH
    in_torch = standard if plain or options.group is not None else reference
    if mode == "exporting" or not data.is_cpu:
        return in_torch
    if mode == "eager" and type(data) not in PLAIN_TYPES and data is operands.input:
        return subclass if plain and subclass.suits(data) else in_torch
    for tensor in operands:
        if tensor is not None and type(tensor) not in PLAIN_TYPES:
            held = tensor.data if isinstance(tensor, BlockedTensor) else tensor
            if isinstance(held, Tensor) and type(held) not in PLAIN_TYPES:
                return in_torch
    if options.group is not None:
        return shared
    if data.numel() == 0:
        return empty
    if mode == "eager" and not _compat.is_legacy_batched(data):
        return eager
    if (
        plain
        and torch.compiler.is_compiling()
        and not (options.training or torch.is_grad_enabled())
    ):
        return standard  # which the compiler can fold into a convolution
    return reference if mode == "transformed" else ops


def _checked(route: Any, operands: Operands, options: Options) -> tuple[Operands, Options]:
    check_kind(operands.input, "input")
    if route is not standard and route is not subclass:  # which leave that to what they call
        operands, options = checks.call(operands, options)
    if options.training and not settings.current.update_statistics:
        operands = operands._replace(running_mean=None, running_var=None, counter=None)
    return operands, options


def can_prepare(operands: Operands, options: Options, mode: str) -> bool:
    """Whether the call can run in two halves, which takes our own kernels and a dense tensor."""
    if mode != "eager" or options.renorm is not None or settings.current.engine == "onednn":
        return False
    outline = outline_of(operands.input) if type(operands.input) is Tensor else None
    return outline is not None and 0 not in outline.shape and _PLAIN.issuperset(map(type, operands))


def prepare(operands: Operands, options: Options) -> eager.PreparedNorm:
    """Does all that a call without a residual does, except write the output.

    `eager.finish` does that.
    """
    if options.group is None:
        return eager.prepare(*_checked(eager, operands, options))
    return shared.prepare(*_checked(shared, operands, options))


def run(operands: Operands, options: Options) -> Any:
    """The output, of the same kind as the input."""
    if options.renorm is not None:
        return renorm.run(operands, options, run)
    route = choose(operands, options, options.mode or checkpointing.mode())
    if route is eager and (output := eager.run_again(operands, options)) is not None:
        return output

    given = operands.input
    operands, options = _checked(route, operands, options)
    if operands.slope is not None and route is not eager and route is not shared:
        plain = options._replace(activation=activations.NONE)
        output = as_dense(run(operands._replace(slope=None), plain))
        return like(given, activations.apply(output, None, options.activation, operands.slope))
    if (route is not eager and route is not shared) or _is_unreadable(given):
        operands = operands._replace(input=as_dense(given))
    if operands.residual is None or route is subclass:
        return like(given, route.run(operands, options))

    residual = _fitted(operands.residual, operands.input)
    if residual is not None:
        return like(given, route.run(operands._replace(residual=residual), options))
    plain = options._replace(activation=activations.NONE)
    output = as_dense(route.run(operands._replace(residual=None, slope=None), plain))
    residual = reference.masked(as_dense(operands.residual), operands.mask)
    return like(given, activations.apply(output, residual, options.activation, operands.slope))


def _is_unreadable(input: Any) -> bool:
    return isinstance(input, Tensor) and input.is_mkldnn and geometry_of(input) is None


def _fitted(residual: Any, input: Any) -> Any:
    """`residual` in the input's kind, shape and dtype, or None if adding it would change either."""
    check_kind(residual, "residual")
    if torch.jit.is_tracing():  # which would freeze the comparisons below
        return None
    if isinstance(input, BlockedTensor):
        alike = isinstance(residual, BlockedTensor) and residual.block == input.block
    else:
        alike = isinstance(residual, Tensor) and residual.layout == input.layout
    same_type = residual.dtype == input.dtype and residual.device == input.device
    if alike and same_type and residual.shape == input.shape:
        return residual
    residual = as_dense(residual, "residual")
    if checks.residual(residual, input) != input.shape:
        return None
    if residual.dim() and torch.promote_types(residual.dtype, input.dtype) != input.dtype:
        return None
    return like(input, residual.to(input.dtype).expand(input.shape))
