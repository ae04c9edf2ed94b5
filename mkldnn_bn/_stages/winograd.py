"""Which convolutions may be computed through Winograd's transforms.

Under `enable()` a convolution arrives as bare tensors, in backward too. So a model's refusal is
recognised by its weights.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from .. import _compat

_ATTRIBUTE = "_mkldnn_bn_no_winograd"
_refusals: WeakSet[Refusal] = WeakSet()
_refused_everywhere = False


class Refusal:
    """What `convert(winograd=False)` leaves on a module. A copy of the module gets its own, and
    pickles name this class."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self.parameters = parameters
        _refusals.add(self)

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


def is_allowed(weight: Tensor) -> bool:
    """A weight that was computed could be any model's, and so counts as one that refuses."""
    if _refused_everywhere or not _refusals:
        return not _refused_everywhere
    refused = (each for refusal in list(_refusals) for each in refusal.parameters.values())
    return isinstance(weight, nn.Parameter) and not any(each is weight for each in refused)
