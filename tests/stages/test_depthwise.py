"""What the contract leaves to the depthwise back end: its filters, and its split."""

import copy
import itertools

import pytest
import torch
from chains import LAYOUTS, around, check, pair, stages_in, step
from helpers import assert_close, error
from splits import shares
from torch import nn

import mkldnn_bn
from mkldnn_bn._core.settings import recording

pytestmark = pytest.mark.usefixtures("any_size")
SHAPES = [(3, 19, 9, 11), (2, 32, 7, 7), (1, 5, 30, 131), (5, 48, 17, 8)]


def conv(channels, size=3, stride=1, **options):
    options = {"padding": size // 2, "bias": False, "groups": channels, **options}
    return nn.Conv2d(channels, channels, size, stride, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [3, 5, 7])
def test_every_filter_and_padding(isa, size, stride, layout):
    for shape in SHAPES:
        check(*pair(around(conv(shape[1], size, stride)), shape, layout), "depthwise")
    paddings = [(rows, size - 1 - rows) for rows in range(size)] + ["valid", "same"] * (stride == 1)
    for padding in paddings:
        model = around(conv(18, size, stride, padding=padding, bias=True), after=False)
        check(*pair(model, (2, 18, 12, 15), layout), "depthwise")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("size", "dilation"), [(3, 2), (3, 12), (5, 2), (5, 3), (7, 2)])
def test_dilated_filters(isa, size, dilation, layout):
    for shape in SHAPES:  # some are smaller than the filter's span
        model = around(conv(shape[1], size, dilation=dilation, padding="same"))
        check(*pair(model, shape, layout), "depthwise")
    widest = (size - 1) * dilation
    for padding in (0, (1, widest), (widest, 0)):
        model = around(conv(18, size, dilation=dilation, padding=padding, bias=True), after=False)
        check(*pair(model, (2, 18, 26, 29), layout), "depthwise")


@pytest.mark.parametrize("dilation", [1, 2, 3])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_each_row_meets_the_right_rows_of_the_filter(isa, size, stride, dilation):
    """Unlike the columns, the rows may be both strided and dilated."""
    span = (size - 1) * dilation + 1
    for padding in range(span):
        least = max(span - 2 * padding, 1)
        for height in (least, least + 1, least + 6):
            settings = ((size, 3), (stride, 1), (padding, 1), (dilation, 1))
            model = around(nn.Conv2d(8, 8, *settings, groups=8), after=False)
            check(*pair(model, (2, 8, height, 21)), "depthwise")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_large_mean_that_the_next_layer_removes_costs_no_more_than_in_stock(layout):
    """The output is rounded to float32, mean and all, before the layer removes that mean."""
    model = around(conv(32, padding=0), before=False)
    ours, wide, x = pair(model, (6, 32, 40, 30), layout, mean=1000)
    stock = copy.deepcopy(wide).float().to(memory_format=torch.contiguous_format)
    with recording() as records:
        actual = step(ours, x)
    assert len(stages_in(records)) == 2
    theirs, expected = step(stock, x.contiguous()), step(wide, x.double().contiguous())
    for name in ("output", "input", "0.weight"):
        assert error(actual[name], expected[name]) <= 2 * error(theirs[name], expected[name]), name
    for name in ("1.running_mean", "1.running_var"):
        assert_close(actual[name], expected[name], "simd", name)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dilation": 2, "stride": 2}, "dilated"),
        ({"dilation": 100, "padding": 100}, "dilation is too large"),
        ({"padding_mode": "reflect"}, "reflect"),
        ({"stride": 3}, "stride"),
        ({"padding": 3}, "padding"),
    ],
)
def test_other_convolutions_stay_torchs(options, reason):
    ours, stock, x = pair(around(conv(8, **options), after=False), (3, 8, 9, 9))
    check(ours, stock, x)
    assert reason in mkldnn_bn.explain(ours, x).convolutions[0].reason


def test_very_wide_image_stays_with_torch():
    """Each thread would keep several whole rows."""
    check(*pair(around(conv(4, 7)), (1, 4, 4, 50000), "contiguous"))


def test_gradient_of_an_nchw_chain_can_be_viewed():
    first, last = (nn.Conv2d(*channels, 1, bias=False) for channels in ((8, 32), (32, 8)))
    ours, stock, x = pair(nn.Sequential(first, *around(conv(32)), last), (4, 8, 64, 64), LAYOUTS[0])
    assert check(ours, stock, x, "pointwise", "depthwise", "pointwise")[0]["input"].is_contiguous()


@pytest.mark.parametrize("threads", [8, 56, 128])
@pytest.mark.parametrize("batch", [1, 32])
def test_no_thread_gets_much_more_than_its_share(isa, batch, threads):
    sizes = [(32, 112, 1), (96, 112, 2), (144, 56, 1), (240, 28, 1), (576, 14, 2), (960, 7, 1)]
    for (channels, side, stride), layout, backward in itertools.product(
        sizes, LAYOUTS, [False, True]
    ):
        shape = (batch, channels, side, side)
        work = shares(conv(channels, 3, stride), shape, layout, threads, backward)
        # A row of one vector of channels is the least that a thread can take.
        assert max(work) <= 1.25 * sum(work) / threads + 1, (channels, side, layout)


@pytest.mark.parametrize(
    ("size", "stride", "dilation"), [(5, 1, 1), (5, 2, 1), (4, 2, 1), (3, 1, 2)]
)
@pytest.mark.parametrize("corner", [0, -1])
def test_nan_in_a_corner_reaches_only_the_taps_that_see_it(isa, size, stride, dilation, corner):
    model = around(conv(8, size, stride, dilation=dilation), after=False).eval()
    ours, stock, x = pair(model, (2, 8, 11, 13))
    x[0, 0, corner, corner] = torch.nan
    with recording() as records:
        actual = step(ours, x)["2.weight"]
    assert stages_in(records)
    expected = step(stock, x.double())["2.weight"]
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_close(actual.nan_to_num(), expected.nan_to_num(), "simd")
