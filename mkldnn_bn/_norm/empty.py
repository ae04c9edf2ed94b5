"""The route of an empty batch, which gives every parameter a zero gradient."""

from __future__ import annotations

from torch import Tensor

from .._core import activations
from .._core.call import Operands, Options


def run(operands: Operands, options: Options) -> Tensor:
    # In stock's order, so that a checkpoint's second run gets as far as it does there.
    if operands.counter is not None:
        operands.counter.add_(1)
    output: Tensor = operands.input.clone()
    if operands.weight is not None:
        output = output * operands.weight.sum()
    if operands.bias is not None:
        output = output + operands.bias.sum()
    return activations.apply(output, operands.residual, options.activation)
