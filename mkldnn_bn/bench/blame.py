"""Finds the first layer at which a variant disagrees with stock."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from ..conversion import trial
from .variants import Results, Variant, difference

Agree = Callable[[tuple[float, float]], bool]  # takes the differences of outputs and of gradients


def _watched(variant: Variant, names: Iterable[str]) -> tuple[Results, list[tuple[str, Any]]]:
    """A step with a hook on those layers, which keeps them from fusing, and their outputs."""
    outputs: list[tuple[str, list[Tensor]]] = []
    with ExitStack() as stack:
        for name in names:

            def note(_: nn.Module, __: object, output: object, name: str = name) -> None:
                outputs.append((name, [each.detach().clone() for each in trial.tensors_in(output)]))

            stack.enter_context(variant.model.get_submodule(name).register_forward_hook(note))
        return variant.results(), outputs


def first_layer(variant: Variant, stock: Variant, agree: Agree) -> str | None:
    layers = [name for name, each in stock.model.named_modules() if not list(each.children())]
    expected, theirs = _watched(stock, layers)
    unfused, ours = _watched(variant, layers)
    for (name, actual), (other, wanted) in zip(ours, theirs, strict=False):
        if name != other or not agree((difference(actual, wanted), 0)):
            return name
    if not agree(unfused.differences(expected)):
        return _first_in_backward(variant, stock, agree)
    # Only fusing makes the difference, so more and more of the layers are let to fuse.
    order = list(dict.fromkeys(name for name, _ in theirs))

    def disagrees(last: int) -> bool:
        return not agree(_watched(variant, order[last + 1 :])[0].differences(expected))

    place = bisect.bisect_left(range(len(order)), True, key=disagrees)
    return order[place] if place < len(order) else None


def _first_in_backward(variant: Variant, stock: Variant, agree: Agree) -> str | None:
    """The last layer whose parameters' gradients differ. Together, since a bias's may be noise."""
    for name, module in reversed(list(stock.model.named_modules())):
        actual, wanted = (
            [each.grad for each in layer.parameters(recurse=False) if each.grad is not None]
            for layer in (variant.model.get_submodule(name), module)
        )
        if not agree((0, difference(actual, wanted))):
            return str(name)
    return None
