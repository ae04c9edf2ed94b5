"""The route of an empty batch, which gives every parameter a zero gradient."""

from __future__ import annotations

from torch import Tensor

from .._core import activations
from .._core.call import Operands, Options


def run(operands: Operands, options: Options) -> Tensor:
    output: Tensor = operands.input.clone()
    for parameter in (operands.weight, operands.bias):
        if parameter is not None:
            output = output + parameter.sum()
    if operands.counter is not None:
        operands.counter.add_(1)
    return activations.apply(output, operands.residual, options.activation)
