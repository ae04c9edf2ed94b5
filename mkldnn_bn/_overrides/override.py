"""One of torch's ops with our kernel under it."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .. import _compat
from .._native import gates
from .._stages import winograd

# The results of a call that we ran, and a norm's statistics in float64.
Outcome = tuple[list[Any], bytes]


def _inside_an_op(method: Callable[..., Any]) -> Callable[..., Any]:
    """Ctrl-C can skip the exit of one of torch's guards. Were that freed after the op, it would put
    back the op's dispatch keys, and autograd would stay off."""

    @_compat.never_compiled
    def guarded(*arguments: Any) -> Any:
        with _compat.keeping_dispatch_keys(), _compat.without_handlers():
            try:
                return method(*arguments)
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)
                raise

    return guarded


def _plain(argument: Any) -> Any:
    """A subclass or an attribute can hide `shape` or `stride`, and the plan is for any tensor that
    lies so. A parameter stays itself, by which `winograd=False` knows it."""
    if not isinstance(argument, Tensor) or isinstance(argument, nn.Parameter):
        return argument
    is_plain = type(argument) is Tensor and not vars(argument)
    return argument if is_plain else Tensor.as_subclass(argument, Tensor)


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

    @_inside_an_op
    def plan(self, arguments: tuple[Any, ...]) -> gates.Route | None:
        with _compat.outside_transforms():
            return self._route(*map(_plain, arguments))

    @_inside_an_op
    def may_transform(self, weight: Tensor) -> bool:
        return winograd.is_allowed(weight)

    @_inside_an_op
    def report(self, arguments: tuple[Any, ...], outcome: Outcome | None) -> None:
        self._watch(outcome, *map(_plain, arguments))
