"""Batch renormalisation (Ioffe, 2017): y = weight * (normalised * r + d) + bias.

r and d carry the batch's statistics over to the running ones, and are constants to the gradient. So
this is a plain batch norm whose weight is weight * r, and whose bias is weight * d + bias.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._compat import checkpointing
from .._core import checks, settings
from .._core.call import Operands, Options
from .._native import plans
from .._native.geometry import dense_geometry
from ..layout import PLAIN_TYPES, as_dense, is_dense_cpu
from . import reference, running


def _copy(buffer: Tensor) -> Tensor:
    checkpointing.check_is_no_repeat()
    return buffer.clone()


# The compiler would compute r and d again in backward, from buffers that have since been updated.
# It cannot see into this copy, and so keeps it, unless a checkpoint tells it not to.
_library = torch.library.Library("mkldnn_bn", "FRAGMENT")
_library.define("snapshot(Tensor buffer) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
_library.impl("snapshot", _copy, "CompositeExplicitAutograd")
torch.library.register_fake("mkldnn_bn::snapshot", torch.empty_like, lib=_library)
_snapshot = torch.ops.mkldnn_bn.snapshot.default


def run(operands: Operands, options: Options, plain: Callable[[Operands, Options], Any]) -> Any:
    limits, options = options.renorm, options._replace(renorm=None)
    if limits is None or 0 in operands.input.shape:
        return plain(operands, options)
    operands, options = checks.call(operands, options)
    if operands.running_mean is None:
        raise ValueError("renorm needs running statistics, got track_running_stats=False.")
    statistics = _measure(operands, options)
    r, d = checkpointing.remembered(
        partial(_corrections, operands, options.eps, statistics, limits)
    )
    weight, bias = (r, d) if operands.weight is None else (operands.weight * r, operands.weight * d)
    bias = bias if operands.bias is None else bias + operands.bias
    dtype = torch.promote_types(operands.input.dtype, torch.float32)
    corrected = operands._replace(
        weight=weight.to(dtype),
        bias=bias.to(dtype),
        running_mean=None,
        running_var=None,
        counter=None,
    )
    moments = torch.cat([statistics.new_zeros(1), statistics.flatten()])
    output = plain(corrected, options._replace(moments=moments))
    if settings.current.update_statistics:
        running.store(running.updates(operands, options, statistics))
    return output


def _measure(operands: Operands, options: Options) -> Tensor:
    """The batch's mean and biased variance, in float64."""
    if options.moments is not None:
        return options.moments.detach()[1:].view(2, -1)
    input = as_dense(operands.input).detach()
    bare, plain = Operands(input, mask=operands.mask), Options(True, None, options.eps)
    if _compat.mode() != "eager" or type(input) not in PLAIN_TYPES or not is_dense_cpu(input):
        return reference.Formula(bare, plain).statistics()
    geometry = dense_geometry(input.shape, input.stride(), input.dtype)
    state = plans.prepare(plans.plan_for(bare, plain, geometry, "simd"), bare, plain, None)
    return plans.table(state, "statistics")


def _corrections(
    operands: Operands, eps: float, statistics: Tensor, limits: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    assert operands.running_mean is not None
    assert operands.running_var is not None
    (mean, var), (r_max, d_max) = statistics, limits
    old = [operands.running_mean, operands.running_var]
    old_mean, old_var = map(_snapshot, old) if _compat.mode() == "intercepted" else old
    deviation = (old_var.double() + eps).sqrt()
    r = ((var + eps).sqrt() / deviation).clamp(1 / r_max, r_max)
    return r, ((mean - old_mean) / deviation).clamp(-d_max, d_max)
