"""A convolution through Winograd's transforms is as local as a direct one."""

import copy
import math
import random

import pytest
import torch
from chains import LAYOUTS, Bare, pair, stages_in, step
from geometries import random_convolution
from helpers import assert_close, error
from torch import nn

from mkldnn_bn._core.settings import recording

pytestmark = [
    pytest.mark.usefixtures("any_size"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]
SEEDS = range(3)


def results(model, x, dy):
    """The output, and the gradients of the input and the weight."""
    x = x.detach().requires_grad_()
    y = model(x)
    return y.detach(), *torch.autograd.grad(y, [x, model.conv.weight], dy.to(y.dtype))


def transformed(seed, count=10):
    """Random convolutions that use transforms: ours, the float64 one, an input and a gradient.
    Those of the last seed have groups."""
    draw = random.Random(seed)
    options = {"groups": [2, 3], "widths": [16, 16, 32]} if seed == SEEDS[-1] else {"groups": [1]}
    while count:
        conv, shape = random_convolution(draw, **options)
        ours, stock, x = pair(Bare(conv), shape, draw.choice(LAYOUTS))
        with recording() as records:
            dy = torch.randn_like(ours(x))
        if stages_in(records) == [("winograd", "forward")]:
            count -= 1
            yield ours, stock, x, dy


def some_positions(tensor, share, groups=1):
    """Each group of channels has its own."""
    chosen = torch.rand(len(tensor), groups, *tensor.shape[2:]) < share
    return chosen.repeat_interleave(tensor.shape[1] // groups, 1)


def flat(tensor, sides):
    """It has the same channels at every position."""
    return torch.randn(1, tensor.shape[1], *[1] * len(sides)).repeat(2, 1, *sides)


def reach(stock, x, dy):
    """Which outputs have a window that holds a marked input, and the same for the gradients."""
    ones = copy.deepcopy(stock)
    ones.conv.bias = None
    ones.conv.weight.data.fill_(1)
    return [each > 0 for each in results(ones, x.double(), dy)]


@pytest.mark.usefixtures("alone", "isa")
@pytest.mark.parametrize("seed", SEEDS)
class TestAnyGeometry:
    @pytest.mark.parametrize("value", [math.nan, math.inf, 1e20])
    def test_bad_value_reaches_only_the_windows_that_hold_it(self, seed, value):
        for ours, stock, x, dy in transformed(seed):
            bad = [some_positions(each, 0.01, ours.conv.groups) for each in (x, dy)]
            actual = results(ours, x.masked_fill(bad[0], value), dy.masked_fill(bad[1], value))
            expected = results(stock, x.double(), dy)
            for got, clean, reached in zip(actual[:2], expected, reach(stock, *bad), strict=False):
                assert_close(got.where(~reached, 0), clean.where(~reached, 0), "simd")
                assert math.isfinite(value) or not got[reached].isfinite().any()

    def test_nan_in_a_corner_reaches_only_the_taps_that_see_it(self, seed):
        for ours, stock, x, dy in transformed(seed):
            if not ours.conv.transposed:  # whose padding torch multiplies by the input too
                x[(0,) * x.dim()] = math.nan
                reached = reach(stock, x.isnan(), torch.ones_like(dy))[2]
                assert torch.equal(results(ours, x, dy)[2].isnan(), reached), ours

    def test_window_of_zeros_gives_exactly_the_bias(self, seed):
        for ours, stock, x, dy in transformed(seed):
            x, dy = (each * some_positions(each, 0.02, ours.conv.groups) for each in (x, dy))
            (y, dx, _), (to_y, to_dx, _) = results(ours, x, dy), reach(stock, x != 0, dy != 0)
            bias = 0 if ours.conv.bias is None else ours.conv.bias.view(-1, *[1] * (x.dim() - 2))
            assert not (y - bias)[~to_y].any(), ours
            assert not dx[~to_dx].any(), ours
            for got, expected in zip((y, dx), results(stock, x.double(), dy), strict=False):
                assert_close(got, expected, "simd")

    def test_equal_flat_windows_give_equal_bits(self, seed):
        for ours, stock, x, dy in transformed(seed):
            margin = max(ours.conv.dilation) * max(ours.conv.kernel_size)
            x = flat(x, [n + 2 * margin for n in x.shape[2:]] if x.dim() < 5 else x.shape[2:])
            dy = flat(dy, ours(x).shape[2:])
            for each in (x, dy):  # only the last group is flat
                each[:, : -each.shape[1] // ours.conv.groups].normal_()
            actual = results(ours, x, dy)
            for got, expected in zip(actual[:2], results(stock, x.double(), dy), strict=False):
                assert_close(got, expected, "simd")
                inside = (0, -1, *[slice(margin, -margin)] * (x.dim() - 2))  # sees no padding
                values, order = expected[inside].flatten().sort()
                ties = values.diff().abs() < 1e-12
                assert not got[inside].flatten()[order].diff()[ties].any(), ours

    def test_flat_regions_have_the_same_bits_on_any_thread_count(self, seed):
        for ours, stock, x, dy in transformed(seed):
            x, dy = (
                each.where(some_positions(each, 0.03, ours.conv.groups), 0.3) for each in (x, dy)
            )
            torch.set_num_threads(5)
            crowded = results(ours, x, dy)
            torch.set_num_threads(2)
            found = zip(results(ours, x, dy), crowded, results(stock, x.double(), dy), strict=True)
            for got, other, expected in found:
                assert torch.equal(got, other)
                assert_close(got, expected, "simd")


@pytest.mark.usefixtures("alone", "isa")
@pytest.mark.parametrize("dilation", [6, 12, 24])
@pytest.mark.parametrize("shape", [(2, 32, 64, 64), (2, 32, 96)])
def test_widely_dilated_filter_adds_every_tap_on_flat_data(dilation, shape):
    conv = getattr(nn, f"Conv{len(shape) - 2}d")(32, 32, 3, padding=dilation, dilation=dilation)
    ours, stock, x = pair(Bare(conv), shape)
    x, dy = x.fill_(1), torch.ones(shape)
    with recording() as records:
        actual = results(ours, x, dy)
    assert stages_in(records) == [("winograd", "forward"), ("winograd", "backward")]
    for got, expected in zip(actual, results(stock, x.double(), dy), strict=True):
        assert_close(got, expected, "simd")


def ran_winograd(ours, x, call=None):
    with recording() as records:
        found = step(ours, x, call)
    assert ("winograd", "forward") in stages_in(records)
    return found


def blocks(count, norm=nn.BatchNorm2d, padding=1, width=16):
    def block():
        return nn.Conv2d(width, width, 3, padding=padding), norm(width), nn.ReLU()

    return nn.Sequential(*(module for _ in range(count) for module in block()))


def test_blank_image_stays_flat_through_instance_norms():
    model = blocks(5, lambda c: nn.InstanceNorm2d(c, affine=True), padding=0, width=32)
    for norm in model[1::3]:
        norm.bias.data.uniform_(0.2, 0.4)
    ours, _, x = pair(model, (2, 32, 42, 42))
    y = ran_winograd(ours, x.zero_())["output"]
    assert torch.equal(y, y[..., :1, :1].expand_as(y))


@pytest.mark.parametrize("value", [math.nan, 1e20])
def test_hole_stays_inside_the_receptive_field(value):
    ours, stock, x = pair(blocks(9).eval(), (1, 16, 48, 48))
    expected, outside = stock(x.double()), torch.ones(48, 48, dtype=torch.bool)
    x[..., 20:25, 20:25], outside[11:34, 11:34] = value, False
    y = ran_winograd(ours, x)["output"]
    assert_close(y[..., outside], expected[..., outside], "simd")
    assert y[0, 0].isnan().sum() == (529 if math.isnan(value) else 0)


def test_gradient_of_one_pixel_is_as_wide_as_its_receptive_field():
    ours, _, x = pair(blocks(9).eval(), (1, 16, 48, 48))
    dx = ran_winograd(ours, x, lambda x: ours(x)[..., 24, 24])["input"]
    assert dx.abs().sum((0, 1, 2)).count_nonzero() == 19


def test_ties_on_a_background_stay_ties_for_a_max_pool():
    ours, stock, x = pair(blocks(2).append(nn.MaxPool2d(2)), (4, 16, 28, 28))
    x[..., :12, :], x[..., 15:, :], x[..., :6], x[..., 22:] = 0, 0, 0, 0
    actual, expected = ran_winograd(ours, x)["input"], step(stock, x.double())["input"]
    assert torch.cosine_similarity(actual.flatten().double(), expected.flatten(), 0) > 0.99


def test_sparse_input_under_fresh_statistics_has_the_right_bias_gradients():
    model = blocks(2).eval()
    for conv in model[::3]:
        conv.bias = None
    ours, stock, x = pair(model, (4, 16, 28, 28))
    for norm in (*ours[1::3], *stock[1::3]):
        norm.reset_parameters()
    x *= some_positions(x, 0.02)
    actual = ran_winograd(ours, x)
    for name, expected in step(stock, x.double()).items():
        assert_close(actual[name], expected, "simd", name)


@pytest.mark.usefixtures("alone")
class TestOneConvolution:
    def pair(self):
        return pair(Bare(nn.Conv2d(16, 16, 3, padding=1, bias=False)), (2, 16, 20, 20))

    def test_very_large_inputs_give_finite_outputs(self):
        ours, stock, x = self.pair()
        assert error(ran_winograd(ours, x * 3e37)["output"], stock(x.double() * 3e37)) < 1e-5

    def test_positive_terms_give_no_negative_sum(self):
        ours, _, x = self.pair()
        ours.conv.weight.data.abs_()
        x = x.abs() * (torch.rand_like(x) < 0.002)
        assert ran_winograd(ours, x)["output"].min() == 0

    def test_tap_that_sees_only_zeros_has_no_gradient(self):
        ours, _, x = self.pair()
        x[:, 3, 1:] = 0  # the filter's last row never lies on the first row of the input
        gradient = ran_winograd(ours, x)["conv.weight"]
        assert not gradient[:, 3, 2].any()
        assert gradient[:, 3, :2].all()

    def test_later_rows_do_not_reach_a_masked_filters_output(self):
        ours, _, x = self.pair()
        ours.conv.weight.data[:, :, 2] = 0
        before = ran_winograd(ours, x)["output"]
        x[:, :, 10:] += 1
        assert torch.equal(ours(x)[:, :, :10], before[:, :, :10])
