"""Blocked tensors, and PyTorch's own `to_mkldnn()` tensors."""

import copy
import gc
import pickle

import pytest
import torch
from helpers import DTYPES, assert_close, assert_same_step, check, make_case, to_layout
from models import Block
from torch import nn
from torch.utils import _pytree as pytree

import mkldnn_bn
from mkldnn_bn import BlockedTensor, to_blocked, to_dense
from mkldnn_bn._compat.mkldnn import mkldnn_memory
from mkldnn_bn._core.settings import recording


def in_blocks(x, block):
    """The blocked form as it is defined."""
    groups = -(-x.shape[1] // block)
    padded = x.new_zeros(len(x), groups * block, *x.shape[2:])
    padded[:, : x.shape[1]] = x
    return padded.unflatten(1, (groups, block)).movedim(2, -1)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("block", [8, 16])
@pytest.mark.parametrize("dtype", DTYPES)
def test_blocked_form_and_round_trip(dtype, block, layout):
    shapes = [(3, 5), (2, 19, 3), (2, 16, 7, 7), (3, 21, 33, 35), (2, 9, 3, 4, 5), (0, 3, 2, 2)]
    torch.set_num_threads(1)  # which puts the last two past the threshold for streaming stores
    for shape in [*shapes, (3, 160, 50, 46), (3, 168, 49, 47)]:
        x = to_layout(torch.randn(shape).to(dtype), layout)
        blocked = to_blocked(x, block)
        assert (blocked.shape, blocked.block) == (x.shape, block)
        assert torch.equal(blocked.data, in_blocks(x, block))
        assert torch.equal(to_dense(blocked), x)
        assert torch.equal(to_dense(to_blocked(blocked, 24 - block)), x)
        if memory_format := {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(shape)):
            dense = to_dense(blocked, memory_format)
            assert dense.is_contiguous(memory_format=memory_format)
            assert torch.equal(dense, x)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("threads", [2, 3, 56])
def test_conversions_may_be_cut_anywhere_between_threads(threads, memory_format):
    torch.set_num_threads(threads)
    # More threads than positions, a cut inside an image, and one among streaming stores.
    for shape in [(1, 1003, 7, 7), (5, 43, 13, 11), (3, 256, 54, 49)]:
        x = torch.randn(shape).contiguous(memory_format=memory_format)
        blocked = to_blocked(x, 8)
        assert torch.equal(blocked.data, in_blocks(x, 8))
        assert torch.equal(to_dense(blocked, memory_format), x)


def test_blocked_tensor_is_a_pytree_and_pickles():
    blocked = to_blocked(torch.randn(2, 5, 3))
    doubled = pytree.tree_map(lambda data: data * 2, pickle.loads(pickle.dumps(blocked)))
    assert torch.equal(to_dense(doubled), to_dense(blocked) * 2)


@pytest.mark.parametrize("block", [8, 16])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("engine", ["simd", "onednn"])
def test_padding_is_zero_in_every_result(engine, training, block):
    x = to_blocked(torch.randn(3, block + 3, 4, 5), block)
    x.data[:, -1, ..., 3:] = float("nan")
    x.data.requires_grad_()
    layer = mkldnn_bn.BatchNorm2d(block + 3, eps=1e-5 * training).train(training)
    nn.init.ones_(layer.bias)
    with mkldnn_bn.engine(engine):
        y = layer(x, x if engine == "simd" else None)
    y.data.backward(torch.ones_like(y.data))
    assert to_dense(y).isfinite().all()
    assert layer.weight.grad.isfinite().all()
    assert not y.data[:, -1, ..., 3:].any()
    if engine == "onednn":  # otherwise the residual passes the gradient's own padding on
        assert not x.data.grad[:, -1, ..., 3:].any()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(6, 5), (4, 20, 7), (4, 20, 5, 6), (3, 9, 3, 4, 5)])
def test_plain_mkldnn_tensors(shape, training):
    for absent in [(), ("bias",), ("weight", "bias")]:
        check(make_case(shape, layout="mkldnn", training=training, **dict.fromkeys(absent)))
    check(make_case(shape, layout="mkldnn", training=training, activation="relu", residual=True))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("rank", [2, 3])
def test_convolution_output_keeps_its_layout(rank, fused, training):
    conv = getattr(nn, f"Conv{rank}d")(32, 20, 1)
    stock = getattr(nn, f"BatchNorm{rank}d")(20).train(training)
    ours = getattr(mkldnn_bn, f"BatchNorm{rank}d")(20, activation="relu" if fused else None)
    ours.train(training)
    x = conv(torch.randn(4, 32, *[5] * rank).to_mkldnn()).detach().requires_grad_()
    dense, residual = x.to_dense().detach().requires_grad_(), torch.randn(x.shape)
    with recording() as records:
        y = ours(x, residual.to_mkldnn() if fused else None)
    expected = (stock(dense) + residual).relu() if fused else stock(dense)
    grad = torch.randn(x.shape)
    dx, dw = torch.autograd.grad(y.to_dense(), (x, ours.weight), grad)

    memory = mkldnn_memory(x)
    assert memory.block > 0
    assert records[0].layout == f"blocked{memory.block}"
    assert mkldnn_memory(y)[1:4] == mkldnn_memory(dx)[1:4] == memory[1:4]
    references = (expected, *torch.autograd.grad(expected, (dense, stock.weight), grad))
    for actual, reference in zip((y.to_dense(), dx.to_dense(), dw), references, strict=True):
        assert_close(actual, reference, "stock")


def from_a_convolution(x):
    identity = torch.eye(x.shape[1]).view(*[x.shape[1]] * 2, *[1] * (x.dim() - 2))
    blocked = getattr(torch, f"conv{x.dim() - 2}d")(x if x.is_mkldnn else x.to_mkldnn(), identity)
    assert mkldnn_memory(blocked).block > 0
    return blocked


# With a large mean, or a gradient of one sign, oneDNN's backward would be inaccurate.
@pytest.mark.parametrize(("mean", "grad_mean", "clones"), [(0, 0, 0), (1000, 0, 1), (0, 5, 1)])
@pytest.mark.parametrize("shape", [(8, 32, 20, 20), (8, 20, 20, 20), (4, 32, 6, 10, 10)])
def test_torch_writes_blocked_results_without_a_copy(shape, mean, grad_mean, clones, monkeypatch):
    dense, grad = torch.randn(shape) + mean, torch.randn(shape) + grad_mean
    x, dy = from_a_convolution(dense).requires_grad_(), from_a_convolution(grad)
    ours = getattr(mkldnn_bn, f"BatchNorm{len(shape) - 2}d")(shape[1])
    nn.init.normal_(ours.weight)
    nn.init.normal_(ours.bias)
    exact = mkldnn_bn.revert(nn.Sequential(copy.deepcopy(ours))).double()[0]
    copied, clone = [], torch.Tensor.clone
    with monkeypatch.context() as patch, recording() as records:
        patch.setattr(torch.Tensor, "clone", lambda t: copied.append(t) or clone(t))
        y = ours(x)
        dx, *rest = torch.autograd.grad(y, (x, ours.weight, ours.bias), dy)
    assert (len(copied), [each.engine for each in records]) == (clones, ["onednn"] * 2)

    leaves = (dense.double().requires_grad_(), exact.weight, exact.bias)
    output = exact(leaves[0])
    expected = (output, *torch.autograd.grad(output, leaves, grad.double()), exact.running_var)
    results = (y.to_dense(), dx.to_dense(), *rest, ours.running_var)
    for result, reference in zip(results, expected, strict=True):
        assert_close(result, reference, "onednn")
    for result in (y, dx):  # a convolution reads the padding too
        assert from_a_convolution(result.detach()).to_dense().isfinite().all()


def test_resnet_block_trains_on_mkldnn_tensors():
    stock = Block(16, 32)
    ours = mkldnn_bn.convert(copy.deepcopy(stock))
    x = torch.randn(4, 16, 8, 8)
    with recording() as records:
        assert_same_step(ours, stock, x, "stock", call=lambda x: ours(x.to_mkldnn()).to_dense())
    assert {record.layout[:7] for record in records} == {"blocked"}


def test_unknown_mkldnn_descriptor_goes_through_dense(monkeypatch):
    monkeypatch.setattr(mkldnn_bn._native.geometry, "mkldnn_memory", lambda tensor: None)
    check(make_case((4, 20, 5, 6), layout="mkldnn"))


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("size", [1, 8])
@pytest.mark.parametrize("blocked", [False, True])
def test_reshaped_mkldnn_result_keeps_its_memory_alive(blocked, size, direction):
    x = torch.randn(4096 // size**2, 16, size, size).to_mkldnn()
    x = (nn.Conv2d(16, 16, 1)(x) if blocked else x).detach().requires_grad_()
    gc.collect()
    before = mkldnn_bn.cache_info().live_bytes
    result = mkldnn_bn.BatchNorm2d(16)(x)
    if direction == "backward":
        (result,) = torch.autograd.grad(result, x, torch.randn(x.shape).to_mkldnn())
    assert mkldnn_bn.cache_info().live_bytes > before
    expected, flat = result.to_dense().detach().flatten(), result.detach().reshape(-1)
    del result
    mkldnn_bn.empty_cache()
    assert torch.equal(flat.to_dense(), expected)
    del flat
    assert mkldnn_bn.cache_info().live_bytes == before


def test_model_with_a_head_trains_on_mkldnn_tensors():
    stock = nn.Sequential(nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 10))
    ours, x = mkldnn_bn.convert(copy.deepcopy(stock)), torch.randn(8, 16, 8, 8)
    assert_same_step(ours, stock, x, "stock", call=lambda x: ours(x.to_mkldnn()).to_dense())


def test_plain_mkldnn_output_is_allocated_without_a_copy(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "clone", None)
    y = mkldnn_bn.BatchNorm2d(3)(torch.randn(4, 3, 5, 5).to_mkldnn())
    assert (y.device, y.is_inference()) == (torch.device("cpu"), False)


def test_mkldnn_input_has_second_derivatives():
    x = torch.randn(4, 3, 5, 5, requires_grad=True)
    results = []
    for layout in ("mkldnn", "contiguous"):
        y = to_dense(mkldnn_bn.batch_norm(to_layout(x, layout), None, None, training=True))
        (dx,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(dx.square().sum(), x)[0])
    assert_close(*results, "simd")


@pytest.mark.parametrize(
    ("data", "shape", "block", "error"),
    [
        (torch.zeros(2, 1, 4, 8), (2, 9, 4), 8, RuntimeError),
        (torch.zeros(2, 1, 4, 8), (2, 3, 400), 8, RuntimeError),
        (torch.zeros(2, 1, 4, 8), (2, 3, 4), 16, RuntimeError),
        (torch.zeros(2, 1, 4, 4), (2, 3, 4), 4, ValueError),
        (torch.zeros(2, 0, 4, 8), (2, -3, 4), 8, ValueError),
        (torch.zeros(2, 8), (2,), 8, ValueError),
        (torch.zeros(2, 1, 4, 8, dtype=torch.int32), (2, 3, 4), 8, NotImplementedError),
        ([1.0], (2, 3, 4), 8, TypeError),
    ],
)
def test_malformed_blocked_tensors_raise(data, shape, block, error):
    blocked, good = BlockedTensor(data, shape, block), torch.randn(2, 3, 4)
    with pytest.raises(error):
        to_dense(blocked)
    with pytest.raises(error):
        mkldnn_bn.batch_norm(blocked, None, None, training=True)
    with pytest.raises(error):
        mkldnn_bn.batch_norm(good, None, None, training=True, residual=blocked)


def test_bad_conversion_arguments_raise():
    x = torch.randn(2, 3, 4)
    with pytest.raises(ValueError, match="block must be 8 or 16, got 4"):
        to_blocked(x, 4)
    with pytest.raises(RuntimeError, match="memory_format"):
        to_dense(to_blocked(x), torch.channels_last)
    with pytest.raises(TypeError, match="input must be a Tensor"):
        to_blocked([1.0])
