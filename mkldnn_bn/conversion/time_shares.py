"""Each kind of op's share of the time of a step."""

from __future__ import annotations

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat, process
from .._compat import profiling
from .._compat.profiling import Event
from .._core import settings
from .._native import stages
from . import trial

_QUICK_SECONDS = 1.0  # a quicker step is repeated, since its first run is mostly set-up
TORCHS_CONVOLUTIONS = "torch's convolutions"
PYTHON = "Python and autograd"
_FIRST_OPERANDS = {"aten::convolution": 0, "aten::convolution_backward": 1}
_OTHER = "torch's other ops"
# The first pattern that matches the name of a profiler's event gives its kind.
_KINDS = {
    "mkldnn_bn::winograd": "our Winograd convolutions",
    "mkldnn_bn::pointwise": "our pointwise convolutions",
    "mkldnn_bn::direct": "our direct convolutions",
    "mkldnn_bn::depthwise": "our depthwise convolutions",
    "mkldnn_bn::pooling": "our pools",
    "mkldnn_bn::bernoulli": "our dropout masks",
    "mkldnn_bn::": "our norm layers' own passes",
    "aten::.*conv(olution|[123]d|_)": TORCHS_CONVOLUTIONS,
    "aten::(.*mm$|.*linear$|matmul|.*attention)": "torch's matrix products",
    "aten::.*(batch|group|layer|instance)_norm": "torch's norms",
    "aten::.*pool": "torch's pools",
    "aten::(copy_|cat$)": "torch's copies and concatenations",
    "aten::": _OTHER,
}


class Shares(NamedTuple):
    """Of a step's time."""

    kinds: dict[str, float]  # the largest first
    enabled: float  # on our kernels, under one of torch's ops
    # By whether they are ours, and by the shapes of their input and weight.
    convolutions: dict[bool, dict[tuple[tuple[int, ...], tuple[int, ...]], float]]


def measure(model: nn.Module, inputs: tuple[Any, Any]) -> Shares | None:
    """A step has a backward pass if the caller's mode has gradients. None if it cannot be timed."""
    if _compat.profiler._is_profiler_enabled:  # a second one would end the caller's
        return None
    try:
        if torch.is_grad_enabled() and _backward_may_crash(model, inputs):
            return None
        events, ours, seconds = _profiled_step(model, inputs)
        if seconds < _QUICK_SECONDS:
            events, ours, seconds = _profiled_step(model, inputs)
    except Exception:  # forward has run, but the model's code may refuse gradients in any way
        return None
    spent: defaultdict[str, float] = defaultdict(float)
    torchs: stages.Seconds = defaultdict(float)
    enabled = 0.0
    for op in _outermost(events):
        kinds = [(_kind(each.name), each) for each in op]
        # Around our kernel there is only the way to it. Inside one of torch's, a copy or a product
        # counts towards that.
        if own := [(kind, each) for kind, each in kinds if kind.startswith("our")]:
            for kind, event in _without_inner(own):
                spent[kind] += event.seconds
                enabled += event.seconds * op[0].name.startswith("aten::")
            continue
        kind = next((kind for kind, _ in kinds if kind != _OTHER), _OTHER)
        spent[kind] += op[0].seconds
        if kind == TORCHS_CONVOLUTIONS and (shapes := _shapes(op)):
            torchs[shapes] += op[0].seconds
    spent[PYTHON] = max(seconds - sum(spent.values()), 0)
    total = sum(spent.values())
    return Shares(
        {kind: spent[kind] / total for kind in sorted(spent, key=lambda kind: -spent[kind])},
        enabled / total,
        {
            each is ours: {key: time / total for key, time in each.items()}
            for each in (ours, torchs)
        },
    )


def _outermost(events: list[Event]) -> list[list[Event]]:
    """Each op that lies in no other, followed by those inside it."""
    ops: list[list[Event]] = []
    for event in events:
        if not event.name.startswith(("aten::", "mkldnn_bn::")):
            continue
        if ops and ops[-1][0].holds(event):
            ops[-1].append(event)
        else:
            ops.append([event])
    return ops


def _without_inner(events: list[tuple[str, Event]]) -> Iterator[tuple[str, Event]]:
    outer = None
    for kind, event in events:
        if outer is None or not outer.holds(event):
            yield kind, (outer := event)


def _shapes(op: list[Event]) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Of a convolution's input and weight."""
    for event in op:
        if (first := _FIRST_OPERANDS.get(event.name)) is not None:
            shapes = event.shapes()
            return tuple(shapes[first]), tuple(shapes[first + 1])
    return None


@cache
def _kind(name: str) -> str:
    return next(kind for pattern, kind in _KINDS.items() if re.match(pattern, name))


def _backward_may_crash(model: nn.Module, inputs: tuple[Any, Any]) -> bool:
    """Whether this thread's forward gives torch a convolution on which it can."""
    with (
        trial.alone(model, inputs) as (args, kwargs),
        process.convolutions_recorded(),
        settings.recording() as records,
    ):
        model(*args, **kwargs)
    return any(record.is_unsafe for record in records)


def _profiled_step(
    model: nn.Module, inputs: tuple[Any, Any]
) -> tuple[list[Event], stages.Seconds, float]:
    with trial.alone(model, inputs) as (args, kwargs):
        given = [
            each for each in _compat.pytree.tree_leaves((args, kwargs)) if type(each) is Tensor
        ]
        leaves = [each for each in (*model.parameters(), *given) if each.requires_grad]
        with (
            process.convolutions_whole(),
            profiling.profile(record_shapes=True) as profile,
            stages.timing() as ours,
        ):
            start = time.perf_counter()
            outputs = [x for x in trial.tensors_in(model(*args, **kwargs)) if x.requires_grad]
            if outputs and leaves:
                gradients = [torch.ones_like(each) for each in outputs]
                torch.autograd.grad(outputs, leaves, gradients, allow_unused=True)
            seconds = time.perf_counter() - start
    return profiling.events_of(profile), ours, seconds
