"""A call, as every route receives it: operands and options. Neither changes once it is made."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from .activations import NONE, Activation


class Operands(NamedTuple):
    input: Any  # a dense, blocked or `to_mkldnn()` tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Any = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    counter: Tensor | None = None


class Options(NamedTuple):
    training: bool
    momentum: float | None  # None: a cumulative average over `counter` batches
    eps: float
    activation: Activation = NONE
    skip_nonfinite: bool = False
    group: Any = None  # the process group to share statistics with
    layer: object = None  # whose call it is, for `explain`


class Saved(NamedTuple):
    """The tensors that the kernels' backward reads."""

    input: Tensor
    residual: Tensor | None = None
    mask: Tensor | None = None


# For the input, weight, bias and residual.
Needs = tuple[bool, ...]
Gradients = tuple[Tensor | None, ...]
