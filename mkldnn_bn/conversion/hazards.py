"""Where a layout that we might advise would make torch itself fail."""

from __future__ import annotations

from torch import nn

_WIDEST_VECTOR = 16


def channels_last_hazard(model: nn.Module) -> str | None:
    """oneDNN's weight gradient writes out of bounds for such a convolution (its issue 6035).

    Whether it does depends on the CPU, and advice outlives the machine that it was given on.
    """
    for name, module in model.named_modules():
        if (
            isinstance(module, (nn.Conv2d, nn.Conv3d))
            and max(module.weight.shape[2:]) == 1 < max(module.stride)
            and module.weight.shape[1] < _WIDEST_VECTOR
            and module.weight.requires_grad
        ):
            return (
                f"torch can crash in channels-last on {name or 'the model'!r}, a strided 1 x 1 "
                "convolution with few input channels"
            )
    return None
