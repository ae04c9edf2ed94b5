"""What a back end is told about a convolution, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from .._native.geometry import Geometry
from .._native.stages import Kernels, NativePlan


@dataclass(frozen=True)
class StageOp:
    """A call that torch would accept, with zero padding. Each tuple has an entry per axis."""

    input: Geometry
    output: Geometry
    weight: Geometry  # in float32
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def size(self) -> tuple[int, ...]:
        """The filter's."""
        return self.weight.shape[2:]

    @property
    def planar(self) -> bool:
        """Whether the input and the output are NCHW, and not channels-last."""
        return self.input.layout == "contiguous"


class Backend(Protocol):
    """A module of this package. A back end knows nothing of norms, autograd or fusion."""

    NAME: str  # as `explain` shows it
    GAINS_ALONE: bool  # whether it beats torch's op even where it saves no pass of a norm

    def claims(self, op: StageOp) -> bool:
        """Whether the convolution is of its kind. No two back ends claim the same one."""

    def unsupported(self, op: StageOp) -> str | None:
        """Why its kernels cannot run a convolution that it claims, or None if they can."""

    def is_profitable(self, op: StageOp) -> bool:
        """Whether they are faster than torch's op and the passes that they save."""

    def kernels(self, op: StageOp) -> Kernels:
        """Forward and backward."""


@dataclass(frozen=True)
class Plan:
    """The decision that a back end runs a convolution on inputs of one shape."""

    backend: Backend
    op: StageOp
    native: NativePlan
    like_output: Tensor  # has the output's shape and dtype, and one value
