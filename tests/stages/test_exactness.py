"""What is exact in a direct convolution stays exact: integers, zeros, masks and causality."""

import math

import pytest
import torch
from helpers import assert_close, error, to_layout
from odd_cases import rectified
from tolerances import TOLERANCES
from torch.nn import functional as F

import mkldnn_bn
from mkldnn_bn._core.settings import recording

pytestmark = pytest.mark.usefixtures("isa", "alone")


def results(x, weight, dy=None, convolve=None, **options):
    """The output, and with `dy` the gradients of the input and the weight."""
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = (convolve or getattr(F, f"conv{x.dim() - 2}d"))(x, weight, **options)
    return y.detach(), *(() if dy is None else torch.autograd.grad(y, [x, weight], dy))


def ours(*arguments, **options):
    with mkldnn_bn.enable(), recording() as records:
        found = results(*arguments, **options)
    assert {record.engine for record in records} == {"winograd"}
    return found


def exact(*tensors, **options):
    return results(*(each.double() for each in tensors), **options)


def integers(shape, low, high):
    return torch.randint(low, high + 1, shape).float()


def one_hot(shape, dim=1):
    return torch.zeros(shape).scatter_(dim, torch.rand(shape).argmax(dim, keepdim=True), 1)


def discs():
    side = torch.arange(-4.0, 5).square()
    return (side[:, None] + side <= 16).float().repeat(16, 16, 1, 1)


FIXED_POINT = {
    "erosion": lambda: (integers((2, 16, 48, 48), 0, 1), discs()),
    "motifs": lambda: (one_hot((8, 16, 500)), one_hot((64, 16, 12))),
    "signs": lambda: (torch.randn(8, 64, 16, 16).sign(), torch.randn(64, 64, 3, 3).sign()),
    "bytes": lambda: (integers((8, 64, 16, 16), 0, 255), integers((64, 64, 3, 3), -128, 127)),
    "patches": lambda: (
        integers((2, 8, 48, 48), 0, 255),
        one_hot((32, 8 * 49)).view(32, 8, 7, 7),
    ),
    "sixteenths": lambda: (integers((8, 32, 16, 16), 0, 9), integers((32, 32, 3, 3), 1, 9) / 16),
}


@pytest.mark.parametrize("kind", FIXED_POINT)
def test_fixed_point_filter_is_exact_in_all_three_passes(kind):
    x, weight = FIXED_POINT[kind]()
    padding = weight.shape[-1] // 2
    dy = integers(results(x, weight, padding=padding)[0].shape, -2, 2)
    found = (run(x, weight, dy, padding=padding) for run in (ours, exact))
    for got, expected in zip(*found, strict=True):
        assert torch.equal(got.double(), expected)


def test_integer_data_gives_a_learned_filter_an_exact_gradient():
    x, dy = integers((8, 32, 16, 16), 0, 255), torch.ones(8, 32, 16, 16)
    weight = torch.randn(32, 32, 3, 3)
    assert torch.equal(ours(x, weight, dy, padding=1)[2], exact(x, weight, dy, padding=1)[2])


def test_learned_filter_keeps_its_transforms():
    x, weight = torch.randn(8, 64, 16, 16), torch.randn(64, 64, 3, 3)
    weight[5], weight[:, 7], weight[1, 2, 0, 0] = 0, 0, 0  # dead channels, and a zero by chance
    with mkldnn_bn.enable(winograd=False):
        (direct,) = results(x, weight, padding=1)
    assert not torch.equal(ours(x, weight, padding=1)[0], direct)


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_weight_that_is_not_finite_acts_as_in_a_direct_sum(value):
    x, weight = torch.rand(8, 32, 16, 16), torch.randn(32, 32, 3, 3)
    x[:4], weight[29, 30, 1, 2] = 0, value
    torch.testing.assert_close(
        ours(x, weight)[0][:, 29], exact(x, weight)[0][:, 29].float(), equal_nan=True
    )


def test_infinite_weight_over_padding_gives_the_same_bits_on_any_thread_count():
    x, weight = torch.randn(1, 200, 66, 10), torch.randn(80, 40, 4, 4)
    weight[40, :, 0, 0], found = math.inf, []
    for threads in (1, 2, 7, 16):
        torch.set_num_threads(threads)
        with mkldnn_bn.enable():
            found.append(results(x.abs(), weight, padding=9, dilation=6, groups=5)[0].nan_to_num(7))
    assert all(torch.equal(each, found[0]) for each in found)


@pytest.mark.parametrize("channel", ["output", "input"])
@pytest.mark.parametrize("count", [1, 16])
def test_mask_of_some_channels_lets_nothing_through(channel, count):
    x, weight = torch.randn(8, 32, 16, 16), torch.randn(32, 32, 3, 3)
    dy = torch.zeros_like(x)
    if channel == "output":
        weight[:count, :, 2], dy[:, :count, 8] = 0, torch.randn(8, count, 16)
    else:
        weight[:, :count, 2], dy[:, :, 8] = 0, torch.randn(8, 32, 16)
    dx = ours(x, weight, dy, padding=1)[1][:, :count]
    assert not dx[:, :, 9].any()
    assert dx[:, :, 8].all()


def test_mask_of_one_input_channel_is_found_among_many_groups():
    x, weight = torch.randn(2, 2048, 12, 12), torch.randn(2048, 16, 3, 3)
    weight[48:64, 5, 2, 2] = 0  # too few zeros to pass for pruning
    dy = torch.zeros_like(x)
    dy[..., 5, 5] = torch.randn(2, 2048)
    dx = ours(x, weight, dy, padding=1, groups=128)[1][:, 53]
    assert not dx[:, 6, 6].any()
    assert dx[:, 5, 4:7].all()


def test_mask_is_found_in_a_channel_that_is_pruned_but_for_one_filter():
    x, weight = torch.randn(8, 64, 16, 16), torch.randn(64, 64, 3, 3)
    weight[3, 1:], weight[3, 0, 2, 2] = 0, 0
    before = ours(x, weight, padding=1)[0]
    x[..., 9, 9] += 1
    assert torch.equal(ours(x, weight, padding=1)[0][:, 3, 8, 8], before[:, 3, 8, 8])


def test_pruned_filter_gives_zeros_on_a_one_hot_input():
    weight = torch.randn(32, 32, 3, 3) * (torch.rand(32, 32, 3, 3) < 0.5)
    x = one_hot((8, 32 * 256)).view(8, 32, 16, 16) * 0.3
    assert torch.equal(ours(x, weight, padding=1)[0] == 0, exact(x, weight, padding=1)[0] == 0)


def sparse(shape, share):
    return torch.randn(shape) * (torch.rand(shape) < share)


def one_position(shape):
    dy = torch.zeros(shape)
    dy[..., 20] = torch.randn(shape[:-1])
    return dy


ZEROS = {
    "sparse": lambda: (sparse((8, 64, 32, 32), 0.01), sparse((8, 64, 32, 32), 0.01)),
    "one-hot": lambda: (one_hot((8, 32, 100)), one_position((8, 32, 100))),
    "one row": lambda: (
        F.pad(torch.randn(8, 32, 1, 40), (0, 0, 0, 39)),
        torch.randn(8, 32, 40, 40),
    ),
}


@pytest.mark.parametrize("kind", ZEROS)
def test_weight_whose_products_are_all_zero_has_no_gradient(kind):
    x, dy = ZEROS[kind]()
    weight = torch.randn(x.shape[1], x.shape[1], *[3] * (x.dim() - 2))
    got, expected = (run(x, weight, dy, padding=1)[2] for run in (ours, exact))
    assert (expected == 0).any()
    assert torch.equal(got == 0, expected == 0)
    assert_close(got, expected, "simd")


@pytest.mark.parametrize("place", range(8, 12))
@pytest.mark.parametrize("side", range(2))
def test_nan_that_meets_only_zeros_still_reaches_the_weights_gradient(side, place):
    pair = [torch.zeros(8, 32, 16, 16) for _ in range(2)]
    pair[0][0, :, 4, 4], pair[1][0, :, 5, 5] = torch.randn(2, 32)
    pair[side][1, 3, place, place] = math.nan
    weight = torch.randn(32, 32, 3, 3)
    got, expected = (run(pair[0], weight, pair[1], padding=1)[2] for run in (ours, exact))
    torch.testing.assert_close(got, expected.float(), equal_nan=True)


# The input's shape without its channels, the filter's size, and the options of the call.
GEOMETRIES = [
    ((3, 13, 13), (3, 3), {"padding": 1}),
    ((40, 7, 7), (3, 3), {"padding": 1}),
    ((1, 61, 50), (3, 3), {"padding": 1}),
    ((3, 22, 17), (3, 3), {"padding": 2, "dilation": 2}),
    ((3, 19, 21), (5, 5), {"padding": 2, "stride": 2}),
    ((3, 9, 11), (4, 4), {"padding": 1, "stride": 2, "convolve": F.conv_transpose2d}),
    ((4, 333), (15,), {"padding": 7}),
    ((4, 200), (5,), {}),
    ((1, 7, 10, 9), (3, 3, 3), {"padding": 1}),
]
GEOMETRIES += [(shape, size, {**options, "groups": 3}) for shape, size, options in GEOMETRIES]


def rectified_gradients(shape, size, options, background):
    """The operands, and the weight's gradient, which must have the same bits on any team."""
    channels, width = (96, 32) if "groups" in options else (72, 72)
    x = rectified((shape[0], channels, *shape[1:]), background)
    weight = torch.randn(channels, width, *size)
    operands = (x, weight, rectified(results(x, weight, **options)[0].shape, background))
    found = []
    for threads in (1, 7, 16, 2):
        torch.set_num_threads(threads)
        found.append(ours(*operands, **options)[2])
    assert all(torch.equal(each, found[0]) for each in found)
    return operands, found[0]


@pytest.mark.parametrize(("shape", "size", "options"), GEOMETRIES)
def test_nearly_dead_channels_leave_exact_zeros(shape, size, options):
    operands, got = rectified_gradients(shape, size, options, 0)
    expected = exact(*operands, **options)[2]
    assert (expected == 0).float().mean() > 0.05
    assert torch.equal(got == 0, expected == 0)
    assert_close(got, expected, "simd")
    assert not is_summed_directly(got, expected, operands, options)


@pytest.mark.parametrize(("shape", "size", "options"), GEOMETRIES)
def test_gradient_with_many_faint_taps_is_made_directly(shape, size, options):
    operands, got = rectified_gradients(shape, size, options, 1e-9)
    assert is_summed_directly(got, exact(*operands, **options)[2], operands, options)


@pytest.mark.parametrize("input_needs_gradient", [False, True])
@pytest.mark.parametrize("cls", [torch.nn.Conv2d, torch.nn.ConvTranspose2d])
def test_other_gradients_are_whole_when_the_weights_is_made_directly(cls, input_needs_gradient):
    conv = cls(72, 72, 3, padding=1)
    x, dy = (rectified((8, 72, 20, 20), 1e-9) for _ in range(2))
    found = []
    for dtype in (torch.float32, torch.float64):
        input = x.to(dtype).detach().requires_grad_(input_needs_gradient)
        leaves = [*conv.to(dtype).parameters(), *[input] * input_needs_gradient]
        with mkldnn_bn.enable():
            found.append(torch.autograd.grad(conv(input), leaves, dy.to(dtype)))
    for got, expected in zip(*found, strict=True):
        assert_close(got, expected, "simd")


def is_summed_directly(got, expected, operands, options):
    """Whether each tap is off by no more than the rounding of its own products."""
    terms = exact(*(each.abs() for each in operands), **options)[2]
    return ((got - expected).abs() <= 1e-5 * terms).all()


@pytest.mark.parametrize("height", [10, 30, 1e2, 1e3, 1e6])
def test_spikes_that_share_no_window_leave_the_weights_gradient_accurate(height):
    x, dy, weight = torch.randn(8, 64, 240), torch.randn(8, 64, 240), torch.randn(64, 64, 3)
    x[:, :, 48::48] *= height
    dy[:, :, 50::48] *= height
    got, expected = (run(x, weight, dy, padding=1)[2] for run in (ours, exact))
    assert_close(got, expected, "simd")
    assert height < 1e3 or error(got, expected) < 1e-6  # these are summed directly


@pytest.mark.parametrize("size", [15, 39])
def test_spike_on_a_flat_background_leaves_the_weights_gradient_accurate(size):
    x, dy = torch.randn(1, 16, 800), torch.randn(1, 24, 1).repeat(1, 1, 800) * 1e-3
    x[..., 20:], dy[..., 3] = x[..., 20:21], torch.randn(24)
    weight = torch.randn(24, 16, size)
    assert_close(*(run(x, weight, dy, padding=size // 2)[2] for run in (ours, exact)), "simd")


def test_spike_in_a_long_filters_window_leaves_the_output_accurate():
    """Each sample has one, since only about one spike in a thousand rounds badly."""
    x, weight = torch.randn(4096, 64, 20), torch.randn(16, 64, 15)
    x[range(len(x)), torch.randint(8, (len(x),)), torch.randint(20, (len(x),))] = 1000
    (actual,), (expected,) = (run(x, weight, padding=7) for run in (ours, exact))
    assert max(map(error, actual, expected)) < TOLERANCES["simd"]


@pytest.mark.parametrize("noise", [0, 1e-4])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    ("size", "layout"),
    [((3,), "contiguous"), ((5,), "contiguous"), ((3, 3), "contiguous"), ((3, 3), "channels_last")],
)
def test_filter_that_repeats_across_channels_is_accurate_on_data_that_does(
    size, layout, dim, noise
):
    """A sum's terms are then equal. Forward sums along one of the weight's first two axes, and
    backward along the other. The first 32 channels are small, and unlike one another."""
    sides = [400] if len(size) == 1 else [20, 20]
    x, dy = torch.randn(2, 2, 1, *sides).expand(2, 2, 256, *sides).contiguous()
    weight = torch.randn(256, 1, *size) * (1 + noise * torch.randn(256, 256, *size))
    weight[:, :32] = 0.01 * torch.randn(256, 32, *size)
    weight = to_layout(weight.transpose(1, dim), layout)
    found = (run(x, weight, dy, padding=size[0] // 2) for run in (ours, exact))
    for got, expected in zip(*found, strict=True):
        assert error(got, expected) < 5e-6  # as a direct sum is


def test_log_normal_data_leaves_the_weights_gradient_accurate():
    x, dy = ((3 * torch.randn(8, 64, 240)).exp() for _ in range(2))
    weight = torch.randn(64, 64, 3)
    assert error(*(run(x, weight, dy, padding=1)[2] for run in (ours, exact))) < 3e-6


def test_spike_reaches_only_the_taps_that_pair_it_with_something():
    x, dy = torch.randn(2, 8, 32, 16, 16)
    weight, x[3, 7, 0, 5] = torch.randn(32, 32, 3, 3), 1e20
    got, expected = (run(x, weight, dy, padding=1)[2] for run in (ours, exact))
    assert_close(got[:, :, 2], expected[:, :, 2], "simd")


# The filter's size, and the options of the call.
CAUSAL = [
    *[((size,), {}) for size in (2, 3, 4, 5, 6, 7, 8, 11, 15)],
    ((3,), {"padding": 2}),
    ((3,), {"padding": 16, "dilation": 8}),
    ((2,), {"dilation": 4}),
    ((8,), {"stride": 2}),
    ((7,), {"stride": 2}),
    ((8,), {"stride": 2, "convolve": F.conv_transpose1d}),
    ((2, 3), {"padding": (0, 1)}),
    ((3, 3), {"padding": (0, 1)}),
    ((3, 3, 3), {"padding": (0, 1, 1), "stride": (2, 1, 1)}),
]


@pytest.mark.parametrize(("size", "options"), CAUSAL)
def test_past_does_not_depend_on_the_future(size, options):
    """Time is the first axis. In backward, the future must not depend on the past."""
    sides = {1: (2, 64, 200), 2: (2, 64, 24, 12), 3: (1, 64, 16, 8, 8)}[len(size)]
    x, weight = torch.randn(sides), torch.randn(64, 64, *size)
    dy = torch.randn_like(results(x, weight, **options)[0])
    before = ours(x, weight, dy, **options)
    for now in range(5, 9):
        changed = [torch.zeros_like(x), torch.zeros_like(dy)]
        changed[0][:, :, -now:], changed[1][:, :, :now] = 1, 1
        reached = results(changed[0], torch.ones_like(weight), changed[1], **options)
        for later in (1, 0, 1e6, math.nan):
            pairs = zip((x, dy), changed, strict=True)
            other_x, other_dy = (a.where(b == 0, torch.randn_like(a) * later) for a, b in pairs)
            after = ours(other_x, weight, other_dy, **options)
            for got, expected, sees in zip(after[:2], before, reached, strict=False):
                assert torch.equal(got.where(sees == 0, 0), expected.where(sees == 0, 0)), later
    for got, expected in zip(before, exact(x, weight, dy, **options), strict=True):
        assert_close(got, expected, "simd")
