"""What every stage must do. A new back end joins by an entry in `STAGES`."""

import copy
import itertools
import re

import pytest
import torch
from chains import (
    LAYOUTS,
    STAGES,
    Concatenating,
    Gated,
    around,
    chain,
    check,
    in_mode,
    pair,
    penalty,
    stages_in,
    step,
)
from family import Exact
from helpers import assert_close, error
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import mkldnn_bn
from mkldnn_bn._core.activations import KINDS, NAMES
from mkldnn_bn._core.settings import recording

pytestmark = pytest.mark.usefixtures("any_size")
SHAPES = [(3, 19, 9, 11), (2, 32, 7, 7), (1, 5, 30, 131), (5, 80, 17, 8)]


@pytest.fixture(params=STAGES)
def stage(request):
    return request.param


@pytest.fixture(params=[name for name in STAGES if name != "pooling"])
def convolution(request):
    return request.param


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


def test_chain_matches_float64(isa, stage, layout):
    for shape in SHAPES:
        check(*pair(chain(stage, shape[1]), shape, layout), stage)


@pytest.mark.parametrize("mode", ["train", "eval", "frozen", "untracked"])
@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
def test_either_layer_in_every_mode(stage, before, after, mode, layout):
    bias = mode in ("eval", "frozen") or not after
    model = chain(stage, 20, bias, before=before, after=after).train(mode == "train")
    if mode == "untracked":
        torch.func.replace_all_batch_norm_modules_(model)
    ours, stock, x = pair(model, (3, 20, 13, 10), layout)
    if mode == "frozen":
        mkldnn_bn.freeze(ours).train()
        stock = mkldnn_bn.revert(mkldnn_bn.freeze(stock))
    check(ours, stock, x, stage)
    report = mkldnn_bn.explain(ours, x)
    expected = [(None, stage)] * before + [(stage, None)] * after
    assert [(row.stage_before, row.stage_after) for row in report] == expected
    assert [row[1:] for row in report.convolutions] == [(stage, "")] * (stage != "pooling")


@pytest.mark.parametrize("name", ["none", *NAMES])
def test_every_activation(isa, stage, name):
    arguments = {"approximate": "tanh"} if name == "gelu_tanh" else {}
    model = chain(stage, 9, after=False, activation=lambda: KINDS[name].module(**arguments))
    check(*pair(model, (2, 9, 6, 7)), stage)


def two_stages(first, second, channels=18):
    """The layer between them has no pass of its own, in either direction."""
    conv = STAGES[first](channels, bias=False)
    return nn.Sequential(*around(conv, after=False), *chain(second, conv.out_channels))


@pytest.mark.parametrize("second", STAGES)
def test_any_two_stages_compose(stage, second, layout):
    ours, stock, x = pair(two_stages(stage, second), (3, 18, 21, 18), layout)
    for _ in range(2):  # later calls take a shorter way
        check(ours, stock, x, stage, second)


def test_large_image_with_a_large_mean_has_the_same_bits_on_any_thread_count(stage, layout):
    ours, stock, x = pair(two_stages(stage, stage, 32), (4, 32, 90, 70), layout, mean=1000)
    results = []
    for threads in (1, 2, 5, 13):
        torch.set_num_threads(threads)
        results.append(step(copy.deepcopy(ours), x))
    torch.set_num_threads(2)
    for name, value in check(ours, stock, x, stage, stage)[0].items():
        assert all(torch.equal(value, each[name]) for each in results), name


def test_large_mean_that_reaches_the_convolution(stage, layout):
    """With nothing after it that would remove the mean, and so magnify its rounding."""
    model = chain(stage, 32, True, after=False, activation=nn.Identity)
    ours, stock, x = pair(model, (4, 32, 30, 21), layout)
    for each in (ours, stock):
        each[0].bias.data.fill_(1000)
    check(ours, stock, x, stage)


def test_only_the_gradients_that_are_asked_for(stage):
    count = 2 + len(list(STAGES[stage](8, bias=True).parameters()))
    for wanted in itertools.product([False, True], repeat=count):
        ours, stock, x = pair(chain(stage, 8, True, after=False), (2, 8, 6, 6))
        outputs = []
        for model, input in ((ours, x), (stock, x.double())):
            owners = (input, model[0], *model[2].parameters())
            for owner, needed in zip(owners, wanted, strict=True):
                owner.requires_grad_(needed)
            leaves = [t for t in (input, *model.parameters()) if t.requires_grad]
            loss = model(input).sin().sum()
            outputs.append(torch.autograd.grad(loss, leaves) if leaves else [loss])
        for actual, expected in zip(*outputs, strict=True):
            assert_close(actual, expected, "simd")


def twice(model, x):
    y = model(x)
    torch.autograd.grad(y.sum(), model[0].weight, retain_graph=True)
    return y


def checkpointed(model, x):
    return checkpoint(model, x, use_reentrant=False)


def compiled(model, x):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)(x)


def saved_elsewhere(model, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t):
        return model(x)


def with_a_strided_input(model, x):
    return model(x[:, :, ::2])


@pytest.mark.parametrize(
    "call", [penalty, twice, checkpointed, compiled, saved_elsewhere, with_a_strided_input]
)
def test_other_ways_to_differentiate(stage, call):
    ours, stock, x = pair(two_stages(stage, stage, 8), (4, 8, 19, 15))
    with recording() as records:
        actual = step(ours, x, lambda x: call(ours, x))
    assert ((stage, "forward") in stages_in(records)) == (call is not compiled)
    for name, expected in step(stock, x.double(), lambda x: call(stock, x)).items():
        assert_close(actual[name], expected, "simd", name)


def test_batched_gradients(stage):
    ours, stock, x = pair(two_stages(stage, stage, 4), (2, 4, 6, 5))
    actual, expected = (
        torch.autograd.functional.jacobian(model, input, vectorize=True)
        for model, input in ((ours, x), (stock, x.double()))
    )
    assert_close(actual, expected, "simd")


def test_output_may_be_changed_in_place(stage):
    ours, stock, x = pair(chain(stage, 8, after=False), (2, 8, 6, 6))
    actual = step(ours, x, lambda x: ours(x).mul_(2))
    for name, expected in step(stock, x.double(), lambda x: stock(x).mul_(2)).items():
        assert_close(actual[name], expected, "simd", name)


def test_change_in_place_before_backward_raises_as_in_stock(stage):
    ours, stock, x = pair(chain(stage, 8), (2, 8, 6, 6))
    names = ["input", *(name for name, _ in ours.named_parameters() if name.endswith("weight"))]
    for changed, (model, input) in itertools.product(names, [(ours, x), (stock, x.double())]):
        loss = model(input).sum()
        with torch.no_grad():
            {"input": input, **dict(model.named_parameters())}[changed].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_weight_changed_through_data_is_seen(convolution):
    ours, stock, x = pair(chain(convolution, 8), (2, 8, 6, 6))
    check(ours, stock, x, convolution)
    for model in (ours, stock):
        model[2].weight.data[0].neg_()
    check(ours, stock, x, convolution)
    for model in (ours, stock):  # and one that lies in no usual way
        model[2].weight.data = model[2].weight.data.repeat(1, 1, 1, 2)[..., ::2]
    check(ours, stock, x, convolution)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e30])
def test_one_sample_never_reaches_another_in_eval_mode(isa, stage, layout, value):
    ours, _, x = pair(chain(stage, 19).eval(), (3, 19, 7, 9), layout)
    clean, x[1] = ours(x), value
    assert torch.equal(ours(x)[::2], clean[::2])


@pytest.mark.parametrize("change", ["hook", "parametrisation", "patch", "subclass"])
def test_changed_convolution_runs_as_written(convolution, change, monkeypatch):
    ours, stock, x = pair(chain(convolution, 8), (3, 8, 9, 9))
    for model in (ours, stock):
        if change == "hook":
            model[2].register_forward_hook(lambda _, __, y: y.flip(3))
        if change == "parametrisation":
            nn.utils.parametrize.register_parametrization(model[2], "weight", nn.Tanh())
        if change == "subclass":
            model[2].__class__ = type("Other", (nn.Conv2d,), {})
    if change == "patch":
        monkeypatch.setattr(F, "conv2d", lambda *args, f=F.conv2d: f(*args).flip(3))
    check(ours, stock, x)
    word = {"parametrisation": "parametrised"}
    assert word.get(change, change) in mkldnn_bn.explain(ours, x).convolutions[0].reason


@pytest.mark.parametrize("hooked", [0, 1, 3, 4])
def test_hook_beside_a_stage_sees_stocks_values(stage, hooked, layout):
    ours, stock, x = pair(chain(stage, 8), (3, 8, 9, 9), layout)
    seen = [], []
    for model, values in zip((ours, stock), seen, strict=True):
        model[hooked].register_forward_hook(lambda _, a, y, v=values: v.extend([a[0], y]))
    check(ours, stock, x, stage)
    for actual, expected in zip(seen[0], seen[1][-2:], strict=True):
        assert_close(actual, expected, "simd")
        assert actual.stride() == expected.stride()


def test_convolution_that_touches_no_norm_stays_torchs(convolution):
    model = nn.Sequential(nn.BatchNorm2d(8), nn.Tanh(), STAGES[convolution](8))
    ours, stock, x = pair(model, (3, 8, 9, 9))
    check(ours, stock, x)
    assert "norm layer on either side" in mkldnn_bn.explain(ours, x).convolutions[0].reason


def test_shape_on_which_torch_is_as_fast_stays_with_torch(convolution, torch_is_as_fast):
    ours, stock, x = pair(chain(convolution, 2), (2, 2, 4, 4))
    check(ours, stock, x)
    assert "as fast" in mkldnn_bn.explain(ours, x).convolutions[0].reason


def test_wrong_input_raises_what_stock_raises(convolution):
    ours, stock, x = pair(chain(convolution, 8, before=False), (3, 8, 9, 9))
    for bad in (x[:, :5], x[..., :0], x.double(), x.bfloat16(), x[0, 0]):
        with pytest.raises(RuntimeError) as expected:
            stock.float()(bad)
        with pytest.raises(expected.type, match=re.escape(str(expected.value))):
            ours(bad)
    assert ours[1].num_batches_tracked == 0


def test_autocast_is_no_further_from_float64_than_stock(isa, convolution, layout):
    ours, wide, x = pair(chain(convolution, 27), (4, 27, 19, 21), layout)
    stock, x = copy.deepcopy(wide).float(), x.bfloat16()
    with recording() as records:
        actual, theirs = (step(m, x, torch.autocast("cpu")(m)) for m in (ours, stock))
    assert stages_in(records) == [(convolution, "forward"), (convolution, "backward")]
    assert actual["output"].dtype == torch.bfloat16
    expected = step(wide, x.double())
    errors = [sum(error(results[n], expected[n]) for n in expected) for results in (actual, theirs)]
    assert errors[0] <= errors[1]


def test_nchw_input_meets_a_channels_last_weight(isa, convolution):
    ours, stock, x = pair(chain(convolution, 19), (3, 19, 21, 18))
    check(ours, stock, x.contiguous(), convolution)


def gated(stage, channels):
    """After an op that keeps channels apart, a norm would cancel most of the gate's gradient."""
    model = chain(stage, channels, after=stage not in ("depthwise", "pooling"))
    model.insert(2, Gated(channels))
    return model


def concatenating(stage, channels):
    return Concatenating(chain(stage, channels))


@pytest.mark.parametrize("mode", ["train", "eval", "frozen"])
def test_gate_scales_the_input_on_its_way_in(isa, stage, layout, mode):
    for shape in SHAPES:
        model = in_mode(gated(stage, shape[1]), mode)
        _, records = check(*pair(model, shape, layout), "pooling", stage)
        assert [r.engine for r in records if r.gated] == [stage, stage]


@pytest.mark.parametrize("mode", ["train", "eval", "frozen"])
def test_concatenation_is_read_in_parts(isa, stage, layout, mode):
    for shape in [(3, 53, 9, 11), (2, 80, 7, 7), (1, 64, 30, 131)]:
        model = in_mode(concatenating(stage, shape[1]), mode)
        copies = ["copy"] * 3 * (mode == "train")
        _, records = check(*pair(model, shape, layout), *copies, stage)
        assert [(r.engine, r.parts) for r in records if r.parts] == [(stage, 3)] * 2


@pytest.mark.parametrize("make", [gated, concatenating])
def test_gates_and_parts_have_the_same_bits_on_any_thread_count(stage, layout, make):
    ours, _, x = pair(make(stage, 53), (3, 53, 40, 37), layout, mean=100)
    if make is gated:
        ours[2].conv = nn.Identity()  # it is torch's, whose bits depend on the threads
    results = []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        results.append(step(copy.deepcopy(ours), x))
    assert all(
        torch.equal(each[name], value) for each in results[1:] for name, value in results[0].items()
    )


def with_other_strides(model, x):
    def transposed(tensor):
        return (
            tensor.mT.contiguous().mT
            if tensor.dim() == 4
            else tensor.repeat_interleave(2)[::2].view(tensor.shape)
        )

    with torch.autograd.graph.saved_tensors_hooks(transposed, lambda tensor: tensor):
        return model(x)


@pytest.mark.parametrize("make", [gated, concatenating])
@pytest.mark.parametrize(
    "call",
    [penalty, with_other_strides, lambda model, x: checkpoint(model, x, use_reentrant=False)],
)
def test_gates_and_parts_differentiate_in_other_ways(stage, layout, make, call):
    ours, stock, x = pair(make(stage, 53), (3, 53, 9, 11), layout)
    with recording() as records:
        actual = step(ours, x, lambda x: call(ours, x))
    assert any(r.gated or r.parts for r in records)
    for name, expected in step(stock, x.double(), lambda x: call(stock, x)).items():
        assert_close(actual[name], expected, "simd", name)


def check_options(stage, layout, training, **options):
    """With layers that have these options on both sides, against their formula."""
    model = chain(stage, 20)
    for index in (0, 3):
        model[index] = mkldnn_bn.BatchNorm2d(model[index].num_features, **options)
    ours, exact, x = pair(model.train(training), (7, 20, 9, 11), layout)
    exact[0], exact[3] = Exact(exact[0]), Exact(exact[3])
    with recording() as records:
        actual = step(ours, x)
    assert stages_in(records) == [(stage, "forward"), (stage, "backward")]
    for name, expected in step(exact, x.double()).items():
        assert_close(actual[name], expected, "simd", name)


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_ghost_batches_on_both_sides(stage, layout, size):
    check_options(stage, layout, True, ghost_batch_size=size)


@pytest.mark.parametrize("training", [True, False])
def test_renormalised_layers_on_both_sides(stage, layout, training):
    check_options(stage, layout, training, renorm=(3, 5))


@pytest.mark.parametrize("make", [lambda: nn.MaxPool2d(2), lambda: nn.Conv2d(16, 16, 1)])
def test_constant_channel_far_from_zero_has_no_variance(make, layout):
    model = nn.Sequential(make(), nn.BatchNorm2d(16, momentum=1))
    ours, _, x = pair(model, (8, 16, 60, 70), layout)
    with recording() as records:
        ours(x.fill_(12345670))
    assert stages_in(records)
    assert ours[1].running_var.max() == 0
