"""The route of a layer that shares its statistics: the kernels, with collectives between them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed

from .. import _compat
from .._compat import groups
from .._core import settings
from .._core.activations import NONE
from .._core.call import Gradients, Needs, Operands, Options, Saved
from .._native import plans, stages
from .._native.memory import conform
from . import eager, standard
from .higher_order import Forward

# gloo aborts the process when ranks send messages of different sizes. So a call's first message has
# one size, whatever the call is, and says what it is. It has room for 1024 channels.
_FIRST_VALUES = 2 * 1024 + 2
_DIRECTIONS = ("forward", "backward")


def _share(operands: Operands, options: Options) -> eager.Share:
    if _compat.mode() == "transformed":
        raise standard.cannot_share()
    if settings.current.engine == "onednn":
        raise RuntimeError(
            "engine 'onednn' cannot run this call: it has no backward from synchronised sums. "
            "Use engine 'auto' or 'simd'."
        )
    wants_sums = torch.is_grad_enabled() and operands.input.requires_grad
    return lambda plan: Ranks(plan, options.group, wants_sums)


def run(operands: Operands, options: Options) -> Any:
    return eager.run(operands, options, _share(operands, options))


def prepare(operands: Operands, options: Options) -> eager.PreparedNorm:
    return eager.prepare(operands, options, _share(operands, options))


class Ranks:
    """One call's dealings with the other ranks."""

    def __init__(self, plan: plans.Plan, group: Any, wants_sums: bool) -> None:
        self._geometry = plan.signature.geometry
        self._plan = plan
        self._group = group
        self.shares_sums = wants_sums  # after forward: whether this rank or another wants them

    def _exchange(self, row: Tensor) -> Tensor:
        """Every rank's `row`. All-to-all takes one hop; gloo's all-gather takes one per rank."""
        rows = row.expand(distributed.get_world_size(self._group), -1).contiguous()
        gathered = torch.empty_like(rows)
        groups.all_to_all(gathered, rows, self._group)
        return gathered

    def _gather(self, row: Tensor, direction: str) -> Tensor:
        """The same, once all are known to be making the same call."""
        header = row.new_tensor([_DIRECTIONS.index(direction), self._geometry.shape[1]])
        head, rest = row[:_FIRST_VALUES], row[_FIRST_VALUES:]
        rows = self._exchange(torch.cat([header, head, row.new_zeros(_FIRST_VALUES - len(head))]))
        headers = rows[:, :2].tolist()
        if any(each != headers[0] for each in headers):
            calls = [
                f"{_DIRECTIONS[bool(which)]} with {size:g} channels" for which, size in headers
            ]
            raise RuntimeError(
                "Every rank must call the same SyncBatchNorm layers in the same order, in forward "
                f"and in backward, got {', '.join(calls)}, in the order of the ranks."
            )
        parts = [rows[:, 2 : 2 + len(head)], *([self._exchange(rest)] if len(rest) else [])]
        return torch.cat(parts, dim=1)

    def share_statistics(self, state: plans.NormState, input: Tensor, row: Tensor | None) -> None:
        """`row` has this rank's count and statistics, if they are known."""
        if row is None:
            state.measure(input)
            statistics = plans.table(state, "statistics").flatten()
            row = torch.cat([statistics.new_tensor([state.count]), statistics])
        row = torch.cat([row.detach(), row.new_tensor([self.shares_sums])])
        rows = self._gather(row, "forward")
        state.merge(rows, *rows.shape)
        self.shares_sums = any(rows[:, -1].tolist())

    def share_sums(self, state: plans.NormState) -> None:
        sums = plans.table(state, "sums").view(-1)
        sums.copy_(self._gather(sums, "backward").sum(0))

    @staticmethod
    def check_first_order(grad_output: Tensor) -> None:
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

    def backward(
        self, state: plans.NormState, saved: Saved, grad_output: Tensor | None, needs: Needs
    ) -> Gradients:
        absent = grad_output is None
        if grad_output is None:  # the other ranks still wait for our sums
            grad_output = torch.zeros_like(saved.input)
        self.check_first_order(grad_output)
        arguments = (saved, grad_output, needs)
        if not self.shares_sums:
            return (None,) * 4 if absent else plans.backward(self._plan, state.backward, *arguments)
        # Parameter gradients stay local: DistributedDataParallel averages them.
        local = plans.backward(self._plan, state.backward_to_sums, *arguments)
        self.share_sums(state)
        if absent and not plans.table(state, "sums").any():
            return (None,) * 4
        others = plans.backward(self._plan, state.backward_from_sums, *arguments)
        return tuple(a if b is None else b for a, b in zip(local, others, strict=True))


def stand_in(
    operands: Operands, plan: plans.Plan, state: plans.NormState, ranks: Ranks
) -> tuple[Tensor, Tensor | None]:
    """What a stage takes in place of this prologue's input and moments.

    The layer keeps a node of its own, so its collective comes after the stage's parameters have
    their gradients, as it does on a rank where nothing is fused.
    """
    if not eager.is_differentiated(operands):
        return operands.input, None
    return _join(*operands[:3], (plan, state, ranks))  # type: ignore[no-any-return]


class MkldnnBnSharedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, ran: tuple[Any, ...]
    ) -> tuple[Tensor, Tensor]:
        ctx.call = ran
        ctx.save_for_backward(input)
        ctx.set_materialize_grads(False)
        return input.detach(), stages.moments_spec(input.shape[1]).make()

    @staticmethod
    @_compat.never_compiled
    def backward(ctx: Any, gradient: Tensor | None, row: Tensor | None) -> Gradients:
        """Takes the gradient behind the activation, and this rank's two sums over it."""
        (plan, state, ranks), (input,), needs = ctx.call, ctx.saved_tensors, ctx.needs_input_grad
        if gradient is None or row is None:
            return (*ranks.backward(state, Saved(input), None, (*needs[:3], False))[:3], None)
        signature, state = plan.signature, plans.NormState(plan.native, state)
        plain, centred = plans.table(state, "sums").copy_(row[1:].view(2, -1))
        deviation = (plans.table(state, "statistics")[1] + signature.eps).sqrt()
        parameters = [t.to(signature.vector_dtype, copy=True) for t in (centred / deviation, plain)]
        if ranks.shares_sums:
            ranks.share_sums(state)
        if needs[0]:
            verifier = settings.current.verifier
            behind = None if verifier is None else gradient.clone()
            state.finish_gradient(conform(input, signature.geometry), gradient)
            if verifier is not None:
                bare = Forward(plans.with_activation(plan, NONE), state, Saved(input), None, None)
                verifier.norm_backward(bare, behind, (gradient, None, None, None))
        gradients = zip((gradient, *parameters, None), needs, strict=True)
        return tuple(each if need else None for each, need in gradients)


_join = _compat.direct_apply(MkldnnBnSharedNorm)
