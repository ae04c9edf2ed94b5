"""The calls that Python makes in a training step, which more cores do not shorten.

Needs torchvision.
"""

import cProfile
import pstats

import torch
import torchvision
from torch import Tensor, nn

import mkldnn_bn
from mkldnn_bn._core.table import format_table

MODELS = {
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "mobilenet_v2": "MobileNetV2",
    "efficientnet_b0": "EfficientNet-B0",
    "regnet_y_400mf": "RegNetY-400MF",
}


def calls(model: nn.Module, images: Tensor) -> int:
    """Of the third step, by when each decision has been made."""
    for _ in range(3):
        with cProfile.Profile() as profile:
            model(images).sum().backward()
    return int(pstats.Stats(profile).total_calls)  # type: ignore[attr-defined]


def main() -> None:
    images = torch.randn(8, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    rows = [["calls in forward + backward", "stock", "ours", "ratio"]]
    for name, title in MODELS.items():
        model = torchvision.models.get_model(name).to(memory_format=torch.channels_last)
        stock = calls(model, images)
        with mkldnn_bn.enable():
            ours = calls(mkldnn_bn.convert(model), images)
        rows.append([title, str(stock), str(ours), f"{ours / stock:.2f}x"])
    print(format_table(rows))


if __name__ == "__main__":
    main()
