"""What a user of stock PyTorch would write for a layer's options that torch's own lacks."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core import activations
from .._core.call import BATCH, Operands, Options
from .._norm import standard
from ..modules import Layer


def use_stock_ops(layer: Layer) -> Layer:
    vars(layer)["_run"] = _run
    return layer


def _run(operands: Operands, options: Options) -> Tensor:
    bare = operands._replace(residual=None, mask=None)
    plain = options._replace(activation=activations.NONE, reduction=BATCH)
    input, mask, residual = operands.input, operands.mask, operands.residual
    if mask is None:
        runs = input.split(options.reduction.sizes(len(input)))
        outputs = [_normalize(bare._replace(input=run), plain) for run in runs]
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    else:
        output = torch.zeros_like(input)
        valid = _normalize(bare._replace(input=input.movedim(1, -1)[mask]), plain)
        output.movedim(1, -1)[mask] = valid
        residual = None if residual is None else torch.where(mask.unsqueeze(1), residual, 0)
    return activations.apply(output, residual, options.activation)


def _normalize(operands: Operands, options: Options) -> Tensor:
    if options.renorm is None or operands.running_mean is None or operands.running_var is None:
        return standard.run(operands, options)
    r_max, d_max = options.renorm
    input = operands.input.detach().to(operands.running_mean.dtype)
    var, mean = torch.var_mean(input, [0, *range(2, input.dim())], correction=0)
    deviation = (operands.running_var + options.eps).sqrt()
    r = ((var + options.eps).sqrt() / deviation).clamp(1 / r_max, r_max)
    d = ((mean - operands.running_mean) / deviation).clamp(-d_max, d_max)
    weight = 1 if operands.weight is None else operands.weight
    bias = weight * d + (0 if operands.bias is None else operands.bias)
    return standard.run(operands._replace(weight=weight * r, bias=bias), options)
