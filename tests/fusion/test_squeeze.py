"""Squeeze-and-excite: the mean and the product both read the norm's input, and not its output."""

import copy

import pytest
import torch
from chains import LAYOUTS, Gated, check, pair, stages_in, step
from helpers import assert_close
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import mkldnn_bn
from mkldnn_bn._core.settings import recording
from mkldnn_bn._stages import planning
from mkldnn_bn._stages.interface import Gain

pytestmark = pytest.mark.usefixtures("any_size")
SHAPE = (4, 20, 7, 5)


class InOneLine(Gated):
    def forward(self, x):
        return x * torch.sigmoid(self.conv(self.pool(x)))


class ByHelper(Gated):
    def forward(self, x):
        return x * self.excite(x)


class ByMethod(Gated):
    def forward(self, x):
        mean = x.mean((2, 3), keepdim=True)
        self.strides = mean.stride()
        return x * self.conv(mean)


class ByKeyword(Gated):
    def forward(self, x):
        mean = x.mean(dim=[-1, -2])
        self.strides = mean.stride()
        return x * self.conv(mean[..., None, None])


class ByFunction(Gated):
    def forward(self, x):
        mean = F.adaptive_avg_pool2d(x, output_size=(1, 1))
        self.strides = mean.stride()
        return self.conv(mean) * x


def model_with(gate, *rest, norm=nn.BatchNorm2d):
    first = nn.Conv2d(20, 20, 2, padding=1, padding_mode="reflect", bias=False)  # stays torch's
    return nn.Sequential(first, norm(20), nn.SiLU(), gate(20), *rest)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("gate", [Gated, InOneLine, ByHelper, ByMethod, ByKeyword, ByFunction])
def test_every_way_to_write_it(gate, layout):
    ours, stock, x = pair(model_with(gate, nn.Conv2d(20, 8, 1)), SHAPE, layout)
    check(ours, stock, x, "pooling", "pointwise")
    assert getattr(ours[3], "strides", None) == getattr(stock[3], "strides", None)
    (row,) = mkldnn_bn.explain(ours, x)
    assert row.describe() == "silu + gate + pointwise after"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "norm",
    [nn.BatchNorm2d, lambda c: nn.GroupNorm(4, c), lambda c: nn.InstanceNorm2d(c, affine=True)],
)
def test_product_that_no_stage_reads_is_written_in_one_pass(norm, layout):
    check(*pair(model_with(Gated, nn.Tanh(), norm=norm), SHAPE, layout), "pooling", "copy")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("gate", [Gated, InOneLine, ByHelper, ByMethod, ByKeyword, ByFunction])
def test_gates_own_convolution_may_be_a_stage(gate, layout, alone):
    ours, stock, x = pair(model_with(gate, nn.Conv2d(20, 8, 1)), SHAPE, layout)
    _, records = check(ours, stock, x, "pooling", "pointwise", "pointwise")
    assert sum(record.gated for record in records) == 2


class ByMaximum(Gated):
    def forward(self, x):
        return x * x.amax((2, 3), keepdim=True)


class OverChannels(Gated):
    def forward(self, x):
        return x * x.mean(1, True)


class InAnotherDtype(Gated):
    def forward(self, x):
        return x * x.mean((2, 3), keepdim=True, dtype=torch.float64).to(x.dtype)


class UsedAgain(Gated):
    def forward(self, x):
        return x * self.excite(x) + x


class Aliased(Gated):
    def same(self, x):
        return x

    def forward(self, x):
        other = self.same(x)
        return x * self.excite(x) + other


class ChangedInPlace(Gated):
    def forward(self, x):
        scale = self.excite(x)
        x.add_(1)
        return x * scale


class ChangedWhileLent(Gated):
    def spoil(self, x):
        scale = self.excite(x)
        x *= 2
        return scale

    def forward(self, x):
        return x * self.spoil(x)


class ThenActivated(Gated):
    def forward(self, x):
        return F.elu(x * self.excite(x) * self.conv.bias.view(1, -1, 1, 1)) + 1


class Twice(Gated):
    def forward(self, x):
        scale = self.excite(x)
        x = x * scale
        return x * self.excite(x)


class GateWithoutGradient(Gated):
    def forward(self, x):
        with torch.no_grad():
            scale = self.excite(x)
        return x * scale * self.conv(scale)


class WithMean(Gated):
    def forward(self, x):
        mean = self.pool(x)
        return x * self.conv(mean) + mean


OTHERS = [UsedAgain, Aliased, ChangedInPlace, ChangedWhileLent, ThenActivated, Twice]
OTHERS += [GateWithoutGradient, WithMean, ByMaximum, OverChannels, InAnotherDtype]


def assert_alike(ours, stock, x):
    with recording() as records:
        actual = ours(x)
    expected = stock(x.double())
    assert_close(actual, expected, "simd")
    weights = torch.randn(actual.shape)
    actual.backward(weights)
    expected.backward(weights.double())
    for (name, got), wanted in zip(ours.named_parameters(), stock.parameters(), strict=True):
        if wanted.grad is not None:
            assert_close(got.grad, wanted.grad, "simd", name)
    return [name for name, _ in stages_in(records)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("gate", OTHERS)
@pytest.mark.parametrize("least_gain", [Gain.WITH_NORM, Gain.ALONE])
def test_other_uses_see_stocks_values(gate, layout, least_gain, monkeypatch):
    monkeypatch.setattr(planning, "least_gain", least_gain)
    assert_alike(*pair(model_with(gate, nn.Conv2d(20, 8, 1)), SHAPE, layout))


def test_gate_changed_after_the_product_does_not_reach_it():
    class Spoiling(Gated):
        def forward(self, x):
            scale = self.excite(x)
            product = x * scale
            scale.zero_()
            return product

    ours, stock, x = pair(model_with(Spoiling, nn.Conv2d(20, 8, 1)), SHAPE)
    with torch.no_grad():
        assert_close(ours(x), stock(x.double()), "simd")


def test_nothing_of_the_images_size_is_saved_but_the_norms_input():
    ours, _, x = pair(model_with(Gated, nn.Conv2d(20, 8, 1)), SHAPE)
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.add(t.data_ptr() * (t.shape == (4, 20, 8, 6))) or t, lambda t: t
    ):
        ours(x)
    assert len(saved - {0}) == 1


def test_a_hook_on_the_pool_runs():
    ours, stock, x = pair(model_with(Gated), SHAPE)
    seen = []
    ours[3].pool.register_forward_hook(lambda _, args, output: seen.append(args[0].shape))
    assert assert_alike(ours, stock, x) == []
    assert seen == [(4, 20, 8, 6)]


def test_a_replaced_pool_runs(monkeypatch):
    models = pair(model_with(Gated), SHAPE)
    monkeypatch.setattr(F, "adaptive_avg_pool2d", F.adaptive_max_pool2d)
    assert assert_alike(*models) == []


def test_other_dtypes_keep_torchs_ops():
    stock = model_with(Gated).double()
    ours, x = mkldnn_bn.convert(copy.deepcopy(stock)), torch.randn(SHAPE).double()
    actual = step(ours, x)
    for name, expected in step(stock, x).items():
        assert_close(actual[name], expected, "model", name)


@pytest.mark.parametrize("gate", [Gated, InOneLine, ByHelper, ByKeyword, ByMaximum])
def test_it_compiles_whole(gate):
    ours, stock, x = pair(model_with(gate), SHAPE)
    assert_close(torch.compile(ours, fullgraph=True, backend="eager")(x), stock(x.double()), "simd")


def test_a_mode_entered_in_forward_sees_the_mean():
    seen = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    class Watched(Gated):
        def forward(self, x):
            with Watching():
                mean = x.mean((2, 3), keepdim=True)
            return x * mean

    ours, _, x = pair(model_with(Watched), SHAPE)
    ours(x)
    assert seen == ["mean"]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_gate_that_stock_does_not_save_may_change_before_backward(checkpointed):
    class Frozen(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.conv = nn.BatchNorm2d(20).requires_grad_(False), nn.Conv2d(20, 8, 1)
            self.stem = nn.Conv2d(20, 20, 2).requires_grad_(False)

        def forward(self, x):
            gate = x[:, :, :1, :1].contiguous()
            y = self.norm(self.stem(x))
            y = self.conv(y * gate)
            gate *= 2
            return y

    ours, stock, x = pair(Frozen().eval(), SHAPE)
    with recording() as records:
        for model, input in ((ours, x), (stock, x.double())):
            y = checkpoint(model, input, use_reentrant=False) if checkpointed else model(input)
            y.sin().sum().backward()
    assert any(record.gated for record in records)
    assert_close(ours.conv.weight.grad, stock.conv.weight.grad, "simd")


class Classifier(Gated):
    def forward(self, x):
        return self.conv(self.pool(x)), x


class GatedAndKept(Gated):
    def forward(self, x):
        return x * self.excite(x), x


class KeptOnOnePath(Gated):
    def forward(self, x):
        scale = self.excite(x)
        if not self.training:
            return x * scale, scale
        return scale, x


class KeptByTheCaller(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.inner = Gated(channels)

    def forward(self, x):
        output = self.inner(x)
        return output, x


@pytest.mark.parametrize("head", [Classifier, GatedAndKept, KeptOnOnePath, KeptByTheCaller])
def test_pooled_features_that_the_user_gets_have_their_whole_gradient(head):
    """As Grad-CAM needs."""
    ours, stock, x = pair(model_with(head), SHAPE)
    found = []
    for model, input in ((ours, x), (stock, x.double())):
        output, features = model(input)
        found += torch.autograd.grad(output.sin().sum(), features)
    assert_close(*found, "simd")
