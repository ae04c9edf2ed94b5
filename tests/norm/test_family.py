"""Ghost batches, masks and renormalisation."""

import copy
import pickle

import pytest
import torch
from chains import penalty, step
from family import Exact
from helpers import (
    ACTIVATIONS,
    DTYPES,
    LAYOUTS,
    assert_close,
    assert_state_is,
    randomised,
    state_of,
    to_layout,
    tolerance_for,
)
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import mkldnn_bn
from mkldnn_bn._core.settings import recording

KINDS = {
    "ghost": {"ghost_batch_size": 3},
    "masked": {},
    "renorm": {"renorm": (1.2, 0.4)},
    "masked renorm": {"renorm": (3, 5)},
}
SHAPES = [(7, 19, 5, 9), (11, 70, 3), (25, 24), (6, 1, 37), (9, 200, 2, 3, 3), (2, 5, 40, 33)]
LAYERS = [mkldnn_bn.BatchNorm1d] * 4 + [mkldnn_bn.BatchNorm2d, mkldnn_bn.BatchNorm3d]


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def make(kind, shape, dtype=torch.float32, mean=0.5, **options):
    layer = randomised(LAYERS[len(shape)](shape[1], **KINDS[kind], **options))
    layer.to(torch.promote_types(dtype, torch.float32)).running_mean += mean - 1
    x = (torch.randn(shape, dtype=torch.float64) + mean).to(dtype)
    mask = None
    if "masked" in kind:
        mask = torch.rand(shape[0], *shape[2:]) < 0.6
        mask.view(-1)[0] = False
        junk = torch.tensor([torch.nan, torch.inf, 6e4])[torch.randint(3, shape)]
        x = torch.where(mask.unsqueeze(1), x, junk.to(dtype))
    return layer, x, mask


def check(layer, x, mask, layout="contiguous", call=None):
    exact, activation = Exact(layer), ACTIVATIONS[layer.activation]

    def ours(x):
        return mkldnn_bn.to_dense(
            (layer if call is None else call)(to_layout(x, layout), mask=mask)
        )

    with recording() as records, mkldnn_bn.engine("simd"):
        actual = step(layer, x, ours)
    assert {record.engine for record in records} == {"simd"}
    # The gradient that `step` draws is rounded to the output's dtype.
    weights = torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(x.dtype).double()
    leaves = [x.double().requires_grad_(), *exact.parameters()]
    output = activation(exact(leaves[0], mask))
    expected = [output, *torch.autograd.grad(output, leaves, weights), *exact.buffers()]
    for (name, value), wanted in zip(actual.items(), expected, strict=True):
        dtype = value.dtype if value.is_floating_point() else torch.float64
        assert_close(value, wanted, tolerance_for(dtype), name)
    return actual


@pytest.mark.parametrize("layout", LAYOUTS[:3])
@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_the_formula(isa, kind, dtype, layout):
    for shape, activation in zip(SHAPES, [None, "silu", "gelu"] * 2, strict=True):
        check(*make(kind, shape, dtype, activation=activation), layout)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_far_from_zero_with_the_same_bits_on_any_thread_count(kind, layout):
    layer, x, mask = make(kind, (10, 24, 61, 70), mean=1000, activation="silu")
    results = []
    for threads in (1, 2, 3, 7):
        torch.set_num_threads(threads)
        results.append(check(copy.deepcopy(layer), x, mask, layout))
    assert all(torch.equal(each[name], results[0][name]) for each in results for name in each)


def test_eval_mode_and_cumulative_average(kind):
    layer, x, mask = make(kind, (10, 5, 4), momentum=None)
    for training in (True, True, False):
        check(layer.train(training), x, mask)


@pytest.mark.parametrize("activation", [None, "relu", "silu", "prelu"])
@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_residual_and_activation(kind, activation, layout):
    layer, x, mask = make(kind, (10, 6, 5, 7), torch.float64)
    exact, prelu = Exact(layer), nn.PReLU(6, dtype=torch.float64)
    function = prelu if activation == "prelu" else ACTIVATIONS[activation]
    residual = torch.randn_like(x) + 0 * x
    leaves = [to_layout(each, layout).requires_grad_() for each in (x, residual)]
    if activation == "prelu":
        actual = prelu(layer(*leaves, mask=mask))
    else:
        layer.activation = activation
        actual = layer(*leaves, mask=mask)
    valid = leaves[1] if mask is None else torch.where(mask.unsqueeze(1), leaves[1], 0)
    expected = function(exact(leaves[0], mask) + valid)
    assert_close(actual, expected, "float64")
    gradients = [torch.autograd.grad(y.sin().sum(), leaves) for y in (actual, expected)]
    for pair in zip(*gradients, strict=True):
        assert_close(*pair, "float64")


def test_second_derivatives(kind):
    layer, x, mask = make(kind, (7, 3, 4), torch.float64, activation="silu")
    exact = Exact(layer)
    actual = step(layer, x, lambda x: penalty(lambda x: layer(x, mask=mask), x))
    expected = step(exact, x, lambda x: penalty(lambda x: ACTIVATIONS["silu"](exact(x, mask)), x))
    for name in expected:
        assert_close(actual[name], expected[name], "float64", name)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_compiled(kind, layout):
    torch.compiler.reset()
    layer, x, mask = make(kind, (7, 5, 4, 3), activation="silu")
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for training in (True, True, False):
        check(layer.train(training), x, mask, layout, compiled)


def test_renorm_refuses_a_compiled_checkpoint():
    torch.compiler.reset()
    layer, x, _ = make("renorm", (7, 5, 4), activation="silu", momentum=0.9)

    def call(x, mask):
        return checkpoint(layer, x, use_reentrant=False)

    with pytest.raises(RuntimeError, match="outside torch.compile"):
        check(layer, x, None, call=torch.compile(call, backend="aot_eager"))


def test_exported_and_transformed(kind):
    layer, x, mask = make(kind, (7, 5, 4), torch.float64)
    exported = torch.export.export(copy.deepcopy(layer), (x,), {"mask": mask}).module()
    with mkldnn_bn.no_stats_update():
        transformed = torch.func.jvp(lambda x: layer(x, mask=mask), (x,), (torch.ones_like(x),))[0]
    expected = layer(x, mask=mask)
    assert_close(exported(x, mask=mask), expected, "float64")
    assert_close(transformed, expected, "float64")
    torch.testing.assert_close(exported.state_dict(), layer.state_dict())


def test_checkpoint_gives_the_gradient_of_the_first_run(kind):
    layer, x, mask = make(kind, (7, 5, 4), torch.float64, momentum=0.9)
    twin = copy.deepcopy(layer)
    actual = step(layer, x, lambda x: checkpoint(layer, x, None, mask, use_reentrant=False).sin())
    expected = step(twin, x, lambda x: twin(x, mask=mask).sin())
    for name in ("input", "weight"):
        assert_close(actual[name], expected[name], "float64", name)


def test_renorm_refuses_a_reentrant_checkpoint():
    layer, x, _ = make("renorm", (7, 5))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        checkpoint(layer, x.requires_grad_(), use_reentrant=True).sum().backward()


def test_renorm_limits_follow_a_schedule():
    layer, x, _ = make("renorm", (7, 5, 3))
    for layer.renorm in [(1, 0), [2, 1], (float("inf"), float("inf")), None]:
        check(layer, x, None)
    layer.renorm = (float("inf"), float("inf"))
    assert_close(copy.deepcopy(layer)(x), layer.eval()(x), "simd")


def test_ghost_batches_skip_only_the_runs_that_are_not_finite():
    layer, x, _ = make("ghost", (10, 4), momentum=None, skip_nonfinite=True)
    plain, x[4, 0] = copy.deepcopy(layer), torch.inf
    plain.ghost_batch_size = None
    layer(x), [plain(run) for run in x.split([3, 3, 4])]
    assert layer.num_batches_tracked == 2
    torch.testing.assert_close(layer.state_dict(), plain.state_dict())


def test_mask_without_a_position_is_an_empty_batch():
    layer, x, mask = make("masked", (4, 3, 5))
    before = layer.running_var.clone()
    results = step(layer, x, lambda x: layer(x, mask=torch.zeros_like(mask)))
    assert not any(results[name].any() for name in ("output", "input", "weight", "bias"))
    assert torch.equal(layer.running_var, before)


def test_function_takes_a_strided_mask():
    layer, x, mask = make("masked", (4, 3, 6, 5))
    strided = mask.transpose(1, 2).contiguous().transpose(1, 2)
    output = mkldnn_bn.batch_norm(x, None, None, layer.weight, layer.bias, True, mask=strided)
    assert torch.equal(output, layer(x, mask=mask))


ONE = torch.arange(30).view(6, 5) == 3


@pytest.mark.parametrize(
    ("options", "mask", "error", "words"),
    [
        ({}, ONE[:, :4], ValueError, "without its channels"),
        ({}, ONE.unsqueeze(1), ValueError, "without its channels"),
        ({}, ONE.float(), TypeError, "boolean"),
        ({}, [True], TypeError, "Tensor"),
        ({}, ONE, ValueError, "more than 1 value"),
        ({"renorm": (2, 2)}, ONE, ValueError, "more than 1 value"),
        ({"ghost_batch_size": 64}, ~ONE, ValueError, "cannot be combined"),
    ],
)
def test_bad_call_changes_nothing(options, mask, error, words):
    layer, x = mkldnn_bn.BatchNorm1d(3, **options), torch.randn(6, 3, 5)
    layer(x)
    before = state_of(layer)
    with pytest.raises(error, match=words):
        layer(x, mask=mask)
    assert_state_is(layer, before)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"ghost_batch_size": 0}, ValueError),
        ({"ghost_batch_size": 2.0}, TypeError),
        ({"renorm": (0.5, 1)}, ValueError),
        ({"renorm": (2, float("nan"))}, ValueError),
        ({"renorm": 3}, TypeError),
        ({"renorm": (2, 2), "ghost_batch_size": 2}, ValueError),
        ({"renorm": (2, 2), "track_running_stats": False}, ValueError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error, match="renorm|ghost_batch_size"):
        mkldnn_bn.BatchNorm1d(3, **options)


def test_ghost_batch_of_one_value_and_scripting_are_refused():
    layer = mkldnn_bn.BatchNorm1d(3, ghost_batch_size=1)
    with pytest.raises(ValueError, match="more than 1 value"):
        layer(torch.randn(4, 3))
    with pytest.raises(torch.jit.Error, match="cannot train with ghost_batch_size"):
        torch.jit.script(layer)(torch.randn(4, 3, 2))
    assert layer.num_batches_tracked == 0


def test_convert_gives_ghost_batches_and_revert_takes_them():
    stock = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU())
    ours, x = mkldnn_bn.convert(copy.deepcopy(stock), ghost_batch_size=4), torch.randn(13, 4)
    ours = pickle.loads(pickle.dumps(ours))
    (row,) = mkldnn_bn.explain(ours, x)
    assert (row.kind, row.activation) == ("ghost", "relu")
    assert_close(ours(x), torch.cat([stock(run) for run in x.split([4, 4, 5])]), "stock")
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    for options in ({"ghost_batch_size": 0}, {"ghost_batch_size": 4, "sync": True}):
        with pytest.raises(ValueError, match="ghost_batch_size"):
            mkldnn_bn.convert(ours, **options)
        assert ours[1].ghost_batch_size == 4
    assert b"mkldnn_bn" not in pickle.dumps(mkldnn_bn.revert(ours))
    with pytest.raises(ValueError, match="built with renorm"):
        mkldnn_bn.revert(mkldnn_bn.BatchNorm1d(3, renorm=(2, 2)))


def test_explain_and_compare_know_it(kind):
    layer, x, mask = make(kind, (9, 4, 6))
    x = x.nan_to_num(0, 0)
    assert [row.kind for row in mkldnn_bn.explain(layer, x, mask=mask)] == [kind]
    report = mkldnn_bn.compare(layer, x, mask=mask, seconds=0)
    assert [(row.problem, row.note) for row in report] == [("", "")] * 4
    assert 0 < report.rows[2].output_difference < 1e-5


def test_renorm_in_nested_checkpoints_is_refused():
    layer = mkldnn_bn.BatchNorm2d(3, renorm=(3, 5))

    def inner(x):
        return checkpoint(lambda x: layer(x).sin(), x.cos(), use_reentrant=False).sin()

    y = checkpoint(inner, torch.randn(4, 3, 5, 5, requires_grad=True), use_reentrant=False)
    with pytest.raises(RuntimeError, match="cannot repeat its forward"):
        y.sum().backward()


def test_renorm_in_a_selective_checkpoint():
    layer, x = mkldnn_bn.BatchNorm2d(3, renorm=(3, 5)), torch.randn(4, 3, 5, 5) * 2 + 1
    exact = Exact(layer)

    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.add.Tensor])

    def call(x):
        return checkpoint(
            lambda x: (layer(x) + x).sin(), x, use_reentrant=False, context_fn=contexts
        )

    actual = step(layer, x, call)
    for name, expected in step(exact, x.double(), lambda x: (exact(x) + x).sin()).items():
        assert_close(actual[name], expected, "simd", name)
