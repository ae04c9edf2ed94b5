"""What a back end is told about an op, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor

from .._core.call import Gradients, Needs
from .._native.geometry import Geometry
from .._native.stages import Kernels, NativePlan

Sizes = tuple[int, ...]
AS_FAST = "torch's own is at least as fast on this shape"
UNUSUAL = "its input, weight or settings are unusual"


@dataclass(frozen=True)
class StageOp:
    """A call that torch would accept, of an op that slides a window. Sizes go by axis."""

    input: Geometry
    output: Geometry
    weight: Geometry | None  # in float32
    size: Sizes
    stride: Sizes
    padding: Sizes

    @property
    def planar(self) -> tuple[bool, bool]:
        """Whether the input is NCHW, and not channels-last, and whether the output is."""
        return self.input.layout == "contiguous", self.output.layout == "contiguous"

    @property
    def saves_a_copy(self) -> bool:
        """Whether torch's op does not save its input itself, which later code may thus change."""
        return False

    @property
    def needs_prologue(self) -> bool:
        """Whether the input's gradient would lie unlike stock's, unless a norm's comes after it."""
        return False

    def torch_backward(self, dy: Tensor, input: Tensor, weight: Any, needs: Needs) -> Gradients:
        """The gradients of the input, weight and bias, in ops that can be differentiated."""
        raise NotImplementedError


class Gain(IntEnum):
    """When our kernels are faster than torch's op."""

    NONE = 0
    WITH_NORM = 1  # where they also save a pass of a norm layer
    ALONE = 2


class Offer(NamedTuple):
    """A back end is a module whose `offer(op)` returns one of these, or why its kernels cannot run
    the op, or None to pass the op to the next. It knows nothing of norms, autograd or fusion."""

    name: str  # as `explain` shows it
    kernels: Kernels
    gain: Gain


@dataclass(frozen=True)
class StagePlan:
    """The decision that a back end runs an op on inputs of one shape."""

    name: str
    gains_alone: bool
    op: StageOp
    kernels: Kernels
    native: NativePlan
    like_output: Tensor  # has the output's shape and dtype, and one value
