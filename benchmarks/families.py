"""A model of each family that people train on CPUs, with the shape of its batch."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from unet import DESIGNS, UNet


class Family(NamedTuple):
    title: str
    build: Callable[[], nn.Module]
    input: tuple[int, ...]
    autocast: bool = False
    learning_rate: float = 1e-3


def normed(conv: Any, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    norm = getattr(nn, f"BatchNorm{len(conv.kernel_size)}d")
    return nn.Sequential(conv, norm(conv.out_channels), activation())


def classifier(width: int, *body: nn.Module) -> nn.Module:
    """For signals."""
    return nn.Sequential(*body, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, 10))


class Skip(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def projection(cls: Any, inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return normed(cls(inputs, outputs, 1, stride, bias=False), nn.Identity)


class Inception(nn.Module):
    """Three long filters on a bottleneck, beside a pool."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.narrow, self.beside = (nn.Conv1d(inputs, 32, 1, bias=False) for _ in range(2))
        long = [nn.Conv1d(32, 32, size, padding="same", bias=False) for size in (39, 19, 9)]
        self.long, self.pool = nn.ModuleList(long), nn.MaxPool1d(3, 1, 1)
        self.norm = nn.BatchNorm1d(128)

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.narrow(x)
        branches = [conv(narrow) for conv in self.long]
        return torch.relu(self.norm(torch.cat([*branches, self.beside(self.pool(x))], 1)))


def inception_time() -> nn.Module:
    def group(inputs: int) -> nn.Module:
        return Skip(
            nn.Sequential(*map(Inception, (inputs, 128, 128))), projection(nn.Conv1d, inputs, 128)
        )

    return classifier(128, group(3), group(128))


def basic_blocks(cls: Any, size: int, *widths: int) -> Iterator[nn.Module]:
    """A ResNet's. One that doubles the width has a stride of 2."""
    conv = partial(cls, kernel_size=size, padding=size // 2, bias=False)
    for inputs, width in pairwise(widths):
        stride = width // inputs
        first, second = conv(inputs, width, stride=stride), conv(width, width)
        shortcut = projection(cls, inputs, width, stride) if stride > 1 else nn.Identity()
        yield Skip(nn.Sequential(normed(first), normed(second, nn.Identity)), shortcut)


def ecg_resnet() -> nn.Module:
    stem = normed(nn.Conv1d(12, 64, 15, 2, 7, bias=False))
    return classifier(256, stem, *basic_blocks(nn.Conv1d, 15, 64, 64, 128, 128, 256, 256))


def cifar_resnet20() -> nn.Module:
    stem = normed(nn.Conv2d(3, 16, 3, padding=1, bias=False))
    blocks = basic_blocks(nn.Conv2d, 3, 16, 16, 16, 16, 32, 32, 32, 64, 64, 64)
    return nn.Sequential(stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def fcn() -> nn.Module:
    layers = zip(pairwise((3, 128, 256, 128)), (8, 5, 3), strict=True)
    return classifier(128, *(normed(nn.Conv1d(*pair, k, padding="same")) for pair, k in layers))


def quartznet() -> nn.Module:
    def layers() -> Iterator[nn.Module]:
        yield normed(nn.Conv1d(64, 256, 11, 2, 5, bias=False))
        for size in (33, 33, 39, 39, 51, 51):
            yield nn.Conv1d(256, 256, size, padding="same", groups=256, bias=False)
            yield from (normed(nn.Conv1d(256, 256, 1, bias=False)), nn.Dropout(0.1))

    return classifier(256, *layers())


def dcgan() -> nn.Module:
    """The generator, and then the discriminator."""
    window: dict[str, Any] = {"kernel_size": 4, "stride": 2, "padding": 1, "bias": False}
    widths = (64, 128, 256, 512)
    return nn.Sequential(
        normed(nn.ConvTranspose2d(100, 512, 4, bias=False)),
        *(normed(nn.ConvTranspose2d(*pair, **window)) for pair in pairwise(widths[::-1])),
        *(nn.ConvTranspose2d(64, 3, **window), nn.Tanh()),
        *(nn.Conv2d(3, 64, **window), nn.LeakyReLU()),
        *(normed(nn.Conv2d(*pair, **window), nn.LeakyReLU) for pair in pairwise(widths)),
        nn.Conv2d(512, 1, 4, bias=False),
    )


def filter_banks() -> nn.Module:
    """A learned spectrogram, its inverse, and a resampler."""
    return nn.Sequential(
        *(nn.Conv1d(1, 1, 3, padding=1), nn.Conv1d(1, 514, 512, 64)),
        *(nn.ConvTranspose1d(514, 1, 512, 64), nn.Conv1d(1, 160, 475, 44)),
    )


def vocoder() -> nn.Module:
    """HiFi-GAN's kinds of layer, with the fixed depthwise filters that BigVGAN upsamples by."""

    def layers() -> Iterator[nn.Module]:
        yield nn.Conv1d(80, 256, 7, padding=3)
        for width, stride in ((128, 8), (64, 8), (32, 2)):
            yield nn.ConvTranspose1d(2 * width, width, 2 * stride, stride, stride // 2)
            for size, dilation in ((3, 1), (7, 3), (11, 5)):
                yield nn.Conv1d(width, width, size, padding="same", dilation=dilation)
            yield nn.ConvTranspose1d(width, width, 12, 2, 5, groups=width)
            yield nn.Conv1d(width, width, 12, 2, 5, groups=width)
        yield nn.Conv1d(32, 1, 7, padding=3)

    return nn.Sequential(*layers())


def scale_discriminator() -> nn.Module:
    grouped = ((128, 128, 2, 4), (128, 256, 2, 16), (256, 512, 4, 16), (512, 1024, 4, 16))
    return nn.Sequential(
        nn.Conv1d(1, 128, 15, padding=7),
        *(nn.Conv1d(a, b, 41, stride, 20, groups=groups) for a, b, stride, groups in grouped),
        *(nn.Conv1d(1024, 1024, 5, padding=2), nn.Conv1d(1024, 1, 3, padding=1)),
    )


def period_discriminator() -> nn.Module:
    widths = (1, 32, 128, 512, 1024)
    strided = (nn.Conv2d(a, b, (5, 1), (3, 1), (2, 0)) for a, b in pairwise(widths))
    return nn.Sequential(*strided, nn.Conv2d(1024, 1, (3, 1), 1, (1, 0)))


def eeg_filters() -> nn.Module:
    """As in EEGNet: filters along time, then across all 32 electrodes, then along time again."""
    return nn.Sequential(
        nn.Conv2d(1, 8, (1, 63), padding=(0, 31)),
        nn.Conv2d(8, 16, (32, 1), groups=8),
        nn.Conv2d(16, 16, (1, 15), padding=(0, 7), groups=16),
    )


def speech_stem() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, (41, 11), 2, (20, 5)), nn.Conv2d(32, 32, (21, 11), (2, 1), (10, 5))
    )


def tabular() -> nn.Module:
    layers = [
        nn.Sequential(nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1))
        for inputs, width in pairwise((100, 512, 256, 128))
    ]
    return nn.Sequential(*layers, nn.Linear(128, 10))


def tiny() -> nn.Module:
    """Its time is that of the calls, and hardly of their arithmetic."""
    return classifier(8, *(normed(nn.Conv1d(8, 8, 3, padding=1)) for _ in range(10)))


def lenet() -> nn.Module:
    """A small model with no norm layer."""
    convolutions = (nn.Conv2d(1, 6, 5, padding=2), nn.Conv2d(6, 16, 5))
    features = [each for conv in convolutions for each in (conv, nn.ReLU(), nn.MaxPool2d(2))]
    hidden = [each for sizes in ((400, 120), (120, 84)) for each in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*features, nn.Flatten(), *hidden, nn.Linear(84, 10))


def from_torchvision(name: str, **options: Any) -> nn.Module:
    import torchvision

    model: nn.Module = torchvision.models.get_model(name, **options)
    return model


def yolo() -> nn.Module:
    from ultralytics.nn.tasks import DetectionModel

    model: nn.Module = DetectionModel("yolo11n.yaml", verbose=False)
    return model


def from_monai(name: str, *arguments: Any, **options: Any) -> nn.Module:
    from monai.networks import nets

    model: nn.Module = getattr(nets, name)(*arguments, **options)
    return model


def _classifier(title: str, name: str) -> Family:
    return Family(title, partial(from_torchvision, name), (16, 3, 224, 224))


def _unet(title: str, name: str) -> Family:
    return Family(title, partial(UNet, DESIGNS[name], classes=2), DESIGNS[name].input)


_DEEPLAB = partial(from_torchvision, "deeplabv3_resnet50", weights_backbone=None)
_MONAI_UNET = partial(from_monai, "UNet", 3, 1, 2, (16, 32, 64, 128), (2, 2, 2), num_res_units=2)
_DYNUNET = partial(from_monai, "DynUNet", 3, 3, 2, [3] * 3, [1, 2, 2], [2, 2], [32, 64, 128])
FAMILIES = {
    "resnet18": _classifier("ResNet-18", "resnet18"),
    "resnet50": _classifier("ResNet-50", "resnet50"),
    "cifar_resnet20": Family("ResNet-20 for CIFAR", cifar_resnet20, (128, 3, 32, 32)),
    "densenet121": _classifier("DenseNet-121", "densenet121"),
    "regnet_y_800mf": _classifier("RegNetY-800MF", "regnet_y_800mf"),
    "mobilenet_v2": _classifier("MobileNetV2", "mobilenet_v2"),
    "efficientnet_b0": _classifier("EfficientNet-B0", "efficientnet_b0"),
    "unet": _unet("UNet", "unet"),
    "unet_group": _unet("UNet, group norm", "unet_group"),
    "unet_3d": _unet("3-D UNet, instance norm", "unet_3d"),
    "monai_unet": Family("MONAI's narrow 3-D UNet", _MONAI_UNET, (2, 1, 64, 64, 64)),
    "dynunet": Family("MONAI's DynUNet", _DYNUNET, (2, 3, 32, 48, 48)),
    "deeplab": Family("DeepLabV3", _DEEPLAB, (2, 3, 256, 256)),
    "yolo11n": Family("YOLO11n", yolo, (8, 3, 416, 416)),
    "dcgan": Family("DCGAN", dcgan, (32, 100, 1, 1), learning_rate=1e-4),
    "inception_time": Family("InceptionTime (1-D)", inception_time, (64, 3, 512)),
    "ecg_resnet": Family("ECG ResNet (1-D)", ecg_resnet, (32, 12, 1000)),
    "fcn": Family("FCN (1-D)", fcn, (64, 3, 512)),
    "quartznet": Family("QuartzNet (1-D)", quartznet, (32, 64, 600)),
    "vit_b_32": _classifier("ViT-B/32", "vit_b_32"),
    "tabular": Family("Tabular network", tabular, (1024, 100)),
    "resnet18_autocast": Family(
        "ResNet-18 under autocast", partial(from_torchvision, "resnet18"), (2, 3, 224, 224), True
    ),
    "lenet": Family("LeNet, with no norm layer", lenet, (64, 1, 28, 28)),
    "tiny": Family("Ten tiny 1-D blocks", tiny, (4, 8, 32)),
}
# Only their convolutions are timed.
SIGNALS = {
    "filter_banks": Family("filter banks", filter_banks, (2, 1, 32000)),
    "vocoder": Family("vocoder", vocoder, (4, 80, 32)),
    "scale_discriminator": Family("scale discriminator", scale_discriminator, (4, 1, 8192)),
    "period_discriminator": Family("period discriminator", period_discriminator, (4, 1, 1639, 5)),
    "speech_stem": Family("speech stem", speech_stem, (4, 1, 161, 200)),
    "eeg_filters": Family("EEG filters", eeg_filters, (48, 1, 32, 768)),
}
