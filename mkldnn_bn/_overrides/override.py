"""One of torch's ops with our kernel under it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import _compat
from .._native import gates
from .._stages import winograd

# The results of a call that we ran, and a norm's statistics in float64.
Outcome = tuple[list[Any], bytes]


class Override:
    """The gate is native, and calls these methods with the op's arguments.

    `route` may look only at what the gate tells calls apart by, and so not at a tensor's values.
    It returns None for calls that go to torch, which then get torch's result or torch's error.
    `watch` takes the outcome first, which for such a call is None.
    """

    def __init__(
        self,
        op: str,
        signature: str,
        route: Callable[..., gates.Route | None],
        watch: Callable[..., None] = lambda *_: None,
    ) -> None:
        self.op, self._route, self._watch = op, route, watch
        self.gate = gates.Gate(signature, self)

    @_compat.never_compiled
    def plan(self, arguments: tuple[Any, ...]) -> gates.Route | None:
        with _compat.without_handlers(), _compat.outside_transforms():
            return self._route(*arguments)

    @_compat.never_compiled
    def may_transform(self, weight: Tensor) -> bool:
        with _compat.without_handlers():
            return winograd.is_allowed(weight)

    @_compat.never_compiled
    def report(self, arguments: tuple[Any, ...], outcome: Outcome | None) -> None:
        with _compat.without_handlers():
            self._watch(outcome, *arguments)
