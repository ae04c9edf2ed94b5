"""An image with one position or one channel is both contiguous and channels-last. Its strides
still decide the layout of the larger tensors that come from it, and so dropout's mask."""

import copy

import pytest
import torch
from chains import pair, stages_in
from helpers import assert_close
from models import Fixed
from torch import nn

import mkldnn_bn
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
