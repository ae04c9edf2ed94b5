"""Tensors that pass for either layout, such as an image with one position or one channel. Their
strides still decide the layout of the larger tensors that come from them, and so dropout's mask."""

import copy
import random

import pytest
import torch
from chains import pair, stages_in
from helpers import assert_close
from models import Fixed
from torch import nn
from torch.nn import functional as F

import mkldnn_bn
from mkldnn_bn import _compat
from mkldnn_bn._core.settings import recording

pytestmark = pytest.mark.usefixtures("alone")
SHAPES = [(3, 16, 1, 1), (3, 1, 4, 4)]


class AddedInPlace(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm, self.conv = nn.BatchNorm2d(channels), nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        y = self.conv(x)
        y += self.norm(x)
        return y


def check_enlarged(layers, shape, differentiated):
    """The enlarging weight is NCHW, so that only its input can make its output channels-last."""
    model = nn.Sequential(*layers, nn.ConvTranspose2d(shape[1], 4, 3))
    ours, stock, x = pair(model, shape, "contiguous")
    x = torch.empty(shape, memory_format=torch.channels_last).copy_(x)
    with torch.set_grad_enabled(differentiated), recording() as records:
        actual = ours(x)
        assert len(stages_in(records)) == 2
        assert actual.stride() == copy.deepcopy(stock).float()(x).stride()
    assert_close(actual, stock(x.double()), "simd")


@pytest.mark.parametrize("differentiated", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("inplace", [True, False])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish])
def test_activation_after_a_stage(activation, inplace, shape, differentiated):
    conv = nn.Conv2d(shape[1], shape[1], 1)
    conv.unused = nn.BatchNorm1d(1)  # so that there is something to convert
    check_enlarged([conv, activation(inplace=inplace)], shape, differentiated)


@pytest.mark.parametrize("differentiated", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_norm_that_is_added_in_place(shape, differentiated):
    check_enlarged([AddedInPlace(shape[1])], shape, differentiated)


@pytest.mark.parametrize("differentiated", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_frozen_class(shape, differentiated):
    mkldnn_bn.register_frozen(Fixed)
    check_enlarged([nn.Conv2d(shape[1], shape[1], 1), Fixed(shape[1])], shape, differentiated)


def channels_last(*shape):
    return torch.empty(shape, memory_format=torch.channels_last).normal_()


WITH_GAPS = {
    "expanded": lambda: channels_last(1, 16, 8, 8).expand(4, -1, -1, -1),
    "one channel": lambda: channels_last(4, 3, 8, 8)[:, :1],
    "some channels of one position": lambda: channels_last(4, 32, 1, 1)[:, :16],
    "one position": lambda: channels_last(4, 16, 3, 3)[..., 1:2, 1:2],
}


class Following(nn.Module):
    def __init__(self, norm, follow):
        super().__init__()
        self.norm, self.follow = norm, follow

    def forward(self, x):
        if self.follow == "add":
            y = self.norm(x.clone(memory_format=torch.contiguous_format)) + x
        else:
            y = F.silu(self.norm(x), inplace=self.follow == "in place")
        return F.interpolate(y, (3, 3))


@pytest.mark.parametrize("differentiated", [True, False])
@pytest.mark.parametrize("follow", ["activation", "in place", "add"])
@pytest.mark.parametrize("kind", ["training", "frozen", "group"])
@pytest.mark.parametrize("name", WITH_GAPS)
def test_norm_of_a_tensor_with_gaps(name, kind, follow, differentiated):
    x = WITH_GAPS[name]()
    norm = nn.GroupNorm(1, x.shape[1]) if kind == "group" else nn.BatchNorm2d(x.shape[1])
    stock = Following(norm, follow).train(kind != "frozen").requires_grad_(kind != "frozen")
    ours = mkldnn_bn.convert(copy.deepcopy(stock))
    with torch.set_grad_enabled(differentiated):
        actual, expected = ours(x), stock(x)
    assert actual.stride() == expected.stride()
    assert_close(actual, stock.double()(x.double()), "simd")


@pytest.mark.parametrize("rank", [4, 5])
def test_suggested_layout_is_that_of_torchs_kernels(rank):
    draw, values, seen = random.Random(rank), torch.zeros(1000), set()
    for _ in range(3000):
        shape = [draw.choice([1, 1, 2, 3]) for _ in range(rank)]
        strides = list(torch.empty(shape[0], *shape[2:], shape[1]).movedim(-1, 1).stride())
        strides[draw.randrange(rank)] = draw.choice([0, 1, 2, 3, 6, 27])
        x = values.as_strided(shape, strides)
        enlarged = F.interpolate(x, [2] * (rank - 2))
        suggested = _compat.suggest_memory_format(x)
        assert enlarged.stride() == torch.empty(enlarged.shape, memory_format=suggested).stride()
        seen.add(suggested)
    assert len(seen) == 2
