"""A call, as every route receives it: operands and options. Neither changes once it is made."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from .activations import NONE, Activation


class Reduction(NamedTuple):
    """Which values share their statistics. By default, all of one channel's do."""

    samples: int = 0  # in a segment of the batch. A remainder joins the last, and 0 is the whole.
    channels: int = 1  # in a group
    averaged: bool = False  # running statistics take the segments' mean, and not each in turn

    def sizes(self, batch: int) -> list[int]:
        """Of the segments."""
        others = max(batch // self.samples - 1, 0) if self.samples else 0
        return [self.samples] * others + [batch - others * self.samples]


BATCH = Reduction()
INSTANCE = Reduction(1, averaged=True)


class Operands(NamedTuple):
    input: Any  # a dense, blocked or `to_mkldnn()` tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Any = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    counter: Tensor | None = None
    slope: Tensor | None = None  # PReLU's: one, or one per channel
    mask: Tensor | None = None  # true at the positions that count


class Options(NamedTuple):
    training: bool
    momentum: float | None  # None: a cumulative average over `counter` batches
    eps: float
    activation: Activation = NONE
    skip_nonfinite: bool = False
    group: Any = None  # the process group to share statistics with
    layer: object = None  # whose call it is, for `explain`
    mode: str | None = None  # `_compat.mode()`, if the caller knows it
    # The input's count, means and biased variances, if known. Only the kernels' routes take them.
    moments: Tensor | None = None
    reduction: Reduction = BATCH
    renorm: tuple[float, float] | None = None  # r_max and d_max


class Saved(NamedTuple):
    """The tensors that the kernels' backward reads."""

    input: Any  # None where a frozen layer can do without
    residual: Tensor | None = None
    relu_bits: Tensor | None = None


# The moments that a layer wants of the stage before it.
NO_MOMENTS, OF_BATCH, OF_SAMPLES = range(3)
# For the input, weight, bias and residual.
Needs = tuple[bool, ...]
Gradients = tuple[Tensor | None, ...]
