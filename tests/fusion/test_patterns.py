"""Each row of the pattern table, in models as people write them."""

import copy
import itertools
import pickle

import pytest
import torch
from helpers import (
    DTYPES,
    assert_close,
    assert_same_step,
    assert_same_step_in_float32,
    both,
    images,
    step_results,
    tolerance_for,
)
from models import Block, Fixed, asserted
from torch import nn
from torch.nn import functional as F

import mkldnn_bn
from mkldnn_bn._core.settings import recording

ACTIVATIONS = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU("tanh"),
    "mish": nn.Mish,
    "elu": lambda: nn.ELU(0.7, inplace=True),
    "prelu": lambda: nn.PReLU(3),
    "prelu ": nn.PReLU,
    "": nn.Identity,
}


def conv_bn():
    return nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3))


class Unit(nn.Module):
    """It ends in a layer, whose add and activation stand in the parent."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3)
        self.drop = nn.Dropout(0.0)

    def forward(self, x):
        x = self.norm(self.conv(x))
        return self.drop(x)


class Sum(nn.Module):
    def __init__(self, activation, *others):
        super().__init__()
        self.main, self.others, self.act = Unit(), nn.ModuleList(others), activation

    def forward(self, x):
        out = self.main(x)
        for other in self.others:
            out += other(x)
        return self.act(out)


SUMS = {
    "alone": list,
    "residual": lambda: [nn.Identity()],
    "projection": lambda: [conv_bn()],
    "repvgg": lambda: [conv_bn(), nn.BatchNorm2d(3)],
}


def described(model, x):
    return ["+" * row.residual + (row.activation or "") for row in mkldnn_bn.explain(model, x)]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("terms", SUMS)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_pattern_is_fused_and_computes_the_same(name, terms, training):
    ours, stock = both(Sum(ACTIVATIONS[name](), *SUMS[terms]()), training)
    name = name.strip()
    expected = {
        "alone": [name],
        "residual": [f"+{name}"],
        "projection": [f"+{name}", "+" * (name in ("relu", ""))],
        "repvgg": ["+", "+", f"+{name}"],
    }
    assert described(ours, images()) == expected[terms]
    for memory_format in (torch.contiguous_format, torch.channels_last):
        assert_same_step(ours, stock, images().contiguous(memory_format=memory_format))


@pytest.mark.parametrize("terms", SUMS)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_pattern_between_stages(name, terms, any_size):
    model = nn.Sequential(*(Sum(ACTIVATIONS[name](), *SUMS[terms]()) for _ in range(3)))
    assert assert_same_step_in_float32(*both(model), images()) == {"pointwise"}


def penalty(model):
    return lambda x: torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)[0]


MODES = {
    "double_backward": penalty,
    "forward_mode": lambda model: lambda x: torch.func.jvp(model.eval(), (x,), (x.cos(),))[1],
    "compile": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    "script": torch.jit.script,
    "fx": torch.fx.symbolic_trace,
    "export": lambda model: lambda x: torch.export.export(model.eval(), (x,)).module()(x),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_pattern_in_every_mode(name, mode):
    torch.compiler.reset()
    act = ACTIVATIONS[name]()
    ours, stock = both(nn.Sequential(Sum(act, conv_bn()), Sum(copy.deepcopy(act), nn.Identity())))
    x = images().requires_grad_()
    results = []
    for model in (ours, stock):
        is_reference = model is stock and mode in ("compile", "script", "fx")
        output = (model if is_reference else MODES[mode](model))(x)
        leaves = [x, *model.parameters()]
        wanted = mode not in ("forward_mode", "export")
        gradients = (
            torch.autograd.grad(output.sin().sum(), leaves, materialize_grads=True)
            if wanted
            else ()
        )
        results.append(torch.cat([each.flatten() for each in (output, *gradients)]))
    assert_close(*results, "model")


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", DTYPES)
def test_slope_and_branch_kernels_match_float64(isa, dtype, layout):
    class Model(nn.Module):
        def __init__(self, channels, second):
            super().__init__()
            self.first, self.second = nn.BatchNorm2d(channels), second and nn.BatchNorm2d(channels)
            self.act = nn.Identity() if second else nn.PReLU(channels)

        def forward(self, x, y):
            return self.act(self.first(x) + (self.second(y) if self.second else y))

    for shape, second in itertools.product([(5, 19, 7, 5), (3, 75, 9, 13)], [None, True]):
        ours, stock = both(Model(shape[1], second).to(dtype))
        stock.load_state_dict(ours.to(dtype).state_dict())
        x, y, dy = (torch.randn(shape).to(dtype).contiguous(memory_format=layout) for _ in range(3))
        results = []
        for model, wanted in ((ours, dtype), (stock, torch.float64)):
            leaves = [each.detach().to(wanted).requires_grad_() for each in (x, y)]
            with recording() as records:
                output = model(*leaves)
            layers = (2 if second else 1) * (model is ours)
            assert [record.residual for record in records] == [True] * layers
            gradients = torch.autograd.grad(output, [*leaves, *model.parameters()], dy.to(wanted))
            results.append([output, *gradients])
        for pair in zip(*results, strict=True):
            assert_close(*pair, tolerance_for(dtype))


def test_function_takes_prelu_and_a_layer_says_why_it_cannot():
    prelu, x = nn.PReLU(3).double(), images()
    outputs = [
        mkldnn_bn.batch_norm(x, None, None, training=True, activation=prelu),
        prelu(F.batch_norm(x, None, None, training=True)),
    ]
    assert_close(*(torch.autograd.grad(y.sin().sum(), prelu.weight)[0] for y in outputs), "float64")
    with pytest.raises(ValueError, match="separate layer"):
        mkldnn_bn.BatchNorm2d(3, activation=prelu)
    with pytest.raises(RuntimeError, match="PReLU's weight must have 1 or 3"):
        mkldnn_bn.batch_norm(x, None, None, training=True, activation=nn.PReLU(2))


def test_dropout_is_an_obstacle_only_while_it_drops():
    ours, stock = both(nn.Sequential(nn.BatchNorm2d(3), nn.Dropout2d(0.5), nn.ReLU()))
    assert "eval mode" in mkldnn_bn.explain(ours, images()).rows[0].reason
    assert_same_step(ours, stock, images())
    assert described(ours.eval(), images()) == ["relu"]


class Ordinary(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn_a, self.name, self.flag = (
            nn.Conv2d(3, 3, 1),
            nn.BatchNorm2d(3),
            "bn_a",
            True,
        )

    @property
    def norm(self):
        return getattr(self, self.name)

    def finish(self, y, x):
        return F.relu(y + x)


def annotated(self, x):
    y: torch.Tensor = self.bn_a(x)
    return F.relu(y)


def behind_a_property(self, x):
    return F.relu(self.norm(x))


def in_both_branches(self, x):
    if x.sum() > 0:  # noqa: SIM108
        y = self.bn_a(x)
    else:
        y = self.bn_a(self.conv(x))
    return F.relu(y)


def cast_beside_a_class_name(self, x):
    x = x.type(torch.float64) if not isinstance(self.conv, nn.Sequential) else x
    return F.relu(self.bn_a(x))


def through_a_method(self, x):
    return self.finish(self.bn_a(x), x)


@pytest.mark.parametrize(
    "forward",
    [
        annotated,
        asserted,
        behind_a_property,
        in_both_branches,
        cast_beside_a_class_name,
        through_a_method,
    ],
)
def test_ordinary_source_is_fused(forward):
    model = type("Model", (Ordinary,), {"forward": forward})()
    ours, stock = both(nn.Sequential(nn.BatchNorm2d(3), nn.SiLU(), model))
    assert [row.activation for row in mkldnn_bn.explain(ours, images())] == ["silu", "relu"]
    assert_same_step(ours, stock, images())


def test_registered_activation_is_fused():
    class Leaky(nn.Module):
        negative_slope = 0.3

        def forward(self, x):
            return torch.maximum(x, 0.3 * x)

    model = nn.Sequential(nn.BatchNorm2d(3), Leaky())
    assert "register_activation" in mkldnn_bn.explain(both(model)[0], images()).rows[0].reason
    mkldnn_bn.register_activation(Leaky, "leaky_relu")
    ours, stock = both(model)
    assert described(ours, images()) == ["leaky_relu"]
    assert_same_step(ours, stock, images())
    for arguments in [(Leaky, "tanh"), (Leaky(), "relu"), (nn.Tanh, "relu")]:
        with pytest.raises((TypeError, ValueError), match="must be"):
            mkldnn_bn.register_activation(*arguments)


class OtherEps(Fixed):
    added = 1e-3


@pytest.fixture
def detector():
    mkldnn_bn.register_frozen(Fixed)
    return both(nn.Sequential(nn.Conv2d(3, 3, 1), Fixed(3), nn.ReLU(inplace=True)))


def test_frozen_class_converts_fuses_and_reverts(detector):
    ours, stock = detector
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert isinstance(ours[1], Fixed)
    ours = pickle.loads(pickle.dumps(mkldnn_bn.freeze(ours)))
    assert described(ours, images()) == ["relu"]
    for mode in ("double_backward", "compile", "script", "fx"):
        assert_close(
            MODES[mode](ours)(x := images().requires_grad_()),
            MODES[mode](stock)(x) if mode == "double_backward" else stock(x),
            "model",
        )
    assert_same_step(ours, stock, images())
    assert b"mkldnn_bn" not in pickle.dumps(mkldnn_bn.revert(ours))
    assert type(ours[1]) is Fixed
    assert not hasattr(ours[1], "_fusion")


@pytest.mark.parametrize(
    "after", [[nn.SiLU()], [nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1, groups=16)]]
)
def test_frozen_layers_input_may_be_changed_before_backward(after):
    mkldnn_bn.register_frozen(Fixed)
    stock, x = nn.Sequential(Fixed(16), *after), torch.randn(4, 16, 64, 64)
    ours = mkldnn_bn.convert(copy.deepcopy(stock))
    results = [step_results(m, x, lambda x, m=m: (y := x * 1).add_(m(y))) for m in (ours, stock)]
    for pair in zip(*results, strict=True):
        assert_close(*pair, "stock")


def test_frozen_class_keeps_its_broadcasting_and_promotion(detector):
    ours, stock = (model[1] for model in detector)
    for x in (
        images().float(),
        images()[0],
        images()[:, :1],
        images().transpose(2, 3),
        images().long(),
    ):
        actual, expected = ours(x), stock(x)
        assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
        assert_close(actual, expected, "model")


def test_frozen_class_that_computes_something_else_is_left_alone():
    model = nn.Sequential(OtherEps(3), nn.ReLU())
    assert "register_frozen" in mkldnn_bn.explain(model, images()).rows[0].reason
    mkldnn_bn.register_frozen(OtherEps)
    assert type(mkldnn_bn.convert(model)[0]) is OtherEps
    with pytest.raises(ValueError, match="your own class"):
        mkldnn_bn.register_frozen(nn.BatchNorm2d)


@pytest.mark.parametrize("ours", [False, True])
def test_frozen_layer_with_relu_saves_a_bit_per_value(ours):
    mkldnn_bn.register_frozen(Fixed)
    model = nn.Sequential(nn.BatchNorm2d(16) if ours else Fixed(16), nn.ReLU())
    x, saved = torch.randn(8, 16, 32, 32, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.nbytes) or t, lambda t: t
    ):
        mkldnn_bn.freeze(mkldnn_bn.convert(model))(x)
    # The narrowest vectors have four lanes, and a byte for their bits.
    assert x.numel() / 8 <= sum(saved) <= x.numel() / 4 + 64


def test_explain_names_the_obstacle_and_groups_rows_that_are_alike():
    class Forked(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.joined, self.guarded = (nn.BatchNorm2d(3) for _ in range(3))
            self.instance = nn.InstanceNorm2d(3)

        def forward(self, x):
            y = self.used(x)
            x = torch.cat([self.joined(F.relu(y) * y)])
            try:
                return self.instance(F.relu(self.guarded(x)))
            finally:
                pass

    model = nn.Sequential(*(nn.Sequential(Forked(), Sum(nn.ReLU())) for _ in range(6)))
    report = mkldnn_bn.explain(both(model)[0], input=images())
    words = ["more than once", "a list", "try block", "try block", ""]
    assert all(word in row.reason for word, row in zip(words * 6, report, strict=True))
    assert report.fused_share == pytest.approx(0.2)
    assert "'0.0.used', batch norm on (4, 3, 5, 5), and 5 more" in str(report)
    assert "20% of their values" in str(report)


def test_projection_shortcut_without_running_statistics_is_joined():
    ours, stock = both(torch.func.replace_all_batch_norm_modules_(Block(3, 4)))
    assert [row.residual for row in mkldnn_bn.explain(ours, images())] == [False, True, True]
    assert_same_step(ours, stock, images())
