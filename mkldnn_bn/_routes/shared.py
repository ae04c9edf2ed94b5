"""The route of a layer that shares its statistics: the kernels, with collectives between them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed

from .. import _compat
from .._core import checks, settings
from .._core.call import Gradients, Needs, Operands, Options, Saved
from .._native import plans
from . import eager, standard


def run(operands: Operands, options: Options) -> Any:
    if _compat.mode() == "transformed":
        raise standard.cannot_share()
    if settings.current.engine == "onednn":
        raise RuntimeError(
            "engine 'onednn' cannot run this call: it has no backward from synchronised sums. "
            "Use engine 'auto' or 'simd'."
        )
    wants_sums = torch.is_grad_enabled() and operands.input.requires_grad
    return eager.run(operands, options, lambda plan: Ranks(plan, options.group, wants_sums))


class Ranks:
    """One call's dealings with the other ranks."""

    def __init__(self, plan: plans.Plan, group: Any, wants_sums: bool) -> None:
        self._plan = plan
        self._group = group
        self._shares_sums = wants_sums  # after forward: whether this rank or another wants them

    def _gather(self, row: Tensor) -> Tensor:
        """Every rank's `row`. All-to-all takes one hop; gloo's all-gather takes one per rank."""
        rows = row.expand(distributed.get_world_size(self._group), -1).contiguous()
        gathered = torch.empty_like(rows)
        distributed.all_to_all_single(gathered, rows, group=self._group)
        return gathered

    def share_statistics(self, input: Tensor) -> plans.Step:
        step = plans.Step(self._plan.native)
        step.measure(input)
        statistics = plans.table(step, "statistics").flatten()
        count, wish = statistics.new_tensor([[step.count], [self._shares_sums]])
        rows = self._gather(torch.cat([count, statistics, wish]))
        step.merge(rows, *rows.shape)
        self._shares_sums = any(rows[:, -1].tolist())
        checks.batch_size(int(step.count), self._plan.signature.geometry.shape)
        return step

    def backward(
        self, step: plans.Step, saved: Saved, grad_output: Tensor | None, needs: Needs
    ) -> Gradients:
        if grad_output is None:
            grad_output = torch.zeros_like(saved.input)
        if (
            torch.is_grad_enabled()
            or _compat.mode() == "transformed"
            or _compat.is_legacy_batched(grad_output)
        ):
            raise NotImplementedError(
                "SyncBatchNorm has first derivatives only: create_graph=True, forward mode and "
                "batched gradients are not supported while it shares statistics. Use an "
                "ordinary layer for these."
            )
        arguments = (saved, grad_output, needs)
        if not self._shares_sums:
            return plans.backward(self._plan, step.backward, *arguments)
        # Parameter gradients stay local: DistributedDataParallel averages them.
        local = plans.backward(self._plan, step.backward_to_sums, *arguments)
        sums = plans.table(step, "sums").view(-1)
        sums.copy_(self._gather(sums).sum(0))
        others = plans.backward(self._plan, step.backward_from_sums, *arguments)
        return tuple(a if b is None else b for a, b in zip(local, others, strict=True))
