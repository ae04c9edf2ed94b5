"""`save_memory=True` keeps fewer tensors, and changes no bit of any gradient."""

import copy
from contextlib import nullcontext

import pytest
import torch
from helpers import assert_close, both, step_results
from models import Block
from torch import nn
from torch.utils.checkpoint import checkpoint

import mkldnn_bn
from mkldnn_bn.bench.variants import Recipe, Variant

pytestmark = pytest.mark.usefixtures("torch_is_as_fast")


def network():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(2)),
        *(nn.BatchNorm2d(8), nn.PReLU(), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.AvgPool2d(2)),
        Block(8, 8),
        *(nn.Flatten(), nn.LazyLinear(9), nn.BatchNorm1d(9), nn.ReLU(), nn.Linear(9, 2)),
    )


@pytest.fixture
def models():
    model = network()
    model(torch.randn(2, 3, 8, 8))
    return [mkldnn_bn.convert(copy.deepcopy(model), save_memory=save) for save in (True, False)]


def twice(model, x):
    y = model(x)
    y.sum().backward(retain_graph=True)
    return y


def with_hooks(model, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):
        return model(x)


def after_a_step(model, x):
    y = model(x)
    model[1].bias.data += 1
    return y


# Each with the outputs that backward should write again.
USES = {
    "plain": (lambda model, x: model(x), 5),
    "retain_graph": (twice, 10),
    "double_backward": (
        lambda m, x: torch.autograd.grad(m(x).sin().sum(), x, create_graph=True)[0],
        10,
    ),
    "checkpoint": (lambda model, x: checkpoint(model, x, use_reentrant=False), 0),
    "users_hooks": (with_hooks, 0),
    "parameters_changed": (after_a_step, 5),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", USES)
def test_gradients_keep_their_bits(models, name, memory_format, autocast):
    (use, count), x = USES[name], torch.randn(4, 3, 8, 8).contiguous(memory_format=memory_format)
    with torch.profiler.profile() as profile, torch.autocast("cpu") if autocast else nullcontext():
        results = [step_results(m, x, lambda x, m=m: use(m, x)) for m in models]
    assert [event.name for event in profile.events()].count("mkldnn_bn::rebuild") == count
    assert all(torch.equal(*pair) for pair in zip(*results, strict=True))


def test_input_changed_in_place_raises_as_in_stock():
    model = mkldnn_bn.convert(
        nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1)), save_memory=True
    )
    y = model(x := torch.randn(4, 3, 8, 8))
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), model[1].weight)


def test_outputs_are_not_kept():
    """Of layers before convolutions that are torch's, as those in float64 are."""
    layers = [m for _ in range(8) for m in (nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1))]
    x = torch.randn(16, 4, 32, 32).double()
    recipes = [Recipe("", converted=True, save_memory=save) for save in (True, False)]
    less, more = (
        Variant(r, nn.Sequential(*layers).double(), ((x,), {})).peak_bytes() for r in recipes
    )
    assert more - less >= 6 * x.nbytes


def test_it_needs_fusion():
    with pytest.raises(ValueError, match="needs fuse=True"):
        mkldnn_bn.convert(network(), fuse=False, save_memory=True)


def test_pool_that_returns_its_indices():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2, return_indices=True))
    ours, stock = both(model, save_memory=True)
    x = torch.randn(4, 3, 6, 6).double()
    results = [step_results(m, x, lambda x, m=m: m(x)[0]) for m in (ours, stock)]
    for each in zip(*results, strict=True):
        assert_close(*each, "model")
