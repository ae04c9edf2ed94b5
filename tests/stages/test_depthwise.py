"""Depthwise convolutions, fused with the layers around them."""

import copy
import itertools

import pytest
import torch
from helpers import assert_close, error, randomised
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import mkldnn_bn
from mkldnn_bn._core.activations import KINDS, NAMES
from mkldnn_bn._core.settings import recording
from mkldnn_bn._native import depthwise as native
from mkldnn_bn._native.geometry import Geometry
from mkldnn_bn._stages import depthwise

FORMATS = [torch.contiguous_format, torch.channels_last]
SHAPES = [(3, 19, 9, 11), (2, 32, 7, 7), (1, 5, 30, 131), (5, 48, 17, 8)]


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    monkeypatch.setattr(depthwise, "pays", lambda *_: True)


def chain(channels, size=3, stride=1, before=True, after=True, activation=nn.SiLU, **options):
    """Smooth by default, so that float32 and float64 cannot disagree about a kink."""
    options = {"padding": size // 2, "bias": False, "groups": channels, **options}
    conv = nn.Conv2d(channels, channels, size, stride, **options)
    first = [nn.BatchNorm2d(channels), activation()] * before
    return nn.Sequential(*first, conv, *[nn.BatchNorm2d(channels), nn.SiLU()] * after)


def step(model, x, call=None):
    x = x.detach().requires_grad_()
    output = (call or model)(x)
    weights = torch.arange(output.numel()).view(output.shape).mul(0.77).sin().to(output.dtype)
    leaves = {"input": x, **{n: p for n, p in model.named_parameters() if p.requires_grad}}
    gradients = torch.autograd.grad(output, list(leaves.values()), weights)
    return {
        "output": output,
        **dict(zip(leaves, gradients, strict=True)),
        **dict(model.named_buffers()),
    }


def pair(model, shape, memory_format=torch.channels_last, mean=0.5, **options):
    """The converted float32 model, its float64 original, and an input for both."""
    model = randomised(model).float().to(memory_format=memory_format)
    x = (torch.randn(shape) + mean).contiguous(memory_format=memory_format)
    return mkldnn_bn.convert(copy.deepcopy(model), **options), model.double(), x


def check(ours, stock, x, fused=True):
    with recording() as records:
        actual = step(ours, x)
    assert [r.direction for r in records if r.engine == "depthwise"] == [
        "forward",
        "backward",
    ] * fused
    strides = copy.deepcopy(stock).float()(x).stride()
    # Contiguous, where stock's statistics are accurate.
    for name, expected in step(stock.to(memory_format=FORMATS[0]), x.double().contiguous()).items():
        assert_close(actual[name], expected, "simd", name)
    assert actual["output"].stride() == strides
    return actual


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [3, 5, 7])
def test_chain_matches_float64(isa, size, stride, memory_format):
    for shape in SHAPES:
        check(*pair(chain(shape[1], size, stride), shape, memory_format))


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [3, 5, 7])
def test_every_padding(isa, size, stride, memory_format):
    paddings = [(rows, size - 1 - rows) for rows in range(size)] + ["valid", "same"] * (stride == 1)
    for padding in paddings:
        model = chain(18, size, stride, after=False, padding=padding, bias=True)
        check(*pair(model, (2, 18, 12, 15), memory_format))


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("mode", ["train", "eval", "frozen"])
@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
def test_either_layer_in_every_mode(before, after, mode, memory_format):
    model = chain(20, 5, 2, before, after, bias=mode != "train").train(mode == "train")
    ours, stock, x = pair(model, (3, 20, 13, 10), memory_format)
    if mode == "frozen":
        mkldnn_bn.freeze(ours).train()
    check(ours, stock if mode != "frozen" else mkldnn_bn.revert(mkldnn_bn.freeze(stock)), x)
    rows = mkldnn_bn.explain(ours, x).rows
    assert [(r.before_depthwise, r.after_depthwise) for r in rows] == [(True, False)] * before + [
        (False, True)
    ] * after


@pytest.mark.parametrize("name", ["none", *NAMES])
def test_every_activation(isa, name):
    kind = KINDS[name]
    arguments = {"approximate": "tanh"} if name == "gelu_tanh" else {}
    check(*pair(chain(9, activation=lambda: kind.module(**arguments)), (2, 9, 6, 7)))


@pytest.mark.parametrize("memory_format", FORMATS)
def test_large_image_with_a_large_mean_has_the_same_bits_on_any_thread_count(memory_format):
    ours, stock, x = pair(chain(32, 3, 2), (6, 32, 150, 120), memory_format, mean=1000)
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(step(copy.deepcopy(ours), x))
    for name, value in check(ours, stock, x).items():
        assert all(torch.equal(value, each[name]) for each in results), name


@pytest.mark.parametrize("memory_format", FORMATS)
def test_large_mean_that_reaches_the_convolution_costs_no_more_than_in_stock(memory_format):
    """The output is rounded to float32, mean and all, before the layer removes that mean."""
    model = chain(32, before=False, padding=0)
    ours, wide, x = pair(model, (6, 32, 40, 30), memory_format, mean=1000)
    stock = copy.deepcopy(wide).float().to(memory_format=FORMATS[0])
    with recording() as records:
        actual = step(ours, x)
    assert [r.engine for r in records].count("depthwise") == 2
    theirs, expected = step(stock, x.contiguous()), step(wide, x.double().contiguous())
    for name in ("output", "input", "0.weight"):
        assert error(actual[name], expected[name]) <= 2 * error(theirs[name], expected[name]), name
    for name in ("1.running_mean", "1.running_var"):
        assert_close(actual[name], expected[name], "simd", name)


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("stride", [1, 2])
def test_autocast_is_nearer_to_float64_than_stock(isa, stride, memory_format):
    ours, wide, x = pair(chain(27, 5, stride), (4, 27, 19, 21), memory_format)
    stock, x = copy.deepcopy(wide).float(), x.bfloat16()
    with recording() as records:
        actual, theirs = (step(m, x, torch.autocast("cpu")(m)) for m in (ours, stock))
    assert [r.engine for r in records].count("depthwise") == 2
    assert actual["output"].dtype == torch.bfloat16
    expected = step(wide, x.double())
    errors = [sum(error(results[n], expected[n]) for n in expected) for results in (actual, theirs)]
    assert errors[0] <= errors[1]


def test_only_the_gradients_that_are_asked_for():
    for wanted in itertools.product([False, True], repeat=3):
        ours, stock, x = pair(chain(8, after=False), (2, 8, 6, 6))
        outputs = []
        for model, input in ((ours, x), (stock, x.double())):
            model[0].requires_grad_(wanted[1]), model[2].requires_grad_(wanted[2])
            leaves = [
                t for t in (input.requires_grad_(wanted[0]), *model.parameters()) if t.requires_grad
            ]
            loss = model(input).sin().sum()
            outputs.append(torch.autograd.grad(loss, leaves) if leaves else [loss])
        for actual, expected in zip(*outputs, strict=True):
            assert_close(actual, expected, "simd")


def penalty(model):
    def call(x):
        (gradient,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return gradient

    return call


def twice(model):
    def call(x):
        y = model(x)
        torch.autograd.grad(y.sum(), model[2].weight, retain_graph=True)
        return y

    return call


def checkpointed(model):
    return lambda x: checkpoint(model, x, use_reentrant=False)


def compiled(model):
    return torch.compile(model, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("wrap", [penalty, twice, checkpointed, compiled])
def test_other_ways_to_differentiate(wrap):
    ours, stock, x = pair(chain(8, 3, 2), (4, 8, 9, 9))
    actual = step(ours, x, wrap(ours))
    for name, expected in step(stock, x.double(), wrap(stock)).items():
        assert_close(actual[name], expected, "simd", name)


def test_batched_gradients():
    ours, stock, x = pair(chain(4), (2, 4, 3, 3))
    actual, expected = (
        torch.autograd.functional.jacobian(model, input, vectorize=True)
        for model, input in ((ours, x), (stock, x.double()))
    )
    assert_close(actual, expected, "simd")


OTHERS = {
    "dense": lambda: chain(8, groups=1),
    "grouped": lambda: chain(8, groups=4),
    "dilated": lambda: chain(8, dilation=2),
    "reflected": lambda: chain(8, padding_mode="reflect"),
    "even": lambda: chain(8, 4),
    "stride_3": lambda: chain(8, 3, 3),
    "padded_beyond_the_filter": lambda: chain(8, padding=3),
    "alone": lambda: chain(8, before=False, after=False),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_convolutions_stay_torchs(name):
    check(*pair(OTHERS[name](), (3, 8, 9, 9)), fused=False)


@pytest.mark.parametrize("change", ["hook", "parametrisation", "patch", "format"])
def test_changed_convolution_runs_as_written(change, monkeypatch):
    ours, stock, x = pair(chain(8), (3, 8, 9, 9))
    for model in (ours, stock):
        if change == "hook":
            model[2].register_forward_hook(lambda _, __, y: y.flip(3))
        if change == "parametrisation":
            nn.utils.parametrize.register_parametrization(model[2], "weight", nn.Tanh())
    if change == "patch":
        monkeypatch.setattr(F, "conv2d", lambda *args, f=F.conv2d: f(*args).flip(3))
    check(ours, stock, x.contiguous() if change == "format" else x, fused=False)


@pytest.mark.parametrize("save_memory", [False, True])
@pytest.mark.parametrize("hooked", [None, 0, 2, 3, 5, 6])
def test_values_that_nobody_sees_may_change_their_layout(hooked, save_memory):
    pointwise = [nn.Conv2d(*channels, 1, bias=False) for channels in ((4, 16), (16, 4))]
    model = nn.Sequential(pointwise[0], *chain(16), pointwise[1])
    ours, stock, x = pair(model, (3, 4, 9, 8), FORMATS[0], save_memory=save_memory)
    seen = []
    if hooked is None:
        assert {row.layout for row in mkldnn_bn.explain(ours, x)} == {"channels_last"}
    else:
        ours[hooked].register_forward_hook(lambda _, args, y: seen.extend([args[0], y]))
    check(ours, stock, x, fused=hooked != 3)
    assert all(tensor.is_contiguous() for tensor in seen)


def test_small_input_stays_with_torch(monkeypatch):
    monkeypatch.undo()
    check(*pair(chain(16), (2, 16, 8, 8)), fused=False)


def test_wrong_input_raises_what_stock_raises():
    ours, _, x = pair(chain(8, 7, before=False, padding=0), (3, 8, 9, 9))
    for bad in (x[:, :5], x[..., :4], x.double()):
        with pytest.raises(RuntimeError):
            ours(bad)
    assert ours[1].num_batches_tracked == 0


@pytest.mark.parametrize("threads", [8, 56, 128])
@pytest.mark.parametrize("batch", [1, 32])
def test_no_thread_gets_much_more_than_its_share(isa, batch, threads):
    sizes = [(32, 112, 1), (96, 112, 2), (144, 56, 1), (240, 28, 1), (576, 14, 2), (960, 7, 1)]
    for (channels, side, stride), memory_format, backward in itertools.product(
        sizes, FORMATS, [False, True]
    ):
        geometry = Geometry.of((batch, channels, side, side), torch.float32, 0, memory_format)
        plan = native.plan_of(geometry, native.Filter(3, stride, (1, 1)))
        shares = plan.problem.work_shares(threads, backward)
        # A row of one vector of channels is the least that a thread can take.
        assert max(shares) <= 1.25 * sum(shares) / threads + 1, (channels, side, memory_format)
