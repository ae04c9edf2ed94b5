"""What a back end is told about an op, and what it answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor

from .._core import settings
from .._core.call import Gradients, Needs
from .._native import plans
from .._native.geometry import Geometry
from .._native.stages import Closer, Kernels, Leaves, NativePlan, Results

Sizes = tuple[int, ...]
LEFT = "torch"  # in a record, the engine of a convolution that we passed on
AS_FAST = "torch's own is at least as fast on this shape"
UNUSUAL = "its input, weight or settings are unusual"


@dataclass(frozen=True)
class StageOp:
    """A call that torch would accept, of an op that slides a window. Sizes go by axis."""

    input: Geometry
    output: Geometry
    weight: Geometry | None  # in the input's dtype
    size: Sizes
    stride: Sizes
    padding: Sizes
    # Whether it is a call of `aten::convolution`, whose passes are routed apart.
    is_op: bool = field(default=False, kw_only=True)

    @property
    def planar(self) -> tuple[bool, bool]:
        """Whether the input is NCHW, and not channels-last, and whether the output is."""
        return self.input.layout == "contiguous", self.output.layout == "contiguous"

    @property
    def breaks_torch(self) -> bool:
        """Whether torch's own kernels may crash on it, or give a wrong result."""
        return False

    @property
    def saves_a_copy(self) -> bool:
        """Whether torch's op does not save its input itself, which later code may thus change."""
        return False

    @property
    def needs_prologue(self) -> bool:
        """Whether the input's gradient would lie unlike stock's, unless a norm's comes after it."""
        return False

    @property
    def input_gradient_reads_input(self) -> bool:
        return False

    def torch_backward(self, dy: Tensor, input: Tensor, weight: Any, needs: Needs) -> Gradients:
        """The gradients of the input, weight and bias, in ops that can be differentiated."""
        raise NotImplementedError


class Gain(IntEnum):
    """When our kernels are faster than torch's op."""

    NONE = 0
    WITH_NORM = 1  # where they also save a pass of a norm layer
    ALONE = 2


class Passes(NamedTuple):
    """In which of torch's own ops our kernels are the faster."""

    forward: bool = True
    backward: bool = True
    backward_to_weight: bool = True  # without the input's gradient


class Offer(NamedTuple):
    """A back end is a module whose `offer(op)` returns one of these, or why its kernels cannot run
    the op, or None to pass the op to the next. It knows nothing of norms, autograd or fusion."""

    name: str  # as `explain` shows it
    kernels: Kernels
    gain: Gain
    passes: Passes = Passes()
    cycles: Sequence[float] = ()  # a convolution's estimate, from the input and from the output


class AppliedNorm(NamedTuple):
    """What the kernels, and backward, need of a prologue's norm."""

    plan: plans.Plan
    state: plans.NormState
    closer: Closer  # who adds what reaches its input through the batch's statistics
    bias: Tensor | None = None  # for higher derivatives
    geometries: tuple[Geometry, ...] = ()  # of the parts, if its input is a concatenation


@dataclass(frozen=True)
class StagePlan:
    """The decision that a back end runs an op on inputs of one shape, and the way to its kernels.

    A tensor that does not lie as planned is copied.
    """

    name: str
    gains_alone: bool
    passes: Passes
    cycles: Sequence[float]
    op: StageOp
    kernels: Kernels
    native: NativePlan
    like_output: Tensor  # has the output's shape, strides and dtype

    def backward(
        self,
        leaves: Leaves,
        results: Results,
        incoming: Results,
        needs: Leaves,
        norm: AppliedNorm | None = None,
        slope: float | None = None,
    ) -> Leaves:
        found = Leaves._make(self.native.backward(leaves, results, incoming, needs, norm, slope))
        if (verifier := settings.current.verifier) is not None:
            verifier.stage_backward(self, leaves, results, incoming, norm, slope, found)
        return found

    def record(
        self,
        direction: str,
        leaves: Leaves,
        norm: AppliedNorm | None = None,
        modules: tuple[object, ...] = (None, None, None),
    ) -> None:
        """`modules` are the layer before, the stage's own and the layer after."""
        records, added = settings.current.records, leaves.residual is not None
        assert records is not None
        if norm is not None:
            norm.plan.record(direction, norm.state, added, modules[0])
        place = (direction, self.name, self.op.input.layout, self.op.input.shape)
        kind = "convolution" if self.op.weight else "pool"
        gated, parts = leaves.gate is not None, len(norm.geometries) if norm else 0
        records.append(settings.Record(*place, None, added, modules, kind, gated, parts))
