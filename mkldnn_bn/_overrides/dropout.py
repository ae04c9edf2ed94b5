"""Says which calls of `bernoulli_` run on our kernel, which draws torch's own numbers."""

from __future__ import annotations

import math
import sys

import torch
from torch import Tensor

from .. import _compat
from .._core import checks, settings
from .._native import gates
from .._native.geometry import dtype_name
from .override import Outcome, Override

_DTYPES = (
    *checks.DTYPES,
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
)
_LEAST_VALUES = 64  # which pay for copying the generator's state


def _fills_its_memory(tensor: Tensor) -> bool:
    """Without `permute`, which a tensor with names refuses."""
    axes = sorted((s, n) for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)
    return all(stride == math.prod(n for _, n in axes[:i]) for i, (stride, _) in enumerate(axes))


def _route(mask: Tensor | None, *_: object) -> gates.Route | None:
    if mask is None or mask.dtype not in _DTYPES or mask.numel() < _LEAST_VALUES:
        return None
    if not _fills_its_memory(mask):
        return None
    one = torch.ones(1, dtype=mask.dtype, device="cpu").view(torch.uint8).tolist()
    bits = int.from_bytes(bytes(one), sys.byteorder)
    return gates.bernoulli_route(mask.shape, mask.stride(), dtype_name(mask.dtype), bits)


def _watch(outcome: Outcome | None, mask: Tensor, *_: object) -> None:
    if outcome is not None and (records := settings.current.records) is not None:
        place = ("forward", "bernoulli", "dense", tuple(mask.shape))
        records.append(settings.Record(*place, None, False, None, settings.MASK))


OVERRIDES = (_BERNOULLI,) = (Override("aten::bernoulli_.float", "Txg", _route, _watch),)


def check() -> None:
    """Raises RuntimeError unless this torch draws as our kernel does. One may draw through MKL."""

    def draw(ours: bool, generator: torch.Generator, count: int) -> tuple[list[float], list[int]]:
        _BERNOULLI.gate.serve(ours)
        mask = torch.empty(count, device="cpu").bernoulli_(0.7, generator=generator)
        return mask.tolist(), generator.get_state().tolist()

    gates.use_generator()
    _BERNOULLI.gate.install(_BERNOULLI.op)
    with _compat.unobserved(), settings.recording():
        ours, torchs = (torch.Generator("cpu").manual_seed(0) for _ in range(2))
        # No op here may start OpenMP's threads, or a child that the program forks would hang.
        for count in (100, 3000, 100_000):
            if draw(True, ours, count) != draw(False, torchs, count):
                raise RuntimeError("torch draws its masks in another way than the one we know")
