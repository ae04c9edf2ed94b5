"""`enable()` puts our back ends under torch's own convolution, and changes nothing else."""

import copy
import gc
import itertools
import random
from contextlib import nullcontext

import pytest
import torch
from chains import LAYOUTS, Bare, penalty, step
from geometries import random_convolution
from helpers import assert_close, to_layout
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

import mkldnn_bn
from mkldnn_bn._core.settings import recording

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
SHAPE = (4, 32, 24, 24)
BOTH = [("winograd", "forward"), ("winograd", "backward")]


def convolutions(records):
    return [(record.engine, record.direction) for record in records if record.is_convolution]


def enabled_step(model, x, call=None, **options):
    with mkldnn_bn.enable(**options), recording() as records:
        return step(model, x, call), convolutions(records)


def assert_like_float64(actual, model, x, call=lambda model, x: model(x)):
    wide = copy.deepcopy(model).double()
    for name, expected in step(wide, x.double(), lambda x: call(wide, x)).items():
        assert_close(actual[name], expected, "simd", name)


def conv():
    return nn.Conv2d(32, 32, 3, padding=1)


@pytest.mark.parametrize("seed", range(3))
def test_any_geometry_has_float64s_values_and_stocks_strides(seed, alone):
    draw = random.Random(seed)
    for _ in range(25):
        model, shape = random_convolution(draw)
        x = to_layout(torch.randn(shape), draw.choice(LAYOUTS))
        if x.dim() > 3:
            model.weight.data = to_layout(model.weight.data, draw.choice(LAYOUTS))
        actual, ran = enabled_step(model, x)
        assert [(engine != "torch", direction) for engine, direction in ran] == [
            (True, "forward"),
            (True, "backward"),
        ], model
        assert_like_float64(actual, model, x)
        for name, theirs in step(model, x).items():
            strides = zip(theirs.shape, actual[name].stride(), theirs.stride(), strict=True)
            assert all(length == 1 or a == b for length, a, b in strides), (name, model)


@pytest.mark.parametrize("converts", [False, True])
@pytest.mark.parametrize("cls", [nn.Conv1d, nn.ConvTranspose1d])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("shape", [(4, 1, 40), (1, 1, 40), (4, 16, 1), (1, 16, 40), (4, 16, 40)])
def test_signal_with_an_axis_of_length_1_gets_stocks_strides(shape, order, cls, converts, alone):
    """A series of one variable, transposed from (batch, time, 1), is channels-last to torch."""
    stock, x = Bare(cls(shape[1], 24, 3, padding=1)), torch.empty_permuted(shape, order).normal_()
    model = mkldnn_bn.convert(copy.deepcopy(stock)) if converts else stock
    (actual, _), expected = enabled_step(model, x, convolutions=not converts), step(stock, x)
    for name, theirs in expected.items():
        strides = zip(theirs.shape, actual[name].stride(), theirs.stride(), strict=True)
        assert all(length == 1 or a == b for length, a, b in strides), name
        assert_close(actual[name], theirs, "simd", name)


class Functional(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean(), self.bias, padding=1)


class Tagged(torch.Tensor):
    pass


def hooked():
    module = conv()
    module.register_forward_hook(lambda module, args, output: output * 2)
    return module


def compiled(backend):
    def call(model, x):
        torch.compiler.reset()
        return torch.compile(model, backend=backend, fullgraph=True)(x)

    return call


def called(model, x):
    return model(x)


USES = {
    "subclass": (lambda: Functional(32, 32, 3), called),
    "hook": (hooked, called),
    "parametrisation": (lambda: weight_norm(conv()), called),
    "tensor subclass": (conv, lambda model, x: model(x.as_subclass(Tagged))),
    "script": (conv, lambda model, x: torch.jit.script(model)(x)),
    "aot_eager": (conv, compiled("aot_eager")),
    "inductor": (conv, compiled("inductor")),
    "unbatched": (conv, lambda model, x: model(x[0])),
    "vmap": (conv, lambda model, x: torch.vmap(model)(x)),
}


@pytest.mark.parametrize("use", USES)
def test_it_reaches_every_use_of_the_op(use):
    make, call = USES[use]
    model, x = make(), torch.randn(SHAPE)
    actual, ran = enabled_step(model, x, lambda x: call(model, x))
    assert ran == BOTH
    assert_like_float64(actual, model, x, called if use in ("aot_eager", "inductor") else call)


RECORDERS = {
    "trace": lambda model, x: torch.jit.trace(model, x),
    "make_fx": lambda model, x: make_fx(model)(x),
    "before dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("converts", [False, True])
@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("recorder", RECORDERS)
def test_recorded_graph_has_every_op_that_we_take(recorder, has_run, converts, alone):
    """`torch.jit.trace` records no `aten::convolution`, but the op that torch's kernel calls."""
    norm = nn.BatchNorm2d(32, track_running_stats=False)
    stock = nn.Sequential(conv(), norm, nn.SiLU(), conv(), nn.GroupNorm(4, 32), conv()).eval()
    model, (x, other) = copy.deepcopy(stock), torch.randn(2, *SHAPE)
    with mkldnn_bn.enable(), torch.no_grad():
        if converts:
            mkldnn_bn.convert(model)
        if has_run:
            stock(x), model(x)
        graph = RECORDERS[recorder](model, x)
        with recording() as records:
            stock(x)
    assert convolutions(records) == BOTH[:1] * 3
    assert_close(graph(other), stock.double()(other.double()), "float32_block")


def test_tensor_subclass_keeps_its_class():
    with mkldnn_bn.enable():
        assert type(conv()(torch.randn(SHAPE).as_subclass(Tagged))) is Tagged


class Padded(torch.Tensor):
    shape = property(lambda self: torch.Size((2, *self.size()[1:])))


@pytest.mark.parametrize("kind", ["subclass", "attribute"])
def test_plan_follows_the_tensor_and_not_what_python_says_of_it(kind, fresh_plans):
    model, x = conv(), torch.randn(SHAPE)
    odd = x.as_subclass(Padded if kind == "subclass" else torch.Tensor)
    if kind == "attribute":
        odd.stride = 8
    with mkldnn_bn.enable(), recording() as records:
        assert torch.equal(model(odd), model(x))
    assert convolutions(records) == BOTH[:1] * 2


def per_sample_gradients(model, x):
    def loss(parameters, sample):
        return torch.func.functional_call(model, parameters, sample).sin().sum()

    parameters = dict(model.named_parameters())
    return torch.vmap(torch.func.grad(loss), (None, 0))(parameters, x)["weight"]


def tangent(model, x):
    return torch.func.jvp(lambda x: model(x).sin(), (x,), (x.cos(),))[1]


@pytest.mark.parametrize("call", [penalty, per_sample_gradients, tangent])
def test_higher_derivatives_and_transforms(call):
    model, x = conv(), torch.randn(SHAPE)
    actual, ran = enabled_step(model, x, lambda x: call(model, x))
    assert set(BOTH) <= set(ran)
    assert_like_float64(actual, model, x, call)


@pytest.mark.parametrize("kind", ["float64", "mkldnn off", "unlike any timed", "empty"])
def test_other_calls_get_torchs_own_bits(kind):
    model, x = conv(), torch.randn(SHAPE)
    if kind == "float64":
        model, x = model.double(), x.double()
    if kind == "unlike any timed":
        model = nn.Conv2d(32, 32, 3, padding=4096, dilation=4096, groups=2)
    x = x[:0] if kind == "empty" else x
    with torch.backends.mkldnn.flags(enabled=kind != "mkldnn off", allow_tf32=None):
        (actual, ran), expected = enabled_step(model, x), step(model, x)
    assert ran == [("torch", "forward"), ("torch", "backward")]
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


@pytest.mark.parametrize(
    "change",
    [
        {"input": torch.zeros(4, 31, 24, 24)},
        {"input": torch.zeros(4, 32, 2, 24), "padding": 0},
        {"weight": torch.zeros(32, 32, 3, 3, dtype=torch.float64)},
        {"bias": torch.zeros(31)},
        {"bias": torch.zeros(32, 1)},
        {"stride": 0},
        {"stride": (1, 1, 1)},
        {"padding": -1},
        {"dilation": 0},
        {"groups": 3},
        {"groups": 0},
    ],
)
def test_bad_call_raises_what_it_raises_in_stock(change):
    arguments = {"input": torch.zeros(SHAPE), "weight": torch.zeros(32, 32, 3, 3), **change}
    with pytest.raises(RuntimeError) as expected:
        F.conv2d(**arguments)
    with mkldnn_bn.enable(), pytest.raises(RuntimeError) as actual:
        F.conv2d(**arguments)
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize("wanted", ["input", "weight", "bias"])
def test_only_the_gradient_that_is_asked_for(wanted):
    model, x = conv(), torch.randn(SHAPE, requires_grad=True)
    leaf = {"input": x, **dict(model.named_parameters())}[wanted]
    with mkldnn_bn.enable(), recording() as records:
        (actual,) = torch.autograd.grad(model(x).sin().sum(), leaf)
    assert convolutions(records) == BOTH
    assert_close(actual, torch.autograd.grad(model(x).sin().sum(), leaf)[0], "stock")


@pytest.mark.usefixtures("alone")
def test_transforms_can_be_turned_off_for_the_process():
    stock, x = nn.Sequential(conv(), nn.BatchNorm2d(32)), torch.randn(SHAPE)
    for model in (stock, mkldnn_bn.convert(copy.deepcopy(stock))):
        with mkldnn_bn.enable():
            engines = {engine for engine, _ in enabled_step(model, x, winograd=False)[1]}
            with recording() as records:
                step(model, x)
        assert engines == {"direct"}
        assert convolutions(records) == BOTH


@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("use", ["subclass", "hook", "parametrisation", "script"])
@pytest.mark.parametrize("fuse", [True, False])
def test_one_models_refusal_of_transforms_holds_in_backward_too(use, fuse):
    make, call = USES[use]
    refusing = mkldnn_bn.convert(nn.Sequential(make()), fuse=fuse, winograd=False)
    x = torch.randn(SHAPE)
    for model in (refusing, copy.deepcopy(refusing)):
        _, ran = enabled_step(model, x, lambda x, model=model: call(model, x))
        assert ran == [("direct", "forward"), ("direct", "backward")]
    assert enabled_step(conv(), x)[1] == BOTH
    del model  # the copy, whose refusal would hold for any computed weight
    gc.collect()
    mkldnn_bn.revert(refusing)
    assert enabled_step(refusing, x, lambda x: call(refusing, x))[1] == BOTH


def test_enable_shows_a_notebook_what_it_did():
    assert repr(mkldnn_bn.enable()) == "<mkldnn_bn is enabled>"


@pytest.mark.parametrize("route", ["enable", "convert"])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(8, 16, 1, 2), (8, 8, 64, 64)),
        (lambda: nn.Conv2d(3, 4, 1, 2), (2, 3, 4, 4)),
        (lambda: nn.Conv2d(3, 16, 1, 16), (2, 3, 64, 64)),
        (lambda: nn.Conv2d(3, 16, 1, 100), (2, 3, 64, 64)),
        (lambda: nn.Conv2d(16, 16, 1, 4, groups=16), (4, 16, 32, 32)),
        (lambda: nn.ConvTranspose2d(16, 3, 1, 2, output_padding=1), (4, 16, 16, 16)),
        (lambda: nn.Conv3d(4, 16, 1, 2), (2, 4, 16, 16, 16)),
    ],
)
def test_we_take_every_convolution_on_which_torch_writes_out_of_bounds(make, shape, route):
    calls = checked_to_second_order(make(), shape, "channels_last", route)
    assert calls == [("pointwise", "forward"), ("pointwise", "backward")]


@pytest.mark.parametrize("route", ["enable", "convert"])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(64, 4, (22, 1), padding=(10, 0)), (2, 64, 12, 12)),
        (lambda: nn.Conv2d(16, 16, (31, 3), (2, 1), (15, 1)), (2, 16, 31, 9)),
        (lambda: nn.ConvTranspose2d(64, 32, (64, 1), 2, (31, 0), groups=2), (2, 64, 12, 12)),
        (lambda: nn.Conv3d(32, 32, (7, 3, 3), (2, 1, 1), (3, 1, 1), groups=2), (2, 32, 5, 9, 9)),
    ],
)
def test_filter_as_tall_as_its_input_is_ours_because_torch_miscounts_its_rows(
    make, shape, route, torch_is_as_fast
):
    calls = checked_to_second_order(make(), shape, "contiguous", route)
    assert [engine != "torch" for engine, _ in calls] == [True, True]


def checked_to_second_order(conv, shape, layout, route):
    """Compares two steps with float64, and returns the first one's convolution calls."""
    stock, x = Bare(conv), torch.randn(shape)
    model, given = copy.deepcopy(stock), to_layout(x, layout)
    with mkldnn_bn.enable() if route == "enable" else nullcontext(), recording() as records:
        model = mkldnn_bn.convert(model) if route == "convert" else model
        first, second = step(model, given), step(model, given, lambda x: squared_penalty(model, x))
    assert_like_float64(first, stock, x)
    assert_like_float64(second, stock, x, squared_penalty)
    return convolutions(records)[:2]


def squared_penalty(model, x):
    return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0]


@pytest.mark.parametrize(
    ("geometry", "width"), [((1, 2, 1, 2), 1), ((2, 2, 3, 2), 1), ((1, 3, 1, 3), 2)]
)
def test_filter_that_sees_only_padding_is_ours_because_torch_crashes(
    geometry, width, torch_is_as_fast
):
    conv = nn.Conv2d(48, 24, *geometry).to(memory_format=torch.channels_last)
    x = torch.randn(2, 48, 23, width).to(memory_format=torch.channels_last).requires_grad_()
    with mkldnn_bn.enable(), recording() as records:
        y = conv(x)
        y.sum().backward()
    assert [record.engine != "torch" for record in records] == [True, True]
    assert torch.equal(y, conv.bias.view(-1, 1, 1).expand_as(y))
    assert not x.grad.any()
    assert not conv.weight.grad.any()
