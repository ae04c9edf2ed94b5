"""The stage after a residual block applies its norm, add and ReLU, and stores the result."""

import copy

import pytest
import torch
from chains import LAYOUTS, check, pair, penalty, step
from helpers import assert_close
from torch import nn
from torch.utils.checkpoint import checkpoint

from mkldnn_bn._core.settings import recording

pytestmark = pytest.mark.usefixtures("any_size")
CONVOLUTIONS = {
    "pointwise": lambda c: nn.Conv2d(c, c, 1, bias=False),
    "winograd": lambda c: nn.Conv2d(c, c, 3, padding=1, bias=False),
}


class Block(nn.Module):
    def __init__(self, conv, norm, activation):
        super().__init__()
        self.conv, self.norm, self.activation = conv, norm(conv.out_channels), activation()

    def forward(self, x):
        out = self.norm(self.conv(x))
        out += x
        return self.activation(out)


def blocks(stage, channels, norm=nn.BatchNorm2d, activation=nn.ReLU, count=3):
    return nn.Sequential(
        *(Block(CONVOLUTIONS[stage](channels), norm, activation) for _ in range(count))
    )


def added_in_stages(records):
    return sum(r.residual for r in records if r.is_stage and r.direction == "forward")


@pytest.fixture(params=CONVOLUTIONS)
def stage(request):
    return request.param


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Identity])
def test_blocks_match_float64(isa, stage, layout, activation):
    for shape in [(3, 19, 9, 11), (2, 32, 7, 7), (1, 5, 30, 131), (2, 80, 7, 8)]:
        models = pair(blocks(stage, shape[1], activation=activation), shape, layout)
        assert added_in_stages(check(*models, *[stage] * 3)[1]) == 2


@pytest.mark.parametrize(
    ("conv", "takes_it"),
    [
        (nn.Conv2d(16, 200, 3, 2, 1), True),
        (nn.Conv2d(16, 8, (1, 9), 1, (0, 4)), True),
        (nn.Conv2d(16, 8, 3), True),
        (nn.Conv2d(16, 8, 3, 1, 2, dilation=2), True),
        (nn.ConvTranspose2d(16, 8, 4, 2, 1), True),
        (nn.Conv2d(16, 8, 1, 2), False),  # which reads a quarter of its input
        (nn.Conv2d(16, 16, 3, groups=2), False),
        (nn.Conv2d(16, 16, 3, groups=16), False),
    ],
    ids=str,
)
@pytest.mark.parametrize("winograd", [True, False])
def test_each_value_is_stored_whatever_the_geometry(conv, takes_it, layout, winograd):
    model = nn.Sequential(
        *blocks("pointwise", 16, activation=nn.Identity, count=1), copy.deepcopy(conv)
    )
    ours, stock, x = pair(model, (3, 16, 37, 50), layout, winograd=winograd)
    torch.set_num_threads(5)
    with recording() as records:
        actual = step(ours, x)
    assert added_in_stages(records) == takes_it
    for name, expected in step(stock, x.double()).items():
        assert_close(actual[name], expected, "simd", name)


def test_group_norm(stage, layout):
    model = blocks(stage, 20, lambda c: nn.GroupNorm(4, c))
    assert added_in_stages(check(*pair(model, (3, 20, 9, 11), layout), *[stage] * 3)[1]) == 2


def test_same_bits_on_any_thread_count(stage, layout):
    ours, _, x = pair(blocks(stage, 64), (4, 64, 40, 37), layout)
    results = []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        results.append(step(copy.deepcopy(ours), x))
    assert all(torch.equal(each[n], value) for each in results for n, value in results[0].items())


@pytest.mark.parametrize("call", [penalty, lambda m, x: checkpoint(m, x, use_reentrant=False)])
def test_other_ways_to_differentiate(stage, layout, call):
    ours, stock, x = pair(blocks(stage, 8), (4, 8, 9, 7), layout)
    with recording() as records:
        actual = step(ours, x, lambda x: call(ours, x))
    assert added_in_stages(records)
    for name, expected in step(stock, x.double(), lambda x: call(stock, x)).items():
        assert_close(actual[name], expected, "simd", name)


def test_autograd_adds_only_the_inputs_two_gradients(stage):
    ours, _, x = pair(blocks(stage, 8, count=5), (4, 8, 9, 7))
    with torch.profiler.profile() as profile:
        step(ours, x)
    assert sum(event.name in ("aten::add", "aten::add_") for event in profile.events()) == 1


class Kept(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = blocks("pointwise", 8, count=2)

    def forward(self, x):
        features = self.first(x)
        return self.second(features), features


def test_blocks_output_that_the_user_gets_has_its_whole_gradient():
    ours, stock, x = pair(Kept(), (4, 8, 9, 7))
    found = []
    for model, input in ((ours, x), (stock, x.double())):
        output, features = model(input)
        found += torch.autograd.grad(output.sin().sum(), features)
    assert_close(*found, "simd")


class TwoHeads(Kept):
    def forward(self, x):
        features = self.first(x)
        first = self.second.conv(features)
        other = self.second.norm(self.first.conv(features))
        return first, other


@pytest.mark.parametrize("frozen", [False, True])
def test_loss_of_the_other_reader_alone(frozen):
    ours, stock, x = pair(TwoHeads(), (4, 8, 9, 7))
    for model, input in ((ours, x), (stock, x.double())):
        for part in (model.first, model.second.norm):
            part.requires_grad_(not frozen)
        with recording() as records:
            other = model(input)[1]
        assert (added_in_stages(records), other.requires_grad) == (model is ours, not frozen)
        None if frozen else other.sin().sum().backward()
        assert model.second.conv.weight.grad is None
    if not frozen:
        assert_close(ours.first.conv.weight.grad, stock.first.conv.weight.grad, "simd")
