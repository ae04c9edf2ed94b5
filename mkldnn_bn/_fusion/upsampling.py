"""Keeps torch's upsampling off its slow backward, where a decoder joins it to a skip connection.

A concatenation hands each part a slice of its gradient. Given a slice in channels-last, torch's
upsampling goes through NCHW and back, which takes about seven times as long as copying the slice
and going on from there. Its result has the same values and layout either way.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._core.call import Gradients
from ..layout import is_eager_cpu

# The quick backward gives each sample to one thread, and the slow one uses them all.
_MOST_THREADS_PER_SAMPLE = 4


def watch_parts_of(input: Tensor) -> None:
    """If torch has concatenated `input`, each upsampled part will get a dense gradient."""
    node: Any = input.grad_fn
    if type(node).__name__ != "CatBackward0" or input.is_contiguous():
        return
    if torch.get_num_threads() <= _MOST_THREADS_PER_SAMPLE * len(input):
        for part, _ in node.next_functions:
            if type(part).__name__.startswith("Upsample"):
                part.register_prehook(_dense)


def _dense(gradients: Gradients) -> Gradients:
    (gradient,) = gradients
    if gradient is None or not is_eager_cpu(gradient) or gradient.layout != torch.strided:
        return gradients
    return (gradient.contiguous(memory_format=_compat.suggest_memory_format(gradient)),)
