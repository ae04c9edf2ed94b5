"""The node of autograd's graph that a run of the kernels becomes: see src/python/runs.h."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _compat
from ._compat import checkpointing, saved_tensors
from ._core import settings
from ._core.call import Gradients
from ._native.plans import Graph, Run

LEAST_ROOM = 1 << 20  # the bytes of gradients that may always wait in a queue. Tests change it.


def start() -> Run:
    """A saved-tensor hook is given each tensor at once, and may read it. So under one, each call
    stands alone."""
    differentiates = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    return Run(_join, differentiates, checkpointing.may_have_hooks())


def of_one_call() -> Run:
    return Run(_join, True, True)


def needs_graph(leaves: Sequence[Any]) -> bool:
    """Whether autograd would record a call that has these."""
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        for leaf in leaves:
            if leaf is not None and getattr(leaf, "requires_grad", False):
                return True
    return False


class MkldnnBnRun(torch.autograd.Function):
    """Every result of the run is an output, so that its backward can be differentiated."""

    @staticmethod
    def forward(ctx: Any, ran: tuple[Graph, Any, Any], *inputs: Tensor) -> Any:
        ctx.graph, outputs, saved = ran
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @_compat.never_compiled
    def backward(ctx: Any, *given: Tensor | None) -> Gradients:
        watchers, graph = settings.current, ctx.graph
        is_watched = watchers.records is not None or watchers.verifier is not None
        is_plain = not (is_watched or torch.is_grad_enabled()) and _compat.mode() == "eager"
        nodes = None if _compat.runs_every_node() else ctx.next_functions
        is_wanted = None if nodes is None else lambda index: _compat.will_run(nodes[index][0])
        current = (is_plain, _compat.freeing_pass(), is_wanted, LEAST_ROOM)
        try:
            saved = saved_tensors.take(ctx)
        except RuntimeError as error:  # which may be about a call that this pass skips
            if not (unread := graph.unread(is_wanted)):
                raise
            saved = saved_tensors.take_without(ctx, unread, str(error))
        return graph.backward(saved, given, *current)  # type: ignore[no-any-return]


_join = _compat.direct_apply(MkldnnBnRun)
