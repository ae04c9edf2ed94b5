"""The layers behave as torch's do, and bad input changes nothing."""

import copy
import pickle

import pytest
import torch
from helpers import HALVES, assert_close, assert_same_step, assert_state_is, randomised, state_of
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import mkldnn_bn
from mkldnn_bn._core.settings import recording

OPTIONS = [
    {},
    {"affine": False},
    {"bias": False},
    {"track_running_stats": False},
    {"momentum": None},
    {"momentum": 1, "eps": 0.1},
]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("BatchNorm1d", (6, 3)),
        ("BatchNorm1d", (4, 3, 5)),
        ("BatchNorm2d", (4, 3, 5, 2)),
        ("BatchNorm3d", (4, 3, 2, 3, 2)),
        ("SyncBatchNorm", (4, 3, 5, 2)),
    ],
)
def test_layer_follows_stock_through_its_modes(name, shape, options):
    stock = randomised(getattr(nn, name)(3, **{k: v for k, v in options.items() if k != "bias"}))
    if "bias" in options:  # older torch has no such argument
        stock.bias = None
    ours = getattr(mkldnn_bn, name)(3, **options, dtype=torch.float64)
    ours.load_state_dict(stock.state_dict())
    assert isinstance(ours, type(stock)) == (name != "SyncBatchNorm")
    for training, tracking in [(True, True), (True, True), (False, True), (True, False)] * 2:
        for layer in (ours, stock):
            layer.train(training)
            layer.track_running_stats = tracking and layer.running_mean is not None
        assert_same_step(ours, stock, torch.rand(shape).double())
    stock.load_state_dict(ours.state_dict())
    assert ours.state_dict()._metadata == stock.state_dict()._metadata


@pytest.mark.parametrize(
    "counter",
    [
        torch.tensor(4),
        torch.tensor(4.0),
        torch.tensor([4]),
        torch.arange(6)[4],
        torch.tensor(4).int(),
    ],
)
def test_batch_counter_of_any_kind_counts(counter):
    layer = mkldnn_bn.BatchNorm1d(3, momentum=None)
    layer.num_batches_tracked = counter
    layer(torch.ones(8, 3))
    assert counter == 5
    torch.testing.assert_close(layer.running_mean, torch.full((3,), 0.2))


def test_autograd_notices_that_the_batch_counter_changed():
    layer = mkldnn_bn.BatchNorm1d(3)
    scaled = layer.weight.sum() * layer.num_batches_tracked
    layer(torch.randn(4, 3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        scaled.backward()


def test_checkpoint_without_a_batch_counter_loads():
    old = {k: v + 1 for k, v in nn.BatchNorm2d(3).state_dict().items() if "num_batches" not in k}
    layer = mkldnn_bn.BatchNorm2d(3)
    layer.load_state_dict(old)
    assert layer.num_batches_tracked == 0
    assert layer.running_mean.tolist() == [1, 1, 1]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_layer_copies_with_its_options(clone):
    layer = mkldnn_bn.BatchNorm1d(3, activation=nn.LeakyReLU(0.2), skip_nonfinite=True)
    other, x = clone(layer), torch.randn(8, 3)
    assert "activation='leaky_relu', negative_slope=0.2, skip_nonfinite=True" in repr(other)
    assert torch.equal(other(x), layer(x))
    assert not list(other.children())


def test_swa_update_bn():
    batches = [torch.randn(8, 3) + i for i in range(3)]
    ours, stock = mkldnn_bn.BatchNorm1d(3), nn.BatchNorm1d(3)
    for layer in (ours, stock):
        torch.optim.swa_utils.update_bn(batches, layer)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize("kind", [lambda x: x, mkldnn_bn.to_blocked])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 3, 0, 4)])
def test_empty_batch_keeps_the_gradient_chain(shape, training, kind):
    layer = mkldnn_bn.BatchNorm2d(3, activation="relu").train(training)
    x, residual = (torch.empty(shape, requires_grad=True) for _ in range(2))
    y = mkldnn_bn.to_dense(layer(kind(x), kind(residual)))
    y.sum().backward()
    assert y.shape == x.grad.shape == residual.grad.shape == shape
    assert layer.weight.grad.tolist() == layer.bias.grad.tolist() == [0, 0, 0]
    stock = nn.BatchNorm2d(3).train(training)
    stock(x)
    assert_state_is(layer, stock.state_dict())


def test_inference_mode():
    ours, stock, x = mkldnn_bn.BatchNorm2d(3), nn.BatchNorm2d(3), torch.randn(8, 3, 128, 128)
    with torch.inference_mode(), recording() as records:
        assert_close(ours(x), stock(x), "stock")
    assert records[0].engine == "simd"
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize("dtype", HALVES)
def test_autocast_casts_nothing(dtype):
    layer, x = mkldnn_bn.BatchNorm1d(4), torch.randn(8, 4)
    with torch.autocast("cpu", dtype), recording() as records:
        assert layer(x).dtype == torch.float32
        y = layer(nn.Linear(4, 4)(x))
        y.square().sum().backward()
    assert (y.dtype, layer.weight.grad.dtype) == (dtype, torch.float32)
    assert [record.engine for record in records] == ["simd"] * 3


@pytest.mark.parametrize("size", [4, 256])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_two_forwards_then_outputs_modified_in_place(activation, size):
    ours = mkldnn_bn.BatchNorm2d(3, activation=activation).double()
    stock = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU() if activation else nn.Identity()).double()
    x = torch.randn(2, 3, size, size, dtype=torch.float64, requires_grad=True)
    assert not ours(x)._is_view()
    gradients = [
        torch.autograd.grad((ours(x).mul_(2) * ours(x.cos()).add_(1)).sum(), x)[0],
        torch.autograd.grad((stock(x).mul(2) * stock(x.cos()).add(1)).sum(), x)[0],
    ]
    assert_close(*gradients, "float64")


@pytest.mark.parametrize("create_graph", [False, True])
def test_eval_backward_uses_the_statistics_of_its_forward(create_graph):
    layer, x = mkldnn_bn.BatchNorm1d(3, eps=1e-12).eval(), torch.randn(8, 3, requires_grad=True)
    y = layer(x)
    layer.train()(torch.randn(8, 3) * 10)
    assert torch.autograd.grad(y.sum(), x, create_graph=create_graph)[0].eq(1).all()


def test_gradient_of_zeros_without_memory():
    x = torch.randn(8, 3, requires_grad=True)
    mkldnn_bn.BatchNorm1d(3)(x).sgn().sum().backward()
    assert not x.grad.any()


def test_pruned_and_parametrised_weights():
    ours, stock = mkldnn_bn.BatchNorm1d(3).double(), nn.BatchNorm1d(3).double()
    for layer in (ours, stock):
        prune.custom_from_mask(layer, "weight", torch.tensor([1, 0, 1]))
        nn.utils.parametrize.register_parametrization(layer, "bias", nn.Sigmoid())
    assert_same_step(ours, stock, torch.randn(8, 3).double())


def test_meta_device_and_default_device():
    layer = mkldnn_bn.BatchNorm2d(3, momentum=None, activation="silu", device="meta")
    y = layer(torch.empty(2, 3, 4, 4, device="meta"))
    y.sum().backward()
    assert y.is_meta
    assert layer.weight.grad.shape == (3,)
    layer, x = mkldnn_bn.BatchNorm1d(3), torch.randn(8, 3)
    with torch.device("meta"):
        assert layer(x).is_cpu


def test_tensor_subclass_keeps_its_behaviour():
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(8, 3)
    y = mkldnn_bn.BatchNorm1d(3)(x.as_subclass(Tagged))
    assert type(y) is Tagged
    assert torch.equal(y, mkldnn_bn.BatchNorm1d(3)(x))


ones = torch.ones
BAD_ARGUMENTS = [
    ({"input": ones(3)}, "input must have at least 2"),
    ({"input": ones(1, 3)}, "more than 1 value"),
    ({"input": ones(4, 5)}, "weight should contain 5"),
    ({"input": [1.0], "training": False}, "input must be a Tensor"),
    ({"input": ones(4, 3, dtype=torch.int64)}, "input must be float32"),
    ({"input": ones(4, 3, dtype=torch.complex64)}, "input must be float32"),
    ({"input": ones(4, 3).double()}, "weight must be a dense torch.float64"),
    ({"input": ones(4, 3).to_sparse()}, "sparse"),
    ({"eps": 0.0}, "eps must be positive"),
    ({"eps": -1.0, "training": False}, "eps must be non-negative"),
    ({"momentum": None}, "momentum must be a float"),
    ({"training": 1}, "training must be a bool"),
    ({"running_var": None}, "running_var"),
    ({"running_mean": None, "running_var": None, "training": False}, "evaluation mode"),
    ({"running_var": ones(2)}, "running_var should contain 3"),
    ({"running_var": ones(0)}, "running_var should contain 3"),
    ({"running_var": ones(3, requires_grad=True)}, "not differentiable"),
    ({"bias": ones(3).bfloat16()}, "bias must be a dense torch.float32"),
    ({"bias": ones(3, device="meta")}, "on cpu"),
    ({"bias": "none"}, "bias must be a Tensor"),
]


@pytest.mark.parametrize(("changes", "message"), BAD_ARGUMENTS)
def test_bad_arguments_raise_what_stock_raises(changes, message):
    def arguments():
        good = {"input": torch.randn(4, 3), "running_mean": ones(3), "running_var": ones(3)}
        return {**good, "weight": ones(3), "training": True, **changes}

    with pytest.raises(Exception, match=".") as stock:
        F.batch_norm(**arguments())
    good = torch.zeros(3), ones(3), ones(3)
    for training in (True, False):  # so that the bad call finds a plan waiting
        mkldnn_bn.batch_norm(torch.randn(4, 3), *good, training=training)
    ours = arguments()
    with pytest.raises(stock.type, match=message) as raised:
        mkldnn_bn.batch_norm(**ours)
    assert raised.type is stock.type
    assert ours["running_mean"] is None or ours["running_mean"].tolist() == [1, 1, 1]


def shrunk(tensor, nbytes):
    tensor.untyped_storage().resize_(nbytes)
    return tensor


@pytest.mark.parametrize(
    ("make_arguments", "error"),
    [
        (lambda: (ones(4, 3),), ValueError),
        (lambda: (ones(1, 3, 1, 1),), ValueError),
        (lambda: (ones(4, 5, 2, 2),), RuntimeError),
        (lambda: (ones(4, 3, 2, 2).double(),), RuntimeError),
        (lambda: (ones(4, 3, 2, 2, device="meta"),), RuntimeError),
        (lambda: (shrunk(ones(4, 3, 2, 2), 0),), RuntimeError),
        (lambda: (shrunk(ones(4, 3, 200, 200), 16),), RuntimeError),
        (lambda: (shrunk(ones(4, 3, 200, 200)[::2], 16),), RuntimeError),
        (lambda: (ones(()).expand(2**20, 3, 2**12, 2**12),), torch.OutOfMemoryError),
        (lambda: (None,), TypeError),
        (torch.inference_mode()(lambda: (ones(4, 3, 2, 2),)), RuntimeError),
        (lambda: (ones(4, 3, 2, 2), ones(5)), RuntimeError),
        (lambda: (ones(4, 3, 2, 2), ones(2, device="meta")), RuntimeError),
        (lambda: (ones(4, 3, 2, 2), "residual"), TypeError),
    ],
)
def test_bad_input_leaves_the_layer_untouched(make_arguments, error):
    layer = mkldnn_bn.BatchNorm2d(3)
    before = state_of(layer)
    with pytest.raises(error):
        layer(*make_arguments())
    assert_state_is(layer, before)


def test_mkldnn_input_gets_the_dtype_error_of_dense_input():
    with pytest.raises(RuntimeError, match="weight must be a dense torch.float32"):
        mkldnn_bn.BatchNorm2d(3).bfloat16()(ones(2, 3, 4, 4).to_mkldnn())


def test_expanded_running_statistics_cannot_be_updated():
    mean = torch.zeros(3)
    with pytest.raises(RuntimeError, match="running_var is updated in place"):
        mkldnn_bn.batch_norm(torch.randn(4, 3), mean, ones(()).expand(3), training=True)
    assert not mean.any()


@pytest.mark.parametrize("activation", ["tanh", "prelu", nn.Tanh(), nn.ReLU, F.relu, ["relu"]])
def test_unknown_activation_names_the_valid_ones(activation):
    with pytest.raises(ValueError, match="activation must be one of 'relu', 'relu6'"):
        mkldnn_bn.BatchNorm2d(3, activation=activation)
