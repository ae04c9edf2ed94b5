"""The mean of a squeeze-and-excite block runs as a sum, and nothing else changes."""

import copy
import weakref

import pytest
import torch
from helpers import assert_close
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import mkldnn_bn


class Gate(nn.Module):
    def __init__(self, size=1):
        super().__init__()
        self.pool, self.conv = nn.AdaptiveAvgPool2d(size), nn.Conv2d(8, 8, size)

    def squeeze(self, x):
        return self.conv(self.pool(x)).sigmoid()

    def forward(self, x):
        scale = self.squeeze(x)
        return scale * x


class InOneLine(Gate):
    def forward(self, x):
        return x * self.conv(self.pool(x))


class ByMethod(Gate):
    def forward(self, x):
        mean = x.mean((2, 3), keepdim=True)
        return x * self.conv(mean)


class ByKeyword(Gate):
    def forward(self, x):
        mean = x.mean(dim=[-1, -2])
        return x * self.conv(mean[..., None, None])


class ByFunction(Gate):
    def forward(self, x):
        mean = torch.mean(x, 1, True)
        return x * mean


class ByPool(Gate):
    def forward(self, x):
        mean = F.adaptive_avg_pool2d(x, output_size=(1, 1))
        return self.conv(mean) * x


class InAnotherDtype(Gate):
    def forward(self, x):
        mean = x.mean((2, 3), keepdim=True, dtype=torch.float64)
        return x * mean.float()


class ByMaximum(Gate):
    def forward(self, x):
        peak = x.amax((2, 3), keepdim=True)
        return x * peak


def pair(gate, **options):
    """Both have our layer, so that they differ in the gate alone."""
    model = nn.Sequential(nn.BatchNorm2d(8), gate).to(**options)
    return mkldnn_bn.convert(copy.deepcopy(model)), mkldnn_bn.convert(model, fuse=False)


def run(model, x):
    """The results of a step with a second derivative, and how many means it differentiated."""
    x = x.clone().requires_grad_()
    with torch.profiler.profile() as profile:
        y = model(x)
        (first,) = torch.autograd.grad(y.square().sum(), x, retain_graph=True)
    (again,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(again.square().sum(), x)
    return [y, first], second, sum(e.name.startswith("MeanBackward") for e in profile.events())


def assert_alike(models, x):
    (ours, our_second, means), (stock, second, stocks_means) = (run(m, x) for m in models)
    for got, expected in zip(ours, stock, strict=True):
        assert torch.equal(got, expected)
        assert got.stride() == expected.stride()
    assert_close(our_second, second, "float64" if x.dtype == torch.float64 else "stock")
    return stocks_means - means


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("cls", [Gate, InOneLine, ByMethod, ByKeyword, ByFunction, ByPool])
def test_the_mean_is_replaced_and_results_keep_their_bits(cls, memory_format, dtype):
    x = torch.randn(4, 8, 7, 5, dtype=dtype).contiguous(memory_format=memory_format)
    assert assert_alike(pair(cls(), dtype=dtype, memory_format=memory_format), x) == 1


@pytest.mark.parametrize("make", [lambda: Gate(2), InAnotherDtype, ByMaximum])
def test_other_reductions_run_as_written(make):
    assert assert_alike(pair(make()), torch.randn(4, 8, 7, 5)) == 0


def test_a_hook_on_the_pool_runs():
    models, seen = pair(Gate()), []
    models[0][1].pool.register_forward_hook(lambda *_: seen.append(1))
    assert assert_alike(models, torch.randn(4, 8, 7, 5)) == 0
    assert seen == [1]


def test_a_replaced_pool_runs(monkeypatch):
    models = pair(Gate())
    monkeypatch.setattr(F, "adaptive_avg_pool2d", F.adaptive_max_pool2d)
    assert assert_alike(models, torch.randn(4, 8, 7, 5)) == 0


def test_bfloat16_keeps_torchs_mean():
    x = torch.randn(4, 8, 7, 5, dtype=torch.bfloat16, requires_grad=True)
    ours, stock = pair(Gate(), dtype=torch.bfloat16)
    assert torch.equal(ours(x), stock(x))


def test_a_checkpoint_runs_it_the_same_way_twice():
    class Outer(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=False)

    assert assert_alike([Outer(model) for model in pair(Gate())], torch.randn(4, 8, 7, 5)) == 1


class WithMean(Gate):
    def forward(self, x):
        mean = self.pool(x)
        return x * self.conv(mean), mean


class MeanLast(Gate):
    def forward(self, x):
        doubled = x * 2
        mean = self.pool(x)
        return doubled + mean + x.shape[0], mean


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("cls", [WithMean, MeanLast])
def test_the_gradient_has_stocks_strides_whichever_result_is_used(cls, memory_format):
    x, seen = torch.randn(4, 8, 7, 5).contiguous(memory_format=memory_format), []

    def watch(module, inputs, output):
        output.register_hook(seen.append)

    for model in pair(cls()):
        model[0].register_forward_hook(watch)
        outputs = model(x)
        for index in (1, 0, 1):
            outputs[index].square().sum().backward(retain_graph=True)
    for got, expected in zip(seen[:3], seen[3:], strict=True):
        assert torch.equal(got, expected)
        assert got.stride() == expected.stride()


def test_the_products_gradient_spares_writing_out_the_means():
    loss = pair(Gate())[0](torch.randn(4, 8, 7, 5)).sum()
    with torch.profiler.profile(record_shapes=True) as profile:
        loss.backward()
    divided = [e.input_shapes[0] for e in profile.events() if e.name == "aten::div"]
    assert divided == [[4, 8, 1, 1]]


class ByTensorMethods(Gate):
    def forward(self, x):
        scale = self.conv(self.pool(x))
        scale = scale.expand_as(x)
        return x * x.maximum(scale)


def test_tensor_methods_compile_whole():
    (ours, stock), x = pair(ByTensorMethods()), torch.randn(4, 8, 7, 5)
    assert_close(torch.compile(ours, fullgraph=True, backend="eager")(x), stock(x), "stock")


def test_other_arguments_are_not_formatted(monkeypatch):
    models, formatted = pair(ByTensorMethods()), []
    monkeypatch.setattr(torch.Tensor, "__repr__", lambda _: formatted.append(1) or "")
    assert assert_alike(models, torch.randn(4, 8, 7, 5)) == 1
    assert not formatted


def test_a_factor_is_not_kept_alive():
    references, alive = [], []

    class Doubling(Gate):
        def forward(self, x):
            references.append(weakref.ref(x))
            return x * 2 + x.tanh() + x

    class Probe(nn.Module):
        def forward(self, x):
            alive.append(references[0]() is not None)
            return x

    model = nn.Sequential(nn.BatchNorm2d(8), nn.SiLU(), Doubling(), nn.Tanh(), Probe())
    mkldnn_bn.convert(model)(torch.randn(4, 8, 7, 5))
    assert alive == [False]


def test_a_mode_entered_in_forward_sees_the_mean():
    seen = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    class Watched(Gate):
        def forward(self, x):
            with Watching():
                mean = x.mean((2, 3), keepdim=True)
            return x * mean

    pair(Watched())[0](torch.randn(4, 8, 7, 5))
    assert seen == ["mean"]
