"""The arguments of one call, as every route receives them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .activations import DEFAULT_SLOPE


@dataclass(slots=True)
class Call:
    input: Any
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    training: bool
    momentum: float | None  # None: a cumulative average over `counter` batches
    eps: float
    activation: str | None = None
    negative_slope: float = DEFAULT_SLOPE
    residual: Any = None
    counter: Tensor | None = None
    skip_nonfinite: bool = False
    group: Any = None  # the process group to share statistics with
    layer: object = None
    # Of the weight, bias and running statistics, if the kernels can use them as they are.
    addresses: tuple[int, ...] | None = None


class Saved(NamedTuple):
    """The tensors that backward reads."""

    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    mask: Tensor | None


# For the input, weight, bias and residual.
Needs = tuple[bool, ...]
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]
