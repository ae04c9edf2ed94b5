"""The nodes of a tape. Each is an op that was recorded, until it holds that op's result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .._core.call import Operands, Options
from .._stages.interface import StagePlan
from ..modules import Norm
from .planner import GIVEN


class NormCall(NamedTuple):
    layer: Norm
    operands: Operands  # whose input may only stand in for the real one
    options: Options
    is_planar: bool  # its output is NCHW whatever its input is, as an instance norm's is in torch
    mode: str  # that of `_compat.mode()`


class StageCall(NamedTuple):
    module: Any
    alone: StagePlan | None
    after_norm: StagePlan | None  # the same, unless the norm's input and output differ in layout


class Node:
    tensor: Any = None
    name = 0  # of the lazy value that stands for it, if one does
    escaped = False  # code that we do not know has seen its tensor
    place = 0  # in the last signature that it was part of
    modes: object = None  # autograd's, when it was made
    line = ""  # of the user's code, while `explain` runs the model
    # What the executor leaves for later steps.
    prepared: Any = None  # a norm's first half
    moments: Tensor | None = None  # of its tensor
    rebuild: Callable[[], Tensor] | None = None  # writes its tensor again, for `save_memory`

    def __init__(
        self,
        facts: Any,
        inputs: tuple[Node, ...],
        like: Any,
        op: Any = None,
        function: Any = None,
        norm: NormCall | None = None,
        in_place: bool = False,
    ) -> None:
        self.facts = facts  # all that the planner is told
        self.inputs = inputs
        self.like = like  # has its shape and dtype, and its strides unless `norm` is set
        self.op = op  # what the executor needs to fuse it
        self.function = function  # runs it as it was written, on the tensors of its inputs
        self.norm = norm  # the layer whose output it is, or is an elementwise function of
        self.in_place = in_place

    def store(self, tensor: Any) -> None:
        """From here on it is a given tensor, and keeps nothing else alive."""
        self.tensor = self.like = tensor
        self.facts, self.inputs = GIVEN, ()
        self.op = self.function = self.norm = self.prepared = None


def given(tensor: Any, escaped: bool = False) -> Node:
    node = Node(GIVEN, (), tensor)
    node.tensor, node.escaped = tensor, escaped
    return node
