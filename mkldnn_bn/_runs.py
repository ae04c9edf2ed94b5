"""A run is several consecutive calls of the kernels, which become one node of autograd's graph.

Python first sets up all its calls and allocates their results. Their kernels wait in a queue, and
then follow one another with no Python in between. So until the run is closed, its results must go
only to its own further calls. Backward queues its kernels too, as far as memory allows.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from . import _compat
from ._compat import checkpointing
from ._core import settings
from ._core.call import Gradients
from ._native.plans import Queue
from .layout import is_plain_cpu

_NOWHERE = 0  # the slot of every tensor that is absent, or that needs no gradient
LEAST_ROOM = 1 << 20  # in bytes. Tests change it.
# Larger gradients would scatter the arena's free memory, and their kernels outlast any set-up.
_MOST_ROOM = 32 << 20


class Call(Protocol):
    """What is left of a call for its backward."""

    @property
    def nbytes(self) -> int:
        """Of its input, and so of its input's gradient."""

    def enqueue_backward(
        self, saved: list[Any], incoming: list[Any], needs: list[bool], queue: Queue, /
    ) -> Gradients | None:
        """`backward` for the usual call, where `is_plain` holds. None for any other."""

    def backward(
        self, saved: list[Any], incoming: list[Any], needs: list[bool], /
    ) -> Sequence[Any]:
        """Takes the gradients of its results, and returns those of its first leaves."""


def needs_graph(leaves: Sequence[Any]) -> bool:
    """Whether autograd would record a call that has these."""
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        for leaf in leaves:
            if leaf is not None and getattr(leaf, "requires_grad", False):
                return True
    return False


def is_plain(gradients: Sequence[Tensor | None]) -> bool:
    """Whether the kernels may run a backward that starts from these, and nobody watches."""
    watchers = settings.current
    if watchers.records is not None or watchers.verifier is not None or torch.is_grad_enabled():
        return False
    for each in gradients:
        if each is not None and not is_plain_cpu(each):
            return False
    return _compat.mode() == "eager"


class _Room(threading.local):
    """The bytes of gradients that may wait in a queue.

    A call that waits has allocated its gradients, and has yet to free what it saved. So calls wait
    only within half of what their backward pass has freed so far, which leaves the peak as it was.
    """

    _backward_pass: int | None = None
    _nbytes = _taken = 0

    def renew(self) -> None:
        """For an empty queue."""
        current = _compat.freeing_pass()
        goes_on = current is not None and current == self._backward_pass
        self._nbytes = self._nbytes + self._taken // 2 if goes_on else LEAST_ROOM
        self._backward_pass, self._taken = current, 0

    def take(self, nbytes: int, queue: Queue) -> None:
        if self._taken and self._taken + nbytes > min(self._nbytes, _MOST_ROOM):
            queue.flush()
            self.renew()
        self._taken += nbytes


_room = _Room()


class _Step(NamedTuple):
    call: Call
    first_saved: int
    leaves: list[int]  # their slots
    results: list[int]


class _Graph:
    """Each tensor that needs a gradient has a slot. One from outside has one for each use."""

    def __init__(self) -> None:
        self.slots = 1
        self.steps: list[_Step] = []
        self.inputs: list[int] = []
        self.outputs: list[int] = []
        self.optional: list[int] = []  # inputs whose gradient is costly, and may not be wanted


class Run:
    is_open = False
    _queue: Queue | None = None  # the same however often it is closed and opened again

    def open(self) -> Queue | None:
        """The queue for the next call. There is none under `verify`, which reads each result."""
        if not self.is_open:
            self.is_open, self._graph = True, _Graph()
            if self._queue is None and settings.current.verifier is None:
                self._queue = Queue()
            # A hook is given each saved tensor at once, and may read it.
            self._is_hooked = checkpointing.may_have_hooks()
            self._slots: dict[int, int] = {}  # of the results, by their ids
            self._inputs: list[Tensor] = []
            self._outputs: list[Tensor] = []
            self._saved: list[Any] = []
        return self._queue

    def flush(self) -> None:
        if self._queue is not None:
            self._queue.flush()

    def add(
        self,
        call: Call,
        leaves: Sequence[Any],
        results: Sequence[Any],
        saved: Sequence[Any],
        optional: Sequence[int] = (),
    ) -> None:
        """Notes a call that has a backward. `optional` has the places of some of its leaves."""
        graph, slots = self._graph, self._slots
        step = _Step(call, len(self._saved), [], [])
        for leaf in leaves:
            if leaf is None or not leaf.requires_grad:
                step.leaves.append(_NOWHERE)
            elif (slot := slots.get(id(leaf))) is not None:
                step.leaves.append(slot)
            else:
                step.leaves.append(graph.slots)
                graph.inputs.append(graph.slots)
                graph.slots += 1
                self._inputs.append(leaf)
        for result in results:
            if result is None:
                step.results.append(_NOWHERE)
                continue
            slots[id(result)] = graph.slots
            step.results.append(graph.slots)
            graph.outputs.append(graph.slots)
            graph.slots += 1
            # So the run's further calls see it as they would once it has its node.
            self._outputs.append(result.requires_grad_())
        graph.optional += [step.leaves[place] for place in optional if step.leaves[place]]
        graph.steps.append(step)
        self._saved += saved
        if self._is_hooked:
            self.end()
            self.open()

    def close(self) -> None:
        """Its results may then be read."""
        try:
            self.end()
        finally:  # layers that were called before an error still update their statistics
            self.flush()

    def end(self) -> None:
        """Gives its calls their node. Their kernels may still wait, with those of the next run."""
        if not self.is_open:
            return
        self.is_open = False
        graph, inputs, outputs, saved = self._graph, self._inputs, self._outputs, self._saved
        del self._inputs, self._outputs, self._saved
        if self._is_hooked:
            self.flush()
        if graph.steps:
            # autograd then adds a tensor's gradients in the order that separate nodes would give.
            graph.inputs.reverse()
            _join((graph, tuple(outputs), saved), *reversed(inputs))


class MkldnnBnRun(torch.autograd.Function):
    """Every result of the run is an output, so that its backward can be differentiated."""

    @staticmethod
    def forward(ctx: Any, ran: tuple[_Graph, Any, list[Any]], *inputs: Tensor) -> Any:
        ctx.graph, outputs, saved = ran
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @_compat.never_compiled
    def backward(ctx: Any, *given: Tensor | None) -> Gradients:
        graph, saved, plain = ctx.graph, _compat.take_saved(ctx), is_plain(given)
        gradients: list[Any] = [None] * graph.slots
        for slot, gradient in zip(graph.outputs, given, strict=True):
            gradients[slot] = gradient
        needs = [False, *[True] * (graph.slots - 1)]
        if not _compat.runs_every_node():
            for slot, (node, _) in zip(graph.inputs, ctx.next_functions, strict=True):
                needs[slot] = slot not in graph.optional or _compat.will_run(node)
        queue = Queue()
        _room.renew()
        for call, first_saved, leaves, results in reversed(graph.steps):
            _room.take(call.nbytes, queue)
            incoming, wanted = [gradients[slot] for slot in results], [needs[s] for s in leaves]
            own, saved[first_saved:] = saved[first_saved:], ()
            found = call.enqueue_backward(own, incoming, wanted, queue) if plain else None
            if found is None:
                queue.flush()
                found = call.backward(own, incoming, wanted)
            for slot in results:
                gradients[slot] = None
            for slot, gradient in zip(leaves, found, strict=False):
                if gradient is not None and slot != _NOWHERE:
                    if gradients[slot] is not None:
                        queue.flush()
                        gradient = gradients[slot] + gradient
                    gradients[slot] = gradient
            # Only the queue now keeps what the call has read.
            own = incoming = found = gradient = None  # type: ignore[assignment]
        queue.flush()
        return None, *[gradients[slot] for slot in graph.inputs]


_join = _compat.direct_apply(MkldnnBnRun)
