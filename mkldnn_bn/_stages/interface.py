"""What a back end is told about an op, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from .._core.call import Gradients, Needs
from .._native.geometry import Geometry
from .._native.stages import Kernels, NativePlan

Sizes = tuple[int, ...]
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

    def torch_backward(self, dy: Tensor, input: Tensor, weight: Any, needs: Needs) -> Gradients:
        """The gradients of the input, weight and bias, in ops that can be differentiated."""
        raise NotImplementedError


class Backend(Protocol):
    """A module of this package. A back end knows nothing of norms, autograd or fusion."""

    NAME: str  # as `explain` shows it
    KIND: type[Any]  # the subclass of `StageOp` that its functions take
    GAINS_ALONE: bool  # whether it beats torch's op even where it saves no pass of a norm

    def claims(self, op: Any) -> bool:
        """Whether the op is its business. No two back ends claim the same one."""

    def unsupported(self, op: Any) -> str | None:
        """Why its kernels cannot run an op that it claims, or None if they can."""

    def is_profitable(self, op: Any) -> bool:
        """Whether they are faster than torch's op and the passes that they save."""

    def kernels(self, op: Any) -> Kernels:
        """Forward and backward."""


@dataclass(frozen=True)
class Plan:
    """The decision that a back end runs an op on inputs of one shape."""

    backend: Backend
    op: StageOp
    native: NativePlan
    like_output: Tensor  # has the output's shape and dtype, and one value
