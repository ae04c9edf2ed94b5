"""Group and instance norm, which keep their classes."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
from chains import LAYOUTS, STAGES, check, pair, penalty, step
from helpers import DTYPES, assert_close, to_layout, tolerance_for
from models import Block
from torch import nn

import mkldnn_bn
from mkldnn_bn._core.settings import recording

pytestmark = pytest.mark.usefixtures("any_size")


def norm(kind, channels, rank=2):
    if kind == "group":
        layer = nn.GroupNorm(next(g for g in (6, 3, 2, 1) if channels % g == 0), channels)
    else:
        tracks = kind == "tracked"
        layer = getattr(nn, f"InstanceNorm{rank}d")(
            channels, affine=True, track_running_stats=tracks
        )
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -1.5, 1.5)
    layer.weight.data[0] = 0
    return layer


@pytest.fixture(params=["group", "instance", "tracked"])
def kind(request):
    return request.param


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


def exact_step(model, x, call=None):
    """In the layout in which torch is accurate, with the gradient that `x`'s dtype gets."""
    model, wide = copy.deepcopy(model).double(), x.double().contiguous().requires_grad_()
    output = call(model, wide) if call else model(wide)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(x.dtype)
    gradients = torch.autograd.grad(output, [wide, *model.parameters()], weights.double())
    return [output, *gradients, *model.buffers()]


def assert_matches(actual, expected):
    for (name, value), wanted in zip(actual.items(), expected, strict=True):
        dtype = value.dtype if value.is_floating_point() else torch.float64
        assert_close(value, wanted, tolerance_for(dtype), name)


@pytest.mark.parametrize("dtype", DTYPES)
def test_fused_with_its_activation(isa, kind, layout, dtype):
    for shape in [(3, 18, 7, 9), (1, 72, 5, 5), (2, 6, 3, 4, 5), (5, 4, 41)]:
        stock = nn.Sequential(norm(kind, shape[1], len(shape) - 2), nn.SiLU())
        stock.to(torch.promote_types(dtype, torch.float32))
        ours = mkldnn_bn.convert(copy.deepcopy(stock))
        x = to_layout(torch.randn(shape).add(0.5).to(dtype), layout)
        for training in (True, False):
            ours.train(training), stock.train(training).load_state_dict(ours.state_dict())
            with recording() as records:
                actual = step(ours, x)
            assert [(r.engine, r.activation) for r in records] == [("simd", "silu")] * 2
            assert_matches(actual, exact_step(stock, x))
            assert actual["output"].stride() == stock(x).stride()
    assert type(ours[0]) is type(stock[0])


@pytest.mark.parametrize("fused", [False, True])
def test_far_from_zero_with_the_same_bits_on_any_thread_count(kind, layout, fused):
    stock = nn.Sequential(norm(kind, 36))
    x, results = to_layout(torch.randn(3, 36, 70, 64) + 1000, layout), []
    for threads in (1, 2, 3, 7):
        torch.set_num_threads(threads)
        ours = mkldnn_bn.convert(copy.deepcopy(stock)) if fused else copy.deepcopy(stock)
        with recording() as records, mkldnn_bn.disable() if fused else mkldnn_bn.enable():
            results.append(step(ours, x))
        assert [record.engine for record in records] == ["simd"] * 2
    assert_matches(results[0], exact_step(stock, x))
    assert all(torch.equal(each[name], results[0][name]) for each in results for name in each)


@pytest.mark.parametrize("stage", STAGES)
def test_fused_with_stages(isa, kind, layout, stage):
    first = STAGES[stage](18, bias=False)
    second = STAGES[stage](width := first.out_channels, bias=False)
    layers = [norm(kind, 18), nn.SiLU(), first, norm(kind, width), nn.SiLU(), second]
    model = nn.Sequential(*layers, norm(kind, second.out_channels), nn.SiLU())
    ours, stock, x = pair(model, (3, 18, 25, 22), layout)
    copied = layout == "channels_last" and kind != "group" and stage != "pooling"
    for _ in range(2):
        check(ours, stock, x, stage, stage, *["copy"] * copied)


def test_residual_block(kind, layout):
    block = Block(6, 12)
    block.bn1, block.bn2, block.downsample[1] = (norm(kind, 12) for _ in range(3))
    block.relu = nn.SiLU()
    ours, stock, x = pair(block, (3, 6, 9, 8), layout)
    rows = mkldnn_bn.explain(ours, x).rows
    assert [(row.activation, row.residual) for row in rows[:2]] == [("silu", False), ("silu", True)]
    assert {row.kind for row in rows} == {"group" if kind == "group" else "instance"}
    actual = step(ours, x)
    assert_matches(actual, exact_step(stock, x))
    assert actual["output"].stride() == stock(x.double()).stride()


def test_prelu_learns_its_slopes(kind):
    ours, stock, x = pair(nn.Sequential(norm(kind, 6), nn.PReLU(6)), (3, 6, 5, 5), "contiguous")
    ours[0].weight.data[0] = stock[0].weight.data[0] = 1
    assert mkldnn_bn.explain(ours, x).rows[0].activation == "prelu"
    assert_matches(step(ours, x), exact_step(stock, x))


def compiled(model, x):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)(x)


@pytest.mark.parametrize("call", [penalty, compiled])
def test_other_ways_to_differentiate(kind, layout, call):
    convolutions = [nn.Conv2d(6, 6, 3, bias=False) for _ in range(2)]
    model = nn.Sequential(convolutions[0], norm(kind, 6), nn.SiLU(), convolutions[1], norm(kind, 6))
    ours, stock, x = pair(model, (3, 6, 11, 9), layout)
    with recording() as records:
        actual = step(ours, x, lambda x: call(ours, x))
    assert "silu" in [record.activation for record in records if record.engine == "simd"]
    assert_matches(actual, exact_step(stock, x, call if call is penalty else None))


def test_input_that_stock_copies_may_be_changed_afterwards():
    ours, stock, x = pair(nn.Sequential(norm("instance", 6), nn.SiLU()), (3, 6, 5, 5))

    def call(model, x):
        output = model(x := x.contiguous(memory_format=torch.channels_last) * 1)
        x.zero_()
        return output

    assert_matches(step(ours, x, lambda x: call(ours, x)), exact_step(stock, x, call))


@pytest.mark.parametrize("hooks", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_enable_alone_runs_group_norm(layout, dtype, hooks):
    stock = norm("group", 12).to(torch.promote_types(dtype, torch.float32))
    x = to_layout(torch.randn(3, 12, 9, 7).add(20).to(dtype), layout)
    copying = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t)
    with mkldnn_bn.enable(), recording() as records, copying if hooks else nullcontext():
        actual = step(stock, x)
    assert [(record.engine, record.kind) for record in records] == [("simd", "group")] * 2
    assert_matches(actual, exact_step(stock, x))
    assert actual["output"].stride() == stock(x).stride()


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize(
    "shape", [(6,), (2, 6), (2, 5, 4, 4), (6, 4, 4), (2, 6, 1, 1), (0, 6, 4, 4)]
)
def test_unusual_input_gets_what_stock_gives(kind, shape, enabled):
    stock, x = nn.Sequential(norm(kind, 6), nn.SiLU()), torch.randn(shape)
    ours, outcomes = mkldnn_bn.convert(copy.deepcopy(stock)), []
    for model in (stock, ours):
        try:
            with mkldnn_bn.enable() if enabled and model is ours else mkldnn_bn.disable():
                outcomes.append(model(x))
        except (IndexError, RuntimeError, ValueError) as error:
            outcomes.append(str(error))
    if isinstance(outcomes[0], str):
        assert outcomes[0] == outcomes[1]
    else:
        torch.testing.assert_close(*outcomes)


def test_hooks_pickles_scripts_and_revert(kind):
    stock = nn.Sequential(norm(kind, 6), nn.ReLU()).eval()
    ours = pickle.loads(pickle.dumps(mkldnn_bn.convert(copy.deepcopy(stock))))
    x = torch.randn(3, 6, 5, 5)
    assert mkldnn_bn.explain(ours, x).fused_share == 1
    assert b"mkldnn_bn." not in pickle.dumps(ours[0])
    assert_close(torch.jit.script(ours)(x), stock(x), "stock")
    with ours[0].register_forward_hook(lambda _, __, y: -y):
        (row,) = mkldnn_bn.explain(ours, x)
        assert (row.engine, row.reason[:6]) == ("torch", "a hook")
    assert pickle.dumps(mkldnn_bn.revert(ours)).count(b"mkldnn_bn") == 0


@pytest.mark.parametrize(("after", "engine"), [(nn.Tanh, "torch"), (nn.SiLU, "simd")])
def test_group_norm_of_short_channels_is_torchs_unless_something_fuses(after, engine):
    ours, stock, x = pair(nn.Sequential(norm("group", 192), after()), (8, 192, 6, 6), "contiguous")
    assert mkldnn_bn.explain(ours, x).rows[0].engine == engine
    assert_matches(step(ours, x), exact_step(stock, x))
