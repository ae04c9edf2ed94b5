"""Standard ATen ops, for TorchScript, export, tensor subclasses and other devices.

What is saved from this route runs without this package.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core import activations, settings
from .._core.call import Operands, Options
from . import running


def _batch_statistics(input: Tensor, old: list[Tensor]) -> list[Tensor]:
    """The mean and unbiased variance; for an empty batch, the running ones."""
    dims = [0] + list(range(2, input.dim()))  # noqa: RUF005  # TorchScript has no unpacking
    var, mean = torch.var_mean(input.to(torch.promote_types(input.dtype, torch.float32)), dims)
    # As a tensor, because a trace would freeze a Python condition.
    filled = input.new_ones([1], dtype=torch.bool).expand_as(input).any()
    return [torch.where(filled, mean, old[0]), torch.where(filled, var, old[1])]


def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    counter: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
    skip_nonfinite: bool,
) -> Tensor:
    if (
        training
        and (momentum is None or skip_nonfinite)
        and running_mean is not None
        and running_var is not None
    ):
        # The op takes its momentum as a number, which a trace would freeze, and always updates.
        output = F.batch_norm(input, None, None, weight, bias, True, 0.0, eps)
        old = [running_mean, running_var]
        batch = _batch_statistics(input.detach(), old)
        values = running.next_values(old, counter, batch, momentum, skip_nonfinite)
        running_mean.copy_(values[0])
        running_var.copy_(values[1])
        if counter is not None:
            counter.copy_(values[2])
        return output

    factor = 0.0 if momentum is None else momentum
    output = F.batch_norm(input, running_mean, running_var, weight, bias, training, factor, eps)
    if counter is not None:
        counter.add_(1)
    return output


def cannot_share() -> NotImplementedError:
    return NotImplementedError(
        "SyncBatchNorm shares statistics only for ordinary CPU tensors, outside torch.func, "
        "forward mode, tracing and export. Use eval mode, or an ordinary layer."
    )


def run(operands: Operands, options: Options) -> Tensor:
    settings.record_torch_ops("standard", operands, options)
    if options.group is not None and not operands.input.is_meta:
        raise cannot_share()
    output = batch_norm(
        operands.input,
        weight=operands.weight,
        bias=operands.bias,
        running_mean=operands.running_mean,
        running_var=operands.running_var,
        counter=operands.counter,
        training=options.training,
        momentum=options.momentum,
        eps=options.eps,
        skip_nonfinite=options.skip_nonfinite,
    )
    return activations.apply(output, operands.residual, options.activation)
