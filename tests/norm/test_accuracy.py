"""Inputs on which float32 batch normalisation usually goes wrong."""

from dataclasses import replace

import pytest
import torch
from helpers import (
    LAYOUTS,
    assert_close,
    assert_matches,
    check,
    make_case,
    reference,
    run,
    stock,
    to_layout,
    tolerance_for,
)

import mkldnn_bn

ENGINES_AND_LAYOUTS = [(engine, layout) for engine in ("simd", "onednn") for layout in LAYOUTS]
everywhere = pytest.mark.parametrize(("engine", "layout"), ENGINES_AND_LAYOUTS)


def outlier_first(x):
    x[0, :, 0, 0] = 1e4
    return x


DISTORTIONS = {
    "mean_3": lambda x: x + 3,
    "mean_1000": lambda x: x + 1000,
    "outlier_first": outlier_first,
    "drift": lambda x: x + torch.linspace(0, 1000, len(x)).view(-1, 1, 1, 1),
    "rare_dips": lambda x: torch.where(x < -3, x * 1e-3, 255),
    "huge": lambda x: x * 1e19,
    "huger": lambda x: x * 1e30,
    "tiny": lambda x: x * 1e-19,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("distortion", DISTORTIONS)
def test_awkward_distributions(distortion, dtype):
    case = make_case((16, 4, 112, 112), dtype=dtype, mean=0)
    case.input = DISTORTIONS[distortion](case.input)
    if distortion.startswith("huge"):
        case.running_mean = case.running_var = None  # the variance does not fit a float32
    expected = reference(case)
    for engine, layout in ENGINES_AND_LAYOUTS:
        if engine == "simd" or dtype == torch.float32:
            assert_matches(run(replace(case, layout=layout), engine), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bfloat16_channels_of_any_scale_side_by_side(isa, layout):
    case = make_case((8, 70, 9, 9), dtype=torch.bfloat16, layout=layout, eps=1e-80)
    case.input *= torch.logspace(-30, 30, 70).view(-1, 1, 1)
    case.running_mean = case.running_var = None
    check(case, "simd")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("value", [100.5, 0.0, -1e30])
def test_constant_bfloat16_channel_gives_the_bias(isa, layout, value):
    case = make_case((8, 3, 33, 31), dtype=torch.bfloat16, layout=layout)
    case.input.fill_(value)
    assert (run(case, "simd")["output"] == case.bias.bfloat16().view(3, 1, 1)).all()


@pytest.mark.usefixtures("recycled_memory")
@pytest.mark.parametrize("mean", [0, 1000])
def test_twenty_million_values_per_channel(mean):
    case = make_case((20, 2, 1000, 1000), mean=mean)
    case.grad += 1
    expected = reference(case)
    for engine, layout in ENGINES_AND_LAYOUTS:
        if layout != "blocked16":
            assert_matches(run(replace(case, layout=layout), engine), expected)


@everywhere
def test_gradient_of_a_mean_sums_accurately(engine, layout):
    case = make_case((16, 8, 112, 112), layout=layout)
    case.grad = (case.input > 0) * 0.1
    check(case, engine)


@everywhere
@pytest.mark.parametrize("shape", [(8, 16, 16, 16), (8, 19, 33, 31), (32, 16, 56, 56)])
def test_gradient_with_a_mean_of_three_standard_deviations(engine, layout, shape):
    case = make_case(shape, layout=layout)
    case.grad += 3
    check(case, engine)


@everywhere
@pytest.mark.parametrize("training", [True, False])
def test_large_mean_with_a_gradient_that_follows_the_input(engine, layout, training):
    case = make_case((8, 5, 14, 14), mean=1000, layout=layout, training=training)
    case.grad += case.input - 999
    check(case, engine)


@everywhere
@pytest.mark.parametrize("value", [100.1, 0.0, -1e30])
def test_constant_channel_gives_the_bias(engine, layout, value):
    case = make_case((8, 3, 32, 32), layout=layout)
    case.input.fill_(value)
    results = run(case, engine)
    assert torch.equal(results["output"], case.bias.view(3, 1, 1).expand(8, 3, 32, 32))
    assert not results["grad_weight"].any()


@everywhere
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("where", ["input", "grad"])
def test_nan_and_inf_spread_as_in_stock(engine, layout, training, value, where):
    case = make_case((4, 5, 6, 6), layout=layout, training=training)
    getattr(case, where)[0, 1, 0, 0] = getattr(case, where)[2, 3, 4, 5] = value
    actual = run(case, engine)
    for name, expected in stock(case).items():
        finite = expected.isfinite()
        assert torch.equal(actual[name].isfinite(), finite), name
        assert_close(actual[name][finite], expected[finite], "stock", name)
        if not name.startswith("grad_"):
            assert torch.equal(actual[name].isnan(), expected.isnan()), name


@everywhere
def test_zero_and_negative_weights(engine, layout):
    check(make_case((4, 3, 5, 5), layout=layout, weight=torch.tensor([0.0, -2.0, 1.0])), engine)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "layout", "shape", "dtype"),
    [
        ("simd", "contiguous", (33, 16, 2048, 2048), torch.bfloat16),
        ("simd", "channels_last", (33, 16, 2048, 2048), torch.bfloat16),
        ("simd", "contiguous", (1, 16, 6144, 6144), torch.float32),
        ("simd", "channels_last", (1, 16, 6144, 6144), torch.float32),
        ("onednn", "channels_last", (1, 16, 6144, 6144), torch.float32),
        ("onednn", "blocked8", (1, 16, 6144, 6144), torch.float32),
    ],
)
def test_beyond_32_bit_offsets(engine, layout, shape, dtype):
    """Tiles a small case, whose statistics and input gradient the large one then shares."""

    mkldnn_bn.set_cache_limit(0)
    small = make_case((1, 16, 8, shape[3]), dtype=dtype)
    expected = reference(small)
    tiles = shape[0] * shape[2] // 8

    def tiled(tensor):
        memory_format = (
            torch.channels_last if layout == "channels_last" else torch.contiguous_format
        )
        large = torch.empty(shape, dtype=dtype, memory_format=memory_format)
        large.unflatten(2, (-1, 8)).copy_(tensor.unsqueeze(2))
        return large

    x, weight = tiled(small.input).requires_grad_(), small.weight.requires_grad_()
    with mkldnn_bn.engine(engine):
        y = mkldnn_bn.batch_norm(to_layout(x, layout), None, None, weight, small.bias, True)
    y = mkldnn_bn.to_dense(y) if layout == "blocked8" else y
    dx, dw = torch.autograd.grad(y, (x, weight), tiled(small.grad))
    limit = tolerance_for(dtype, engine, x.numel())
    for actual, name in ((y, "output"), (dx, "grad_input")):
        tile = actual.detach()[-1:, :, -8:]
        assert_close(tile, expected[name], limit, name)
        assert all(
            torch.equal(t, tile[0].unsqueeze(1).expand_as(t)) for t in actual.unflatten(2, (-1, 8))
        )
    assert_close(dw, expected["grad_weight"] * tiles, engine)
