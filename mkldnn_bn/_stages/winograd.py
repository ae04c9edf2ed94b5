"""Which convolutions may be computed through Winograd's transforms.

Under `enable()` a convolution arrives as bare tensors, in backward too. So a model's refusal is
recognised by its weights.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet, finalize

from torch import Tensor, nn

from .. import _compat
from .._native import gates

_ATTRIBUTE = "_mkldnn_bn_no_winograd"
_refusals: WeakSet[Refusal] = WeakSet()
_refused_everywhere = False
_allowed = gates.Transforms.all  # what follows from those two
_LONGEST_SEARCH = 64  # in autograd's nodes


class Refusal:
    """What `convert(winograd=False)` leaves on a module. A copy of the module gets its own, and
    pickles name this class."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self.parameters = parameters
        _refusals.add(self)
        _update()
        finalize(self, _update).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Refusal, (self.parameters,)


def allow_for(model: nn.Module, allowed: bool) -> None:
    for module in model.modules():
        vars(module).pop(_ATTRIBUTE, None)
        if not allowed and (parameters := _compat.parameters(module)):
            vars(module)[_ATTRIBUTE] = Refusal(parameters)


def allow_everywhere(allowed: bool) -> None:
    global _refused_everywhere
    _refused_everywhere = not allowed
    _update()


def _update() -> None:
    global _allowed
    some = gates.Transforms.by_weight if list(_refusals) else gates.Transforms.all
    _allowed = gates.Transforms.none if _refused_everywhere else some
    gates.allow_transforms(_allowed)


def _sources(weight: Tensor) -> list[Tensor]:
    """The parameters that it is or was computed from. Empty where autograd does not know."""
    if isinstance(weight, nn.Parameter):
        return [weight]
    found: list[Tensor] = []
    nodes = [weight.grad_fn]
    for _ in range(_LONGEST_SEARCH):
        if not nodes:
            return found
        if (node := nodes.pop()) is not None:
            nodes += [each for each, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
                found.append(leaf)
    return []


def is_allowed(weight: Tensor) -> bool:
    """A weight of unknown origin could be any model's, and so counts as one that refuses."""
    if _allowed is not gates.Transforms.by_weight:
        return not _refused_everywhere
    refused = {id(each) for refusal in list(_refusals) for each in refusal.parameters.values()}
    return bool(sources := _sources(weight)) and refused.isdisjoint(map(id, sources))
