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
    slope: Tensor | None = None  # PReLU's: one, or one per channel


class Options(NamedTuple):
    training: bool
    momentum: float | None  # None: a cumulative average over `counter` batches
    eps: float
    activation: Activation = NONE
    skip_nonfinite: bool = False
    group: Any = None  # the process group to share statistics with
    layer: object = None  # whose call it is, for `explain`
    mode: str | None = None  # `_compat.mode()`, if the caller knows it
    # Only the kernels' routes take the rest.
    moments: Tensor | None = None  # the input's count, means and biased variances, if known
    prepared: Any = None  # what `_norm.prepare` returned for this call
    branch: Any = None  # the same for another call, whose output is the residual


class Saved(NamedTuple):
    """The tensors that the kernels' backward reads."""

    input: Any  # None where a frozen layer can do without
    residual: Tensor | None = None
    relu_bits: Tensor | None = None


# For the input, weight, bias and residual.
Needs = tuple[bool, ...]
Gradients = tuple[Tensor | None, ...]
