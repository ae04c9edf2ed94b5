"""What the contract leaves to the pooling back end: its windows, ties and NaN."""

import copy
import itertools
import random

import pytest
import torch
from chains import LAYOUTS, around, check, pair, penalty, stages_in, step, with_channels
from helpers import assert_close
from splits import shares
from torch import nn
from torch.nn import functional as F

import mkldnn_bn
from mkldnn_bn._core.settings import recording

pytestmark = pytest.mark.usefixtures("any_size")


def pooled(pool, shape, layout="channels_last", **options):
    """LeakyReLU keeps the order of the values, so float32 and float64 find the same maxima."""
    options = {"after": False, "activation": nn.LeakyReLU, **options}
    return pair(around(with_channels(pool, shape[1]), **options), shape, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("cls", [nn.MaxPool2d, nn.AvgPool2d])
def test_any_window(isa, cls, layout):
    draw = random.Random(0)
    for _ in range(25):
        size = tuple(draw.choice([1, 2, 3, 5]) for _ in range(2))
        stride = tuple(draw.randint(1, 4) for _ in range(2))
        padding = tuple(draw.randint(0, n // 2) for n in size)
        options = {"ceil_mode": draw.random() < 0.5}
        if cls is nn.AvgPool2d:
            options["count_include_pad"] = draw.random() < 0.5
        shape = (2, draw.choice([3, 16, 21]), draw.choice([5, 14, 47]), draw.choice([5, 8, 120]))
        pool = cls(size, stride, padding, **options)
        # A layer on both sides would leave the first one's gradients little but rounding.
        first = draw.random() < 0.7
        check(*pooled(pool, shape, layout, before=first, after=not first), "pooling")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [1, (2, 5)])
def test_adaptive_average(isa, layout, size):
    for shape in [(4, 40, 2, 5), (3, 19, 200, 150)]:
        check(*pooled(nn.AdaptiveAvgPool2d(size), shape, layout), "pooling")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ties_and_nan_go_where_stock_sends_them(isa, layout):
    ours, stock, x = pooled(nn.MaxPool2d(3, 2, 1), (3, 19, 12, 11), layout, activation=nn.Identity)
    x.copy_(torch.tensor([0, 1, 2, 1, torch.nan, -torch.inf])[torch.randint(6, x.shape)])
    x[0, :, :5], x[1] = -torch.inf, x[1].nan_to_num(2)
    with recording() as records:
        actual = step(ours.eval(), x)
    assert len(stages_in(records)) == 2
    expected = step(stock.float().eval(), x)
    for name in ("output", "input"):
        torch.testing.assert_close(actual[name], expected[name], equal_nan=True)


def test_maximum_has_second_derivatives():
    ours, stock, x = pooled(nn.MaxPool2d(3, 2, 1), (3, 8, 9, 9))
    actual = step(ours, x, lambda x: penalty(ours, x))
    for name, expected in step(stock, x.double(), lambda x: penalty(stock, x)).items():
        assert_close(actual[name], expected, "simd", name)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm2d(8) for _ in range(3))

    def forward(self, x):
        a = F.max_pool2d(F.leaky_relu(self.norms[0](x)), 2)
        b = F.avg_pool2d(F.silu(self.norms[1](x)), kernel_size=8, stride=1)
        return a * b * F.adaptive_avg_pool2d(F.silu(self.norms[2](x)), (1, 1))


def test_functions_fuse_as_modules_do():
    check(*pair(Functional(), (3, 8, 14, 14)), *["pooling"] * 3)


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(2, dilation=2),
        nn.MaxPool2d([2, 2]),
        nn.MaxPool2d(17, 1),
        nn.AvgPool2d(2, divisor_override=3),
        nn.AdaptiveAvgPool2d(7),
        nn.AdaptiveAvgPool2d((None, 1)),
    ],
)
def test_other_pools_stay_torchs(pool):
    check(*pooled(copy.deepcopy(pool), (2, 8, 20, 20)))


@pytest.mark.parametrize(
    ("pool", "side", "dtype", "is_ours"),
    [
        (nn.MaxPool2d(3, 2, 1), 128, torch.float32, True),
        (nn.MaxPool2d(3, 2, 1), 128, torch.bfloat16, False),
        (nn.MaxPool2d(5, 1, 2), 128, torch.float32, False),
        (nn.AvgPool2d(2), 28, torch.float32, False),
        (nn.AdaptiveAvgPool2d(1), 28, torch.bfloat16, True),
    ],
)
def test_channels_last_pools_on_which_torch_is_faster_stay_torchs(
    pool, side, dtype, is_ours, monkeypatch
):
    monkeypatch.undo()
    model = mkldnn_bn.convert(nn.Sequential(nn.BatchNorm2d(64), nn.ReLU(), pool))
    with recording() as records:
        model(torch.randn(4, side, side, 64, dtype=dtype).movedim(-1, 1))
    assert [record.engine for record in records if record.is_stage] == ["pooling"] * is_ours


@pytest.mark.parametrize("window", [(9,), (0,), (2, 0), (2, 2, 2), (2, 2, -1), (2.0,)])
def test_wrong_window_raises_what_stock_raises(window):
    ours, stock, x = pooled(nn.MaxPool2d(*window), (2, 8, 5, 5))
    with pytest.raises((RuntimeError, TypeError)) as expected:
        stock(x.double())
    with pytest.raises(expected.type):
        ours(x)


@pytest.mark.parametrize("threads", [8, 56, 128])
@pytest.mark.parametrize("batch", [1, 32])
def test_no_thread_gets_much_more_than_its_share(isa, batch, threads):
    cases = [(nn.MaxPool2d(3, 2, 1), (64, 112, 112)), (nn.AdaptiveAvgPool2d(1), (1280, 7, 7))]
    for (pool, shape), layout, backward in itertools.product(cases, LAYOUTS, [False, True]):
        work = shares(pool, (batch, *shape), layout, threads, backward)
        assert max(work) <= 1.25 * sum(work) / threads + 1, (shape, layout)


def test_window_that_torch_refuses_leaves_an_equal_one_working():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm2d(8)

        def forward(self, x):
            return F.avg_pool2d(self.norm(x), self.window)

    ours, stock, x = pair(Model(), (3, 8, 14, 14))
    ours.window = (7.0, 7.0)
    with pytest.raises(TypeError):
        ours.eval()(x)
    ours.window = stock.window = (7, 7)
    check(ours.train(), stock, x, "pooling")
