"""An upsampled part of a concatenation that a stage reads gets a dense gradient."""

import copy

import pytest
import torch
from chains import LAYOUTS, pair, step
from helpers import assert_close
from torch import nn
from torch.nn import functional as F

from mkldnn_bn._fusion import upsampling

pytestmark = pytest.mark.usefixtures("any_size")


@pytest.fixture(autouse=True)
def on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(upsampling, "_MOST_THREADS_PER_SAMPLE", torch.get_num_threads())


class Decoder(nn.Module):
    def __init__(self, mode="nearest", rank=2):
        super().__init__()
        self.mode = mode
        self.conv = getattr(nn, f"Conv{rank}d")(16, 8, 1, bias=False)
        self.norm = getattr(nn, f"BatchNorm{rank}d")(8)

    def forward(self, x):
        skip = F.interpolate(x, scale_factor=2).sin()
        upsampled = F.interpolate(x, scale_factor=2, mode=self.mode)
        self.watch(upsampled.grad_fn)
        return self.norm(self.conv(torch.cat([skip, upsampled], 1)))

    def watch(self, node):
        pass


class WatchedDecoder(Decoder):
    def watch(self, node):
        self.position_strides = strides = []
        node.register_hook(lambda _, given: strides.append(given[0].stride(-1)))


@pytest.mark.parametrize(
    ("mode", "shape"),
    [
        ("nearest", (2, 8, 5, 6)),
        ("nearest-exact", (2, 8, 5, 6)),
        ("bilinear", (2, 8, 5, 6)),
        ("trilinear", (2, 8, 3, 5, 6)),
    ],
)
def test_upsampling_gets_no_slice_in_channels_last(mode, shape):
    ours, stock, x = pair(WatchedDecoder(mode, len(shape) - 2), shape, "channels_last")
    narrow = copy.deepcopy(stock).float()
    actual, theirs = step(ours, x), step(narrow, x)
    assert (ours.position_strides, narrow.position_strides) == ([8], [16])
    assert actual["input"].stride() == theirs["input"].stride()
    for name, expected in step(stock, x.double()).items():
        assert_close(actual[name], expected, "simd", name)


def test_slice_stays_where_a_thread_for_each_sample_would_leave_most_idle(monkeypatch):
    monkeypatch.setattr(upsampling, "_MOST_THREADS_PER_SAMPLE", 4)
    ours, _, x = pair(WatchedDecoder(), (2, 8, 5, 6), "channels_last")
    for threads, stride in ((8, 8), (9, 16)):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        step(ours, x)
        assert ours.position_strides == [stride]


def second_derivative(model, x):
    (dx,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), x)[0]


def batched(model, x):
    y = model(x)
    gradients = torch.stack([y.detach().cos(), y.detach().sin()])
    return torch.autograd.grad(y, x, gradients, is_grads_batched=True)[0]


def vmapped(model, x):
    y = model(x)
    gradients = torch.stack([y.detach().cos(), y.detach().sin()])
    return torch.vmap(lambda dy: torch.autograd.grad(y, x, dy)[0])(gradients)


def compiled(model, x):
    loss = model(x).sin().sum()
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=x.dtype == torch.float32):
        torch.compile(lambda: loss.backward(), backend="eager")()
    return x.grad


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("differentiate", [second_derivative, batched, vmapped, compiled])
def test_unusual_backward_passes_agree_with_stock(differentiate, layout):
    ours, stock, x = pair(Decoder(), (2, 8, 5, 6), layout)
    expected = differentiate(stock, x.double().requires_grad_())
    assert_close(differentiate(ours, x.clone().requires_grad_()), expected, "simd")
