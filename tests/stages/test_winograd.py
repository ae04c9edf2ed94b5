"""What the contract leaves to the Winograd back end: its shapes, its tiles, and its split."""

import copy
import pickle
import random

import pytest
import torch
from chains import LAYOUTS, around, check, pair, step
from torch import nn

import mkldnn_bn

pytestmark = pytest.mark.usefixtures("any_size")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(3))
def test_any_channels_size_and_padding(isa, layout, seed):
    draw = random.Random(seed)
    for _ in range(8):
        channels = [draw.choice([2, 3, 8, 17, 33, 70, 130]) for _ in range(2)]
        padding = draw.choice(["same", "valid", 1, (0, 1), (1, 0)])
        sides = [draw.choice([4, 5, 7, 13, 16, 38]) for _ in range(2)]
        model = around(nn.Conv2d(*channels, 3, padding=padding), after=False)
        check(*pair(model, (draw.randint(1, 4), channels[0], *sides), layout), "winograd")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("channels", "sides"), [((1, 20), (9, 9)), ((20, 1), (9, 9)), ((8, 8), (1, 1))]
)
def test_axes_of_length_one(layout, channels, sides):
    model = around(nn.Conv2d(*channels, 3, padding=1, bias=False))
    if channels[1] == 1:
        # A lone parameter's gradient is one sum of random signs. It can come out near zero, and
        # then has no magnitude to measure an error by. The same sums enter the input's gradient.
        model[3] = nn.BatchNorm2d(1, affine=False)
    # On one position, only the middle tap sees more than padding.
    check(
        *pair(model, (16, channels[0], *sides), layout), "direct" if sides == (1, 1) else "winograd"
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("size", "padding"),
    [(3, 1), (3, "same"), (3, 0), (3, (0, 1, 0)), (3, (1, 0, 1)), ((1, 3, 3), (0, 1, 1))],
)
def test_volumes(isa, layout, size, padding):
    for bias in (False, True):
        model = around(nn.Conv3d(19, 22, size, padding=padding, bias=bias), after=not bias)
        check(*pair(model, (2, 19, 5, 9, 14), layout), "winograd")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pointwise_volumes(layout):
    check(*pair(around(nn.Conv3d(19, 22, 1, bias=False)), (2, 19, 5, 9, 14), layout), "pointwise")


def test_input_in_channels_last_with_an_nchw_weight():
    ours, stock, x = pair(around(nn.Conv2d(20, 24, 3, bias=False)), (2, 20, 9, 9), LAYOUTS[0])
    check(ours, stock, x.contiguous(memory_format=torch.channels_last), "winograd")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 512, 7, 7), (12, 16, 160, 200)])
def test_many_channels_or_positions_have_the_same_bits_on_any_thread_count(layout, shape):
    model = around(nn.Conv2d(shape[1], shape[1], 3, padding=1, bias=False))
    ours, stock, x = pair(model, shape, layout)
    torch.set_num_threads(29)
    crowded = step(copy.deepcopy(ours), x)
    torch.set_num_threads(2)
    for name, value in check(ours, stock, x, "winograd")[0].items():
        assert torch.equal(value, crowded[name]), name


@pytest.mark.parametrize(
    ("shape", "transforms"),
    [
        ((32, 64, 56, 56), True),
        ((1, 64, 7, 7), False),
        ((1, 512, 3, 3), False),
        ((32, 1, 56, 56), False),
    ],
)
def test_kinds_of_shape_on_which_it_is_slower_do_without_it(shape, transforms, monkeypatch):
    monkeypatch.undo()
    ours, _, x = pair(around(nn.Conv2d(shape[1], shape[1], 3, padding=1)), shape)
    assert (mkldnn_bn.explain(ours, x).convolutions[0].engine == "winograd") == transforms


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"padding": 1, "padding_mode": "circular"}, "circular"),
        ({"stride": 9}, "very large"),
        ({"stride": 2, "dilation": 20, "padding": 20}, "widely dilated"),
    ],
)
def test_other_convolutions_stay_torchs(options, reason):
    conv = nn.Conv2d(8, 8, **{"kernel_size": 3, "bias": False, **options})
    ours, stock, x = pair(around(conv), (9, 8, 19, 19))
    check(ours, stock, x)
    assert reason in mkldnn_bn.explain(ours, x).convolutions[0].reason


def test_it_can_be_turned_off_for_one_model_and_its_copies():
    model = around(nn.Conv2d(8, 8, 3, bias=False))
    ours, stock, x = pair(model, (3, 8, 9, 9), winograd=False)
    for each in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        check(each, copy.deepcopy(stock), x, "direct")
    check(*pair(model, (3, 8, 9, 9)), "winograd")
    check(
        mkldnn_bn.convert(mkldnn_bn.convert(copy.deepcopy(stock).float(), winograd=False)),
        stock,
        x,
        "winograd",
    )
