"""What `explain` says of each convolution: who ran it, why, and how long it took."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from .. import _compat
from .._fusion import ops
from .._stages import convolution, planning
from .._stages.interface import AS_FAST, LEFT, StagePlan
from .report import ConvolutionRow
from .time_shares import Shares

_ENABLE_WOULD = "enable() would run it"
_UNSAFE = f"torch can crash or be wrong on it, and {_ENABLE_WOULD}"
CLASSES: tuple[type[nn.Module], ...] = tuple(convolution.RANKS)


class Call(NamedTuple):
    """A call of a module, as a hook saw it."""

    shape: tuple[int, ...]
    cls: type  # of the input
    layout: str
    engine: str  # of the first kernel that ran inside it
    plan: StagePlan | str  # of a convolution: the one that `enable()` has, or why it has none

    @property
    def alone(self) -> str:
        """Why `enable()` would not run it on our kernels. Empty if it would."""
        if isinstance(self.plan, str):
            return self.plan
        return "" if self.plan.passes.forward else AS_FAST


def plan_alone(module: Any, x: Tensor) -> StagePlan | str:
    window = (module.stride, module.padding, module.dilation)
    geometry = (*window, module.transposed, module.output_padding, module.groups)
    x, weight = x if x.dim() == module.weight.dim() else x[None], module.weight
    if (cast := _compat.autocast_dtype()) is not None and x.dtype != torch.float64:
        x, weight = x.to(cast), weight.to(cast)
    return planning.plan_convolution(x, weight, None, geometry)


def row(name: str, stage: str | None, call: Call | None, why: str) -> ConvolutionRow:
    """`stage` is the back end that ran it fused, and `why` says what kept it from that."""
    if stage is not None or (call is not None and call.engine != LEFT):
        found = ConvolutionRow(name, stage or call.engine, "")  # type: ignore[union-attr]
        found.route = "fused" if stage else "enable"
    elif call is None:
        found = ConvolutionRow(name, LEFT, "it was not called")
    else:
        is_unsafe = isinstance(call.plan, StagePlan) and call.plan.op.breaks_torch
        remedy = _UNSAFE if is_unsafe else call.alone or _ENABLE_WOULD
        found = ConvolutionRow(name, LEFT, why if why == remedy else f"{why}; {remedy}")
        found.is_unsafe = is_unsafe
    found.shape = call.shape if call else None
    return found


def unfused_reason(module: nn.Module) -> str | None:
    """What about the module itself keeps fused code from running it."""
    if is_parametrized(module):
        return "it is parametrised"
    if type(module) not in CLASSES:
        return f"{type(module).__name__} is a subclass"
    if _compat.has_hooks(module) or ops.describer(type(module)) is None:
        return "it has a hook, or is patched"
    return None


def add_shares(rows: Iterable[ConvolutionRow], model: nn.Module, shares: Shares) -> None:
    """The profiler knows calls by their shapes, so like calls share their time evenly."""
    keys, timed = [], [*shares.convolutions[True], *shares.convolutions[False]]
    for each in rows:
        weight = tuple(model.get_submodule(each.name).weight.shape)  # type: ignore[arg-type]
        if each.shape and (alike := [key for key in timed if key[1] == weight]):
            # A module may pad its input before the op sees it.
            size = math.prod(each.shape)
            keys.append((each, min(alike, key=lambda key: abs(math.prod(key[0]) - size))))
    counts = Counter((each.engine != LEFT, key) for each, key in keys)
    for each, key in keys:
        ours = each.engine != LEFT
        # Under `enable()`, backward may go to the other side.
        other = 0 if counts[not ours, key] else shares.convolutions[not ours].get(key, 0)
        each.share = (shares.convolutions[ours].get(key, 0) + other) / counts[ours, key]
        each.is_split = other > 0
