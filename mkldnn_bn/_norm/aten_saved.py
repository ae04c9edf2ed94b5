"""The way from forward to backward under torch's own ops, for batch and group norm alike.

torch saves the mean and the inverse deviation in the parameters' dtype. That rounding costs 7e-3 of
the weight's gradient at a mean of 1000, so the exact statistics travel with the saved mean.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .._core import settings
from .._core.call import Gradients, Saved
from .._native import plans
from .._native.plans import NormState, Plan
from .higher_order import Forward


class _Forward(NamedTuple):
    plan: Plan
    state: NormState


def statistics(plan: Plan, state: NormState) -> tuple[Tensor, Tensor]:
    """What torch's op returns for its backward."""
    mean, invstd = state.saved(plan.saved)
    mean.untyped_storage().mkldnn_bn_forward = _Forward(plan, state)  # type: ignore[attr-defined]
    return mean, invstd


def state_of(plan: Plan, mean: Tensor, invstd: Tensor, weight: Tensor | None) -> NormState | None:
    """None if torch's kernel ran forward, or if these tensors have been copied or changed since."""
    if (forward := getattr(mean.untyped_storage(), "mkldnn_bn_forward", None)) is None:
        return None
    first, state = forward
    # Group norm's backward is not told eps.
    is_alike = first is plan or first.signature._replace(eps=plan.signature.eps) == plan.signature
    return state if is_alike and state.agrees(plan.saved, mean, invstd, weight) else None


def backward(
    plan: Plan,
    state: NormState,
    input: Tensor,
    weight: Tensor | None,
    grad_output: Tensor,
    needs: Sequence[bool],
) -> Gradients:
    arguments = (Saved(input), grad_output, (*needs, False))
    gradients: Gradients = state.backward(*arguments, None) or plans.backward(
        plan, state.backward, *arguments
    )
    plan.record("backward", state, False)
    if (verifier := settings.current.verifier) is not None:
        verifier.norm_backward(
            Forward(plan, state, Saved(input), weight, None), grad_output, gradients
        )
    return gradients[:3]
