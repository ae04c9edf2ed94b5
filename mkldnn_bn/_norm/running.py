"""Updates running statistics with torch ops, for the routes that the kernels do not serve."""

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._core import checks
from .._core.call import Operands, Options


def next_values(
    running: list[Tensor],
    counter: Tensor | None,
    batch: list[Tensor],
    momentum: float | None,
    skip_nonfinite: bool,
) -> list[Tensor]:
    """The new running mean and variance, then the new counter if there is one.

    `batch` holds the mean and the unbiased variance. No Python value depends on a tensor's, so
    this traces and compiles; TorchScript compiles it too.
    """
    values: list[Tensor] = []
    for old, new in zip(running, batch):  # noqa: B905  # TorchScript has no `strict`
        wide = old.to(new.dtype)
        if momentum is not None:
            wide = torch.where(new == wide, wide, (1 - momentum) * wide + momentum * new)
        elif counter is not None:
            wide = wide + (new - wide) / (counter + 1)
        values.append(wide.to(old.dtype))
    if skip_nonfinite:
        accepted = (values[0].isfinite() & values[1].isfinite()).all()
        values = [torch.where(accepted, values[i], running[i]) for i in range(2)]
        if counter is not None:
            values.append(counter + accepted)
    elif counter is not None:
        values.append(counter + 1)
    return values


def updates(
    operands: Operands, options: Options, statistics: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """Each buffer that a call changes, with its new value, for the batch's `statistics`."""
    mean, var, counter = operands.running_mean, operands.running_var, operands.counter
    counters = [] if counter is None else [counter]
    if not options.training:
        return []
    shape = operands.input.shape
    sizes = options.reduction.sizes(shape[0]) if options.reduction.samples else [shape[0]]
    if options.reduction.averaged:
        statistics, sizes = statistics.view(-1, 2, shape[1]).mean(0), sizes[:1]
    if mean is None or var is None:
        return [(counter, counter + len(sizes)) for counter in counters]
    values = [mean.detach(), var.detach(), *counters]
    for index, size in enumerate(sizes):
        count: Any = checks.values_per_channel((size, *shape[1:]))
        if operands.mask is not None:
            count = operands.mask.sum()
        batch = [statistics[2 * index], statistics[2 * index + 1] * count / (count - 1)]
        if operands.mask is not None:  # with no position, it is an empty batch
            batch = [torch.where(count > 1, *pair) for pair in zip(batch, values, strict=False)]
        old = values[2] if counters else None
        values = next_values(values[:2], old, batch, options.momentum, options.skip_nonfinite)
    return list(zip([mean, var, *counters], values, strict=True))


def store(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Writes all of the values or, where a `torch.func` transform forbids it, none."""
    if _compat.mode() != "transformed":
        for buffer, value in pairs:
            buffer.copy_(value)
        return
    try:
        if any(_compat.is_vmapped(new) and not _compat.is_vmapped(old) for old, new in pairs):
            raise RuntimeError("the statistics of a vmapped input do not fit unbatched buffers")
        # Like stock, refuse a counter that the function captured, and update captured statistics.
        for buffer, value in pairs:
            if not buffer.is_floating_point() or _compat.is_vmapped(value):
                buffer.copy_(buffer.clone())
    except RuntimeError as error:
        raise RuntimeError(
            "batch_norm cannot update running_mean, running_var and num_batches_tracked under this "
            "torch.func transform. Use eval mode, track_running_stats=False (see "
            "torch.func.replace_all_batch_norm_modules_) or `with mkldnn_bn.no_stats_update():`, "
            "or pass the buffers in as arguments, batched under vmap."
        ) from error
    for buffer, value in pairs:
        try:
            buffer.copy_(value)
        except RuntimeError:
            _compat.copy_beneath_transforms(buffer, value)
