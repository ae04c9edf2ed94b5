"""A stage between norm layers, and its comparison with float64."""

import copy

import torch
from helpers import assert_close, randomised
from torch import nn

import mkldnn_bn
from mkldnn_bn._core.settings import recording

LAYOUTS = ["contiguous", "channels_last"]
SERIAL_VALUES = 96 << 8  # with fewer in its input and output, a stage runs on one thread
# A typical module of each back end, for some number of input channels.
STAGES = {
    "depthwise": lambda c, **options: nn.Conv2d(c, c, 5, 2, 2, groups=c, **options),
    "winograd": lambda c, **options: nn.Conv2d(c, c + 5, 3, padding=1, **options),
    "direct": lambda c, **options: nn.Conv2d(c, c + 5, 3, 2, 2, dilation=2, **options),
    "pointwise": lambda c, **options: nn.Conv2d(c, c + 5, 1, **options),
    "pooling": lambda c, **_: with_channels(nn.AvgPool2d(3, 2, 1), c),
}


def with_channels(pool, channels):
    pool.in_channels = pool.out_channels = channels
    return pool


def around(conv, before=True, after=True, activation=nn.SiLU):
    """Smooth by default, so that float32 and float64 cannot disagree about a kink."""
    norm = getattr(nn, f"BatchNorm{type(conv).__name__[-2:]}")
    first, last = [norm(conv.in_channels), activation()], [norm(conv.out_channels), nn.SiLU()]
    return nn.Sequential(*first * before, conv, *last * after)


def chain(stage, channels, bias=False, **options):
    return around(STAGES[stage](channels, bias=bias), **options)


class Bare(nn.Module):
    """Fused code that runs only a convolution."""

    def __init__(self, conv):
        super().__init__()
        self.conv, self.unused = conv, nn.BatchNorm1d(1, affine=False, track_running_stats=False)

    def forward(self, x):
        return self.conv(x)


class Gated(nn.Module):
    """Squeeze-and-excite, as torchvision writes it."""

    def __init__(self, channels):
        super().__init__()
        self.pool, self.conv = nn.AdaptiveAvgPool2d(1), nn.Conv2d(channels, channels, 1)
        self.sigmoid = nn.Sigmoid()

    def excite(self, x):
        return self.sigmoid(self.conv(self.pool(x)))

    def forward(self, x):
        scale = self.excite(x)
        return scale * x


class Concatenating(nn.Module):
    """Gives a model its input in parts, of 16, 32 and the remaining channels."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        parts = [part * 2 for part in x.tensor_split([16, 48], 1)]
        return self.model(torch.cat(parts, 1))


def in_mode(model, mode):
    for module in model.train(mode == "train").modules():
        if mode == "frozen" and isinstance(module, nn.BatchNorm2d):
            module.requires_grad_(False)
    return model


def step(model, x, call=None):
    x = x.detach().requires_grad_()
    output = (call or model)(x)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    leaves = {"input": x, **{n: p for n, p in model.named_parameters() if p.requires_grad}}
    gradients = torch.autograd.grad(output, list(leaves.values()), weights)
    return {
        "output": output,
        **dict(zip(leaves, gradients, strict=True)),
        **dict(model.named_buffers()),
    }


def penalty(model, x):
    return torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)[0]


def pair(model, shape, layout="channels_last", mean=0.5, **options):
    """The converted float32 model, its float64 original, and an input for both."""
    channels_last = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    planar = layout == "contiguous" or len(shape) == 3
    memory_format = torch.contiguous_format if planar else channels_last
    model = randomised(model).float().to(memory_format=memory_format)
    x = (torch.randn(shape) + mean).contiguous(memory_format=memory_format)
    return mkldnn_bn.convert(copy.deepcopy(model), **options), model.double(), x


def stages_in(records):
    return [(record.engine, record.direction) for record in records if record.is_stage]


def check(ours, stock, x, *stages):
    """One step runs on these back ends, with float64's values and stock's strides."""
    with recording() as records:
        actual = step(ours, x)
    directions = [(s, "forward") for s in stages] + [(s, "backward") for s in stages[::-1]]
    assert stages_in(records) == directions
    theirs = step(copy.deepcopy(stock).float(), x)
    for name, expected in step(stock, x.double()).items():
        assert_close(actual[name], expected, "simd", name)
    for name in ("output", "input"):
        strides = zip(actual[name].shape, actual[name].stride(), theirs[name].stride(), strict=True)
        assert all(length == 1 or a == b for length, a, b in strides), name
    return actual, records
