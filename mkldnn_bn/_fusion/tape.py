"""The ops that fused code has recorded but not yet run, and the values that stand for them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _compat
from .._core import settings
from ..layout import is_eager_cpu
from . import executor, nodes, planner, reasons
from .nodes import Node
from .planner import ANYTHING, AS_FACTOR, KNOWN_OP, LATER, NOBODY, NOW

_FUSED_AWAY = "a value that was fused into the next op, and never stored"
_LONGEST = 1024  # so that a long loop does not make a signature without end
_cached_plan = lru_cache(maxsize=1024)(planner.plan)


class Lazy:
    """What fused code holds in place of a tensor. An op in place points it at a new node."""

    def __init__(self, tape: Tape, node: Node) -> None:
        self.tape, self.node = tape, node

    def __getattr__(self, name: str) -> Any:
        """For a debugger that looks at a frame from below, or after an error."""
        if name.startswith("_") or name in ("tape", "node"):
            raise AttributeError(name)
        return getattr(force(self), name)

    def __repr__(self) -> str:
        return repr(force(self))


def force(value: Any, reason: str = "") -> Any:
    """The tensor, for code that may do anything with it. `reason` is for `explain`."""
    if type(value) is not Lazy:
        return value
    node = value.node
    if not node.escaped:
        value.tape.release(value)
        if node.tensor is None:
            value.tape.run(KNOWN_OP, node, reason)
        node.escaped = True
    return _FUSED_AWAY if node.tensor is None else node.tensor


def peek(value: Any) -> Any:
    """Something with its shape, dtype and device."""
    return value.node.like if type(value) is Lazy else value


def pending(value: Any) -> Node | None:
    return value.node if type(value) is Lazy and value.node.tensor is None else None


def grad_modes() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), not is_dynamo_compiling() and torch.is_inference_mode_enabled()


class Tape:
    """Rewritten code *shares* a lazy value at each read that is not its last, and each op
    *releases* its operands. So the tape knows which values the code can still use."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        # The name of a lazy value, once for each reference to it. Its negative is there too, for
        # each of those that can only go to a product.
        self.held: list[int] = []
        self.modes = (False, False)  # autograd's, in which the nodes were recorded
        self._names = 0
        self._ready_for = ANYTHING  # the most harmful code that may run with the tape as it is
        self._statistics: list[Tensor] = []  # of norms that cannot update them ahead of time
        self._parameters: list[tuple[Tensor, bool]] = []  # of those that wait, and `requires_grad`

    # References.

    def hold(self, node: Node) -> Lazy:
        self._names += 1
        node.name, node.modes = self._names, self.modes
        self.held.append(self._names)
        return Lazy(self, node)

    def share(self, value: Any) -> Any:
        if type(value) is Lazy and not value.node.escaped:
            self.held.append(value.node.name)
        return value

    def share_as_factor(self, value: Any) -> Any:
        """One of the two references can then only go to a product."""
        if type(value) is Lazy and not value.node.escaped:
            self.held += [value.node.name, -value.node.name]
        return value

    def reaches_product(self, value: Any) -> None:
        if type(value) is Lazy and -value.node.name in self.held:
            self.held.remove(-value.node.name)

    def release(self, value: Any) -> None:
        if type(value) is Lazy and value.node.name in self.held:
            self.held.remove(value.node.name)

    def _count(self, name: int) -> int:
        """After a graph break the names may be symbolic, on which torch 2.10's `count` fails."""
        return len([each for each in self.held if each == name])

    def is_private(self, value: Any) -> bool:
        """Whether no code can reach it but through this one reference."""
        is_hidden = type(value) is Lazy and not value.node.escaped
        return is_hidden and self._count(value.node.name) <= 1

    def may_overwrite(self, value: Any) -> bool:
        """Whether an op in place on it could as well give the lazy value a new tensor."""
        return type(value) is Lazy and not value.node.escaped and value.node.modes == self.modes

    def reads(self, node: Node) -> bool:
        return any(each is node for reader in self.nodes for each in reader.inputs)

    # Recording.

    def node_of(self, value: Any) -> Node:
        """For an operand of the op that is recorded or run next."""
        if len(self.nodes) > _LONGEST:
            self.run(KNOWN_OP)
        node = value.node if type(value) is Lazy else nodes.given(value, escaped=True)
        if node.escaped:
            self.keep_order_of(node.tensor)
        return node

    def record(self, node: Node, *operands: Any) -> Lazy:
        """Returns its result. An op in place changes the first operand, which is then that."""
        self.nodes.append(node)
        self._ready_for = -1
        for operand in operands[1:] if node.in_place else operands:
            self.release(operand)
        if not node.in_place:
            return self.hold(node)
        changed: Lazy = operands[0]
        node.name, node.modes = changed.node.name, self.modes
        changed.node.name, changed.node = 0, node
        return changed

    def keep_order_of(self, tensor: object) -> None:
        """Runs the tape if `tensor` is, or views, a running statistic that it has yet to update."""
        if self._statistics and any(_may_alias(tensor, each) for each in self._statistics):
            self.run(ANYTHING)

    def will_update(self, *statistics: Tensor | None) -> None:
        self._statistics += [each for each in statistics if each is not None]

    # Running.

    def compute(self, value: Any, reason: str = "") -> Node:
        """The node of a value with its tensor, for one of torch's ops that runs now."""
        node = self.node_of(value)
        if self.nodes and (node.tensor is None or self._ready_for < KNOWN_OP):
            self.run(KNOWN_OP, node, reason if self.is_private(value) else reasons.USED_ELSEWHERE)
        return node

    def before(self, next_code: int) -> None:
        if self.nodes and self._ready_for < next_code:
            self.run(next_code)

    def run(self, next_code: int, wanted: Node | None = None, reason: str = "") -> None:
        """Runs all that `wanted` needs, and all that cannot wait while the next code runs."""
        if self.is_stale():
            with self._as_recorded():
                return self.run(next_code, wanted, reason)
        places: list[Any] = self.nodes
        signature = self._signature(places, wanted)
        compiling = is_dynamo_compiling()
        schedule = (_traced_plan if compiling else _cached_plan)(signature, next_code)
        if not compiling and settings.current.obstacles is not None:
            _note_obstacles(schedule, places, reason)
        waiting = [places[place] for place in schedule.waiting] if schedule.waiting else []
        self.nodes = []  # after an error, none of them is tried again
        executor.run(schedule, places, compiling)
        self.nodes, self._ready_for, self._parameters = waiting, next_code, []
        self._statistics = self._statistics if waiting else []
        for node in waiting:
            if node.prepared is not None:
                both = (node.norm.operands.weight, node.norm.operands.bias)
                self._parameters += [
                    (each, each.requires_grad) for each in both if each is not None
                ]

    def is_stale(self) -> bool:
        """Whether code that we do not know has changed what autograd would record."""
        for parameter, wanted in self._parameters:
            if parameter.requires_grad != wanted:
                return True
        return grad_modes() != self.modes

    @contextmanager
    def _as_recorded(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.modes[1]))
            stack.enter_context(torch.set_grad_enabled(self.modes[0]))
            for parameter, wanted in self._parameters:
                if parameter.requires_grad != wanted:
                    stack.callback(parameter.requires_grad_(wanted).requires_grad_, not wanted)
            yield

    def _signature(self, places: list[Node], wanted: Node | None) -> planner.Signature:
        """Adds to `places` the given tensors that its ops read."""
        for place, node in enumerate(places):
            node.place = place
        ops: list[Any] = []
        while len(ops) < len(places):
            node, inputs = places[len(ops)], []
            for each in node.inputs:
                if each.place >= len(places) or places[each.place] is not each:
                    each.place = len(places)
                    places.append(each)
                inputs.append(each.place)
            use = NOW if node is wanted else LATER if node.escaped else NOBODY
            if use == NOBODY and node.name in self.held:
                use = AS_FACTOR if self._count(node.name) <= self._count(-node.name) else LATER
            ops.append((node.facts, tuple(inputs), use))
        return tuple(ops)


@_compat.constant_when_compiled
def _traced_plan(ops: planner.Signature, next_code: int) -> planner.Schedule:
    return planner.plan(ops, next_code)


def _note_obstacles(schedule: planner.Schedule, places: list[Node], callers_reason: str) -> None:
    for place, reason in schedule.obstacles:
        node = places[place]
        if node.norm is None:
            reasons.note(node.op.module, reason)
        elif reason in ("", reasons.EXPOSED):  # the code that runs next is at fault
            reasons.note(node.norm.options.layer, reason or callers_reason, reasons.line())
        else:
            reasons.note(node.norm.options.layer, reason, node.line)


def _may_alias(tensor: object, statistic: Tensor) -> bool:
    if type(tensor) is not Tensor or not is_eager_cpu(tensor) or tensor.layout != torch.strided:
        return tensor is statistic
    return tensor.untyped_storage() is statistic.untyped_storage()
