"""Fusion at run time: a layer's call is put off until its activation is reached.

Fused code calls these functions in place of the layer, the add and the activation. Each looks at
the model as it is now, and does just what the original code did if anything has changed since
`convert`: a hook was added, say, or the activation was replaced.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import _compat
from .._core import activations
from .._native.geometry import memory_format_of
from ..layout import BlockedTensor
from ..modules import Layer
from .patterns import Pending, Step

# Their output is a new tensor, which no other code can reach to modify.
PRODUCERS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.Linear,
)


def relu(input: Any) -> Any:
    return input.relu()


def relu_(input: Any) -> Any:
    return input.relu_()


def add(input: Any, other: Any) -> Any:
    return input.add(other)


def add_(input: Any, other: Any) -> Any:
    return input.add_(other)


plus = operator.add
plus_in_place = operator.iadd

_ADDS = (plus, plus_in_place, add, add_, torch.add)
# Each function that computes an activation, its kind, and whether it always works in place.
_FUNCTIONS = [
    (getattr(home, name), kind, name.endswith("_"))
    for kind in activations.KINDS.values()
    for name in kind.functions
    for home in (F, torch)
    if hasattr(home, name)
] + [(relu, activations.Relu, False), (relu_, activations.Relu, True)]


def activation_of(function: Any) -> str | None:
    if isinstance(function, nn.Module):
        return activations.public_name(activations.of_module(function) or activations.NONE)
    return next((kind.name for known, kind, _ in _FUNCTIONS if function is known), None)


def is_sequential(module: Any) -> bool:
    if not isinstance(module, nn.Sequential):
        return False
    forward = type(module).forward
    plain = forward is nn.Sequential.forward or forward is sequential_forward
    return plain and type(module).__call__ is nn.Module.__call__


def last_layer(module: Any) -> Layer | None:
    """The layer whose output `module` returns: itself, or the end of a `Sequential`."""
    if is_sequential(module):
        steps = [child for child in module if type(child) is not nn.Identity]
        return last_layer(steps[-1]) if steps else None
    return module if isinstance(module, Layer) and type(module).forward is Layer.forward else None


def _is_unobserved(module: nn.Module) -> bool:
    return not (_compat.has_hooks(module) or _compat.has_global_hooks())


def _can_defer(input: Any) -> bool:
    # Tracers should record the model as it was written.
    tracing = torch.jit.is_tracing() or torch.compiler.is_exporting()
    return isinstance(input, (Tensor, BlockedTensor)) and not tracing


def hold(layer: Layer, input: Any, private: bool = False) -> Any:
    """The batch norm inside `layer`, put off if the layer is fused."""
    if layer._fusion is not None and _can_defer(input):
        return Pending(layer, input, private)
    return layer._normalize(input)


def defer(module: Any, input: Any, producer: Any = None, needs_private: bool = False) -> Any:
    """`module(input)`, perhaps pending.

    `producer` is the module that made `input`, if nothing else refers to it. `needs_private` says
    that other code will run before the result is used.
    """
    layer = last_layer(module)
    if layer is None or layer._fusion is None or not _can_defer(input):
        return module(input)
    if not _is_unobserved(module):
        return module(input)
    if module is layer:
        value = hold(layer, input, type(producer) in PRODUCERS and _is_unobserved(producer))
    else:
        value = _run_children(module, input)
    if needs_private and isinstance(value, Pending) and not value.private:
        return force(value)
    return value


def _run_children(sequential: nn.Sequential, value: Any) -> Any:
    previous = None
    for child in sequential:
        if isinstance(value, Pending) and last_layer(child) is None:
            value = call(child, value)
        else:
            value = defer(child, force(value), previous)
        previous = child
    return value


def sequential_forward(self, input):  # type: ignore[no-untyped-def]
    # Without annotations, as TorchScript wants Sequential's own forward.
    if not torch.jit.is_scripting():
        return force(_run_children(self, input))
    for module in self:
        input = module(input)
    return input


def force(value: Any) -> Any:
    return value.run() if isinstance(value, Pending) else value


def keep_order(value: Any) -> Any:
    """Runs a pending layer that shares statistics, since something else is about to be computed.

    A rank with a hook runs the code as it was written. Were the other ranks to run the layer
    later, their collectives would pair with the wrong ones, in forward or in backward.
    """
    return force(value) if isinstance(value, Pending) and value.layer._communicates() else value


def _arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An activation's arguments by name, however they were given."""
    if isinstance(function, nn.Module):
        return vars(function)
    kind, always = next((k, always) for known, k, always in _FUNCTIONS if function is known)
    return {"inplace": always, **dict(zip(kind.arguments, args, strict=False)), **kwargs}


def call(function: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`function(value, ...)`, which runs a pending layer if `function` is an activation."""
    if isinstance(value, Pending) and (
        not isinstance(function, nn.Module) or _is_unobserved(function)
    ):
        if type(function) is nn.Identity:
            return value
        name = activation_of(function)
        if name is not None and value.takes(name):
            activation = activations.KINDS[name].given(_arguments(function, args, kwargs))
            if activation is not None:
                return value.then(Step(name, activation))
    return function(force(value), *args, **kwargs)


def call_in_place(function: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What `value` holds after the statement `function(value, ...)`."""
    unobserved = not isinstance(function, nn.Module) or _is_unobserved(function)
    if activation_of(function) and unobserved and _arguments(function, args, kwargs).get("inplace"):
        return call(function, value, *args, **kwargs)
    value = force(value)
    function(value, *args, **kwargs)
    return value


def _lies_as_output(tensor: Tensor, input: Tensor) -> bool:
    return tensor.is_contiguous(memory_format=memory_format_of(input))


def combine(function: Any, left: Any, right: Any) -> Any:
    """`function(left, right)`, where `function` adds and one operand may be pending."""
    value, other = (left, right) if isinstance(left, Pending) else (right, left)
    if isinstance(value, Pending) and value.takes("add"):
        input = value.input
        # Otherwise the sum's shape, dtype or strides would depend on how it is written.
        if (
            any(function is known for known in _ADDS)
            and type(other) is type(input) is Tensor
            and (other.shape, other.dtype, other.layout) == (input.shape, input.dtype, input.layout)
            and (input.layout != torch.strided or value is left or _lies_as_output(other, input))
        ):
            return value.then(Step("add", other))
    return function(force(left), force(right))
