"""Random convolutions and pools of every geometry, each between norm layers."""

import copy
import math
import random

import pytest
import torch
from chains import (
    LAYOUTS,
    SERIAL_VALUES,
    around,
    check,
    pair,
    penalty,
    stages_in,
    step,
    with_channels,
)
from geometries import random_convolution
from helpers import assert_close, to_layout
from torch import nn

import mkldnn_bn
from mkldnn_bn._core.settings import recording
from mkldnn_bn._stages import dense

pytestmark = [
    pytest.mark.usefixtures("any_size"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]


def check_any(model, shape, layout, engines):
    """It runs as a stage, with the same bits on another number of threads. Returns its engine."""
    values = math.prod(shape) + copy.deepcopy(model)(torch.randn(shape)).numel()
    shape = (shape[0] * (SERIAL_VALUES // values + 1), *shape[1:])
    ours, stock, x = pair(model, shape, layout)
    torch.set_num_threads(7)
    with recording() as records:
        crowded = step(copy.deepcopy(ours), x)
    torch.set_num_threads(2)
    assert stages_in(records), (model, shape)
    engine = stages_in(records)[0][0]
    assert engine in engines, (model, shape)
    for name, value in check(ours, stock, x, engine)[0].items():
        assert torch.equal(value, crowded[name]), (name, model, shape)
    return engine


@pytest.mark.parametrize("handicap", [1e-3, math.inf])
@pytest.mark.parametrize("seed", range(4))
def test_dense_convolutions(isa, seed, handicap, monkeypatch):
    monkeypatch.setattr(dense, "HANDICAP", handicap)
    draw, seen = random.Random(seed), set()
    for _ in range(25):
        conv, shape = random_convolution(draw)
        # A layer on both sides can leave the first one's bias a gradient of little but rounding.
        first = conv.bias is not None or draw.random() < 0.5
        model = around(conv, before=first, after=not first)
        seen.add(check_any(model, shape, draw.choice(LAYOUTS), ("winograd", "direct", "pointwise")))
    assert ("winograd" in seen) == (handicap < 1)


@pytest.mark.parametrize("seed", range(2))
def test_depthwise_convolutions(isa, seed):
    draw = random.Random(seed)
    for _ in range(30):
        rank, channels = draw.choice([1, 2]), draw.choice([3, 16, 21])
        size = [draw.choice([1, 2, 3, 4, 6, 9, 33 if rank == 1 else 5]) for _ in range(rank)]
        stride = [draw.choice([1, 2]) for _ in range(rank)]
        dilation = [draw.choice([1, 1, 3]) if s == 1 else 1 for s in stride]
        spans = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
        padding = (
            "same"
            if max(stride) == 1 and draw.random() < 0.5
            else [draw.randrange(n) for n in spans]
        )
        conv = getattr(nn, f"Conv{rank}d")(
            channels, channels, size, stride, padding, dilation, channels
        )
        shape = (3, channels, *(n + draw.choice([2, 9, 30]) for n in spans))
        check_any(around(conv, after=False), shape, draw.choice(LAYOUTS), ["depthwise"])


@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("kind", ["MaxPool", "AvgPool", "AdaptiveAvgPool"])
def test_pools(isa, kind, rank):
    draw = random.Random(rank)
    for _ in range(12):
        size = tuple(draw.choice([1, 2, 3, 5]) for _ in range(rank))
        window = (
            size,
            tuple(draw.randint(1, 3) for _ in size),
            tuple(draw.randint(0, n // 2) for n in size),
        )
        options = {"ceil_mode": draw.random() < 0.5}
        if kind == "AvgPool":
            options["count_include_pad"] = draw.random() < 0.5
        cls = getattr(nn, f"{kind}{rank}d")
        pool = cls(draw.choice([1, 2])) if "Adaptive" in kind else cls(*window, **options)
        shape = (
            2,
            draw.choice([3, 21]),
            *(draw.choice([6, 14, 600 if rank == 1 else 34]) for _ in size),
        )
        # LeakyReLU keeps the order of the values, so float32 and float64 find the same maxima.
        model = around(with_channels(pool, shape[1]), after=False, activation=nn.LeakyReLU)
        check_any(model, shape, draw.choice(LAYOUTS), ["pooling"])


@pytest.mark.parametrize("sides", [(16000, 1), (16000,)])
def test_long_average_is_not_one_float32_sum(sides):
    pool = with_channels(getattr(nn, f"AdaptiveAvgPool{len(sides)}d")(1), 4)
    ours, stock, x = pair(around(pool, after=False).eval(), (2, 4, *sides), "contiguous")
    check(ours, stock, x.fill_(0.7), "pooling")


@pytest.mark.parametrize(
    ("make", "sides"),
    [
        (lambda: nn.Conv1d(8, 9, 4, padding="same", bias=False), (20,)),
        (lambda: nn.ConvTranspose2d(8, 9, 3, 2, 1, 1, bias=False), (6, 7)),
        (lambda: with_channels(nn.MaxPool1d(3, 2, 1), 8), (20,)),
        (lambda: with_channels(nn.AvgPool3d(2), 8), (4, 6, 6)),
    ],
)
def test_second_derivatives(make, sides):
    ours, stock, x = pair(around(make(), activation=nn.ELU), (4, 8, *sides), "contiguous")
    with recording() as records:
        actual = step(ours, x, lambda x: penalty(ours, x))
    assert stages_in(records)
    for name, expected in step(stock, x.double(), lambda x: penalty(stock, x)).items():
        assert_close(actual[name], expected, "simd", name)


@pytest.mark.parametrize("dilation", [6, 8, 12, 24, 36])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_widely_dilated_filters_leave_out_their_padding(isa, dilation, layout, monkeypatch):
    monkeypatch.setattr(dense, "HANDICAP", math.inf)
    conv = nn.Conv2d(20, 70, 3, padding=dilation, dilation=dilation, bias=False)
    check_any(around(conv), (2, 20, 14, 32), layout, ["direct"])


@pytest.mark.parametrize(("size", "engine"), [(1, "pointwise"), (3, "winograd")])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_narrow_layer_with_hundreds_of_chunks(size, engine, layout):
    conv = nn.Conv2d(16, 16, size, padding="same", bias=False)
    check_any(around(conv, activation=nn.SiLU), (3, 16, 90 * size, 331), layout, [engine])


@pytest.mark.parametrize("activation", [nn.ReLU, lambda: nn.LeakyReLU(0.2, inplace=True)])
@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("training", [True, False])
def test_convolution_then_activation_then_norm(isa, activation, groups, training):
    def unit():
        return nn.Conv1d(16, 16, 5, groups=groups), activation(), nn.BatchNorm1d(16)

    model = nn.Sequential(*unit(), *unit()).train(training)
    # An input with a mean would leave some channels of the next convolution all but dead.
    model[2] = nn.BatchNorm1d(16, affine=False).train(training)
    ours, stock, x = pair(model, (3, 16, 40), mean=0)
    engine = "winograd" if groups == 1 else "depthwise"
    with torch.profiler.profile() as profile:
        copy.deepcopy(ours)(x)
    assert any("relu" in event.name for event in profile.events()) != training
    check(ours, stock, x, engine, engine)
    actual = step(ours, x, lambda x: penalty(ours, x))
    for name, expected in step(stock, x.double(), lambda x: penalty(stock, x)).items():
        assert_close(actual[name], expected, "simd", name)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("sides", [(1,), (1, 8), (8, 1), (1, 8, 8), (8, 8, 1), (1, 1, 2)])
def test_even_filter_with_same_padding_on_an_axis_of_one_position(sides, size, layout):
    conv = getattr(nn, f"Conv{len(sides)}d")(16, 16, size, padding="same")
    check_any(around(conv, after=False), (2, 16, *sides), layout, ("winograd", "direct"))


def test_same_padding_with_a_stride_raises_as_in_stock():
    ours, stock, x = pair(around(nn.Conv2d(8, 8, 3, padding="same")), (2, 8, 9, 9))
    for model, input in ((ours, x), (stock, x.double())):
        model[2].stride = (2, 2)
        with pytest.raises(RuntimeError, match="not supported for strided"):
            model(input)


@pytest.mark.parametrize("threads", [1, 2])
def test_volume_has_stocks_strides_on_one_thread_too(threads):
    torch.set_num_threads(threads)
    ours, stock, x = pair(around(nn.Conv3d(16, 16, 1), after=False), (2, 16, 4, 5, 6))
    assert ours(x).stride() == stock.float()(x).stride()


@pytest.mark.parametrize(("setting", "value"), [("enabled", False), ("fp32_precision", "bf16")])
def test_torchs_settings_keep_convolutions_with_torch(setting, value):
    ours, _, x = pair(around(nn.Conv2d(8, 8, 3)), (2, 8, 9, 9))
    acts = setting == "enabled" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    owner = torch.backends.mkldnn if setting == "enabled" else torch.backends.mkldnn.conv
    before = getattr(owner, setting)
    setattr(owner, setting, value)
    try:
        (row,) = mkldnn_bn.explain(ours, x).convolutions
    finally:
        setattr(owner, setting, before)
    assert (row.engine, setting in row.reason) == (("torch", True) if acts else ("winograd", False))


@pytest.mark.parametrize("weight_layout", LAYOUTS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("norm", [nn.InstanceNorm2d, nn.BatchNorm2d, lambda c: nn.GroupNorm(4, c)])
@pytest.mark.parametrize("padding_mode", ["zeros", "circular"])  # a stage, and torch's op
def test_gradient_with_a_graph_has_stocks_strides(norm, layout, weight_layout, padding_mode):
    conv = nn.Conv2d(16, 16, 3, padding=1, padding_mode=padding_mode)
    ours, stock, x = pair(nn.Sequential(norm(16), nn.SiLU(), conv), (4, 16, 12, 12), weight_layout)
    x = to_layout(x, layout).requires_grad_()
    assert penalty(ours, x).stride() == penalty(stock.float(), x).stride()
