"""Where a layout that we might advise would make torch itself fail."""

from __future__ import annotations

from torch import nn

from .._compat.convolutions import overruns_in_channels_last


def channels_last_hazard(model: nn.Module) -> str | None:
    """Whether torch's own kernel crashes depends on the CPU, and advice outlives the machine that
    it was given on."""
    for name, module in model.named_modules():
        if (
            isinstance(module, (nn.Conv2d, nn.Conv3d))
            and overruns_in_channels_last(module.weight.shape, module.stride)
            and module.weight.requires_grad
        ):
            return (
                f"torch can crash in channels-last on {name or 'the model'!r}, a strided 1 x 1 "
                "convolution with few input channels"
            )
    return None
