"""Plain UNets: two convolutions at each width, with max-pooling down and upsampling back."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Design(NamedTuple):
    input: tuple[int, ...]
    widths: tuple[int, ...]
    norm: Callable[[int], nn.Module]
    activation: Callable[..., nn.Module]


_IMAGES, _WIDTHS = (8, 3, 128, 128), (32, 64, 128, 256)
DESIGNS = {
    "unet": Design(_IMAGES, _WIDTHS, nn.BatchNorm2d, nn.ReLU),
    "unet_group": Design(_IMAGES, _WIDTHS, lambda width: nn.GroupNorm(8, width), nn.SiLU),
    "unet_3d": Design(
        (2, 3, 32, 48, 48),
        _WIDTHS[:3],
        lambda width: nn.InstanceNorm3d(width, affine=True),
        nn.LeakyReLU,
    ),
}


class UNet(nn.Module):
    def __init__(self, design: Design, classes: int) -> None:
        super().__init__()
        flat, widths = len(design.input) == 4, design.widths
        conv = nn.Conv2d if flat else nn.Conv3d

        def block(channels: int, width: int) -> nn.Sequential:
            layers: list[nn.Module] = []
            for before in (channels, width):
                layers.append(conv(before, width, 3, padding=1, bias=False))
                layers += [design.norm(width), design.activation(inplace=True)]
            return nn.Sequential(*layers)

        self.down = nn.ModuleList(block(*pair) for pair in pairwise((design.input[1], *widths)))
        self.up = nn.ModuleList(block(a + b, b) for a, b in pairwise(widths[::-1]))
        self.pool = nn.MaxPool2d(2) if flat else nn.MaxPool3d(2)
        self.head = conv(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = self.pool(skips[-1])
        x = self.down[-1](x)
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], 1))
        logits: Tensor = self.head(x)
        return logits
