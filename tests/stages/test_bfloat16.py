"""Stages in half precision, beside stock and float64."""

import copy
import random

import pytest
import torch
from chains import LAYOUTS, Bare, Gated, pair, stages_in, step
from geometries import random_convolution
from helpers import HALVES, assert_close, error, to_layout
from models import Block
from torch import nn

import mkldnn_bn
from mkldnn_bn._core.settings import recording

pytestmark = pytest.mark.usefixtures("any_size")
OPS = {
    "average": lambda: nn.AvgPool2d(3, 2, 1),
    "global": lambda: nn.AdaptiveAvgPool2d(1),
    "maximum": lambda: nn.MaxPool2d(3, 2, 1),
    "gate": lambda: Gated(27),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", OPS)
def test_no_further_from_float64_than_stock(isa, name, layout):
    """Or than twice that, since either may round a value the other way."""
    model = nn.Sequential(nn.BatchNorm2d(27), nn.SiLU(), OPS[name]())
    ours, wide, x = pair(model, (4, 27, 19, 21), layout)
    stock, x = copy.deepcopy(wide).float(), x.bfloat16()
    with recording() as records:
        actual, theirs = (step(m, x, torch.autocast("cpu")(m)) for m in (ours, stock))
    assert ("pooling", "backward") in stages_in(records)
    assert any(record.gated for record in records) == (name == "gate")
    for key, expected in step(wide, x.double()).items():
        assert (actual[key].dtype, actual[key].shape) == (theirs[key].dtype, theirs[key].shape)
        assert error(actual[key], expected) <= 2 * error(theirs[key], expected) + 2**-8, key


def test_first_of_the_values_that_round_alike_wins():
    model = nn.Sequential(nn.BatchNorm2d(16), nn.MaxPool2d(2)).eval()
    ours, _, x = pair(model, (2, 16, 8, 8))
    ours[0].bias.data.fill_(1e6)  # beside which the input is lost
    with recording() as records:
        gradient = step(ours, x.bfloat16())["input"]
    assert stages_in(records)
    assert gradient[..., ::2, ::2].count_nonzero() == gradient.count_nonzero() > 0


@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("route", ["enable", "convert"])
def test_any_geometry_is_one_rounding_off_with_stocks_dtypes_and_strides(
    isa, route, autocast, dtype
):
    draw = random.Random(f"{isa} {route} {autocast} {dtype}")
    for _ in range(6):
        conv, shape = random_convolution(draw)
        x = to_layout(torch.randn(shape), layout := draw.choice(LAYOUTS))
        if x.dim() > 3:
            conv.weight.data = to_layout(conv.weight.data, layout)
        stock, x = (each if autocast else each.to(dtype) for each in (Bare(conv), x))
        ours, cast = copy.deepcopy(stock), torch.autocast("cpu", dtype, autocast)
        ours = mkldnn_bn.convert(ours) if route == "convert" else ours
        # Alone, a stage leaves `enable()` a volume whose gradient torch would make NCDHW.
        needs_enable = route == "enable" or (x.dim() == 5 and layout == "channels_last")
        with mkldnn_bn.enable(convolutions=needs_enable), recording() as records:
            actual = step(ours, x, cast(ours))
        assert [record.engine != "torch" for record in records] == [True, True], conv
        theirs, wide = step(stock, x, cast(stock)), copy.deepcopy(stock).to(dtype).double()
        # `step` rounds the output's gradient to the output's dtype.
        expected = step(
            wide, x.to(dtype).double(), lambda x, wide=wide: Rounded.apply(wide(x), dtype)
        )
        for name, ours in actual.items():
            assert ours.dtype == theirs[name].dtype, (name, conv)
            strides = zip(ours.shape, ours.stride(), theirs[name].stride(), strict=True)
            assert all(length == 1 or a == b for length, a, b in strides), (name, conv)
            assert torch.equal(ours, ours.to(dtype).to(ours.dtype)), "as through autocast's cast"
            assert_close(ours, expected[name], str(dtype).removeprefix("torch."), name)


class Rounded(torch.autograd.Function):
    """Rounds only the gradient."""

    @staticmethod
    def forward(ctx, x, dtype):
        ctx.dtype = dtype
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.dtype).double(), None


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_residual_network_fuses_whole_under_autocast(layout, dtype):
    stem = (nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU())
    ours, _, x = pair(nn.Sequential(*stem, Block(16, 16), Block(16, 16)), (4, 3, 19, 21), layout)
    with recording() as records, mkldnn_bn.verify() as found:
        results = step(ours, x, torch.autocast("cpu", dtype)(ours))
    assert [direction for _, direction in stages_in(records)] == ["forward"] * 5 + ["backward"] * 5
    assert any(record.residual for record in records if record.is_stage)
    assert found.ok, found
    assert (results["output"].dtype, results["0.weight"].dtype) == (dtype, torch.float32)
