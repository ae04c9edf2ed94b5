"""Debuggers, dispatch modes and the compiler, which watch a step from outside."""

import bdb
import copy
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from chains import chain, pair
from helpers import assert_close, both, images
from models import Block, small_net
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils import checkpoint as checkpointing
from torch.utils.flop_counter import FlopCounterMode

import mkldnn_bn


class Paused(Block):
    def forward(self, x):
        out = self.bn1(self.conv1(x))
        breakpoint()
        return self.relu(out)


def test_breakpoint_finds_a_tensor(monkeypatch):
    seen = []
    monkeypatch.setattr(
        sys, "breakpointhook", lambda: seen.append(sys._getframe(1).f_locals["out"])
    )
    both(Paused())[0](images())
    assert list(map(type, seen)) == [torch.Tensor]


def test_stepping_finds_tensors():
    kinds = set()

    class Stepper(bdb.Bdb):
        def user_line(self, frame):
            if frame.f_code.co_filename.endswith("models.py"):
                kinds.update(type(frame.f_locals.get(name)) for name in ("x", "out", "identity"))

    Stepper().runcall(both(small_net())[0], images())
    assert kinds == {torch.Tensor, type(None)}


class Failing(Block):
    def forward(self, x, bad):
        out = self.bn1(self.conv1(x))
        return self.relu(out + self.conv2(bad))


def test_error_beside_a_layer_leaves_its_batch_counted_and_its_output_readable():
    outputs, x = [], images()
    for model in both(Failing()):
        with pytest.raises(RuntimeError) as error:
            model(x, x)
        assert model.bn1.num_batches_tracked == 1
        out = next(entry.locals["out"] for entry in error.traceback if entry.name == "forward")
        assert repr(out).startswith("tensor(")
        outputs.append((out.detach(), model.bn1.running_var))
    for actual, expected in zip(*outputs, strict=True):
        assert_close(actual, expected, "model")


def checkpointed_step(model, x, forward=nullcontext, backward=nullcontext, **options):
    x = x.clone().requires_grad_()
    with forward():
        y = checkpointing.checkpoint(model, x, use_reentrant=False, **options)
    with backward():
        y.sin().sum().backward()
    return [x.grad, *model.buffers()]


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_dispatch_mode_around_one_run_of_a_checkpoint(direction, fuse, any_size):
    ours, stock, x = pair(nn.Sequential(Block(8, 8), chain("winograd", 8)), (4, 8, 9, 9), fuse=fuse)
    counter = {direction: partial(FlopCounterMode, display=False)}
    actual, expected = checkpointed_step(ours, x, **counter), checkpointed_step(stock, x.double())
    for each in zip(actual, expected, strict=True):
        assert_close(*each, "simd")


@pytest.mark.parametrize("last", [nn.Identity, nn.ReLU])
@pytest.mark.parametrize("saved", [[], [torch.ops.aten.convolution.default]])
def test_selective_checkpointing_updates_statistics_as_stock(saved, last):
    contexts = partial(checkpointing.create_selective_checkpoint_contexts, saved)
    models, x = both(nn.Sequential(small_net(), nn.BatchNorm2d(4), last())), images()
    results = [checkpointed_step(model, x, context_fn=contexts) for model in models]
    for each in zip(*results, strict=True):
        assert_close(*each, "model")


@pytest.mark.parametrize("converted", [False, True])
def test_compiled_step_that_calls_backward_compiles_none_of_our_kernels(converted, any_size):
    def graphs(model):
        eager = torch.compiler.disable(model) if converted else model

        def step(x):
            (eager(x) + 1).sum().backward()

        torch.compiler.reset()
        torch.compile(step, backend=(counter := CompileCounter()))(torch.randn(4, 3, 8, 8))
        return counter.frame_count

    model = small_net()
    expected = graphs(copy.deepcopy(model))
    mkldnn_bn.enable()
    assert graphs(mkldnn_bn.convert(model) if converted else model) == expected
