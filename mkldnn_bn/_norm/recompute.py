"""`save_memory`: a layer's output is not kept for its reader's backward, but written again."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._compat import checkpointing
from .._core import settings
from .._core.call import Operands
from .._native import plans
from .._runs import MkldnnBnRun
from ..layout import is_eager_cpu

Rebuild = Callable[[], Tensor]
# What a convolution, a pool and a linear layer call the input that they save.
_SAVED_NAMES = ("_raw_saved_input", "_raw_saved_self", "_raw_saved_mat1")


def rebuilder(output: Any, operands: Operands) -> Rebuild | None:
    """For the output of a call without a residual, if its node keeps all that this takes."""
    # Saved-tensor hooks, a checkpoint's among them, decide for themselves what is kept.
    if not is_eager_cpu(output) or output.is_mkldnn or checkpointing.may_have_hooks():
        return None
    node: Any = output.grad_fn
    if getattr(node, "_forward_cls", None) is not MkldnnBnRun:
        return None
    plan, state, *_ = node.graph.calls[-1]
    keeps_input = any(each is operands.input for each in node.saved_tensors)
    if state.engine != "simd" or not keeps_input or not output.numel():
        return None
    input = operands.input.detach()
    version = input._version

    def rebuild() -> Tensor:
        if input._version != version:
            raise RuntimeError(
                "The input of a batch-norm layer is needed for gradient computation, and has been "
                "modified by an inplace operation."
            )
        with _compat.outside_transforms(), torch.profiler.record_function("mkldnn_bn::rebuild"):
            output = plans.finish(plan, Operands(input), state, False)[0]
        if (verifier := settings.current.verifier) is not None:
            verifier.norm_forward(plan, state, Operands(input), output, None, None)
        return output

    return rebuild


def forget(result: Any, input: Tensor, rebuild: Rebuild) -> None:
    """Has the op that made `result` drop `input`, which nothing else refers to."""
    place = (input.data_ptr(), input.shape, input.stride(), input.dtype)

    def pack(saved: Tensor) -> Rebuild:  # autocast, for one, saves a copy
        same = (saved.data_ptr(), saved.shape, saved.stride(), saved.dtype) == place
        return rebuild if same else saved.detach().detach

    node = (result[0] if isinstance(result, tuple) else result).grad_fn  # a pool's, with indices
    named = [getattr(node, name) for name in _SAVED_NAMES if hasattr(node, name)]
    for saved in named or getattr(node, "_raw_saved_tensors", ())[:1]:  # a run's
        with suppress(RuntimeError):  # it saved nothing, since no gradient needs it
            saved.register_hooks(pack, lambda get: get())
