"""The arena: what comes from it, and what it keeps."""

import gc

import pytest
import torch
from torch import nn

import mkldnn_bn
from mkldnn_bn import cache_info

MIB = 1 << 20


def output(mebibytes=2):
    return mkldnn_bn.batch_norm(torch.randn(mebibytes, 4, MIB // 16), None, None, training=True)


@pytest.fixture(autouse=True)
def _empty_arena():
    gc.collect()
    assert cache_info().live_bytes == 0
    mkldnn_bn.empty_cache()


def test_block_is_recycled_and_empty_cache_returns_it():
    address = output().data_ptr()
    assert cache_info().idle_bytes == 2 * MIB
    y = output()
    assert (y.data_ptr(), cache_info().idle_bytes) == (address, 0)
    del y
    mkldnn_bn.empty_cache()
    assert cache_info().idle_bytes == 0


@pytest.mark.parametrize(
    "hold",
    [
        lambda y: y,
        lambda y: y[1, 2:3],
        lambda y: y.detach(),
        lambda y: y.untyped_storage(),
        lambda y: y.numpy(),
        lambda y: (y * torch.ones((), requires_grad=True)).grad_fn,
    ],
)
def test_block_is_not_reused_while_anything_refers_to_it(hold):
    y = output()
    address, holder = y.data_ptr(), hold(y)
    del y
    assert cache_info().idle_bytes == 0
    assert output().data_ptr() != address
    del holder
    assert cache_info().idle_bytes == 4 * MIB


def test_idle_memory_keeps_to_its_limit():
    mkldnn_bn.set_cache_limit(5 * MIB)
    outputs = [output() for _ in range(4)]
    del outputs
    assert cache_info()[1:] == (4 * MIB, 5 * MIB)
    output(6)
    assert cache_info().idle_bytes == 4 * MIB
    mkldnn_bn.set_cache_limit(0)
    assert cache_info().idle_bytes == 0
    for bad, error in [(-1, ValueError), (2**70, ValueError), ("1", TypeError)]:
        with pytest.raises(error, match="idle_bytes"):
            mkldnn_bn.set_cache_limit(bad)


def result(kind):
    x = torch.randn(2, 4, MIB // 16, requires_grad=True)
    if kind == "blocked":
        return mkldnn_bn.to_blocked(x.detach(), 8).data
    y = mkldnn_bn.BatchNorm1d(4)(x)
    return y.detach() if kind == "output" else torch.autograd.grad(y, x, x.detach())[0]


@pytest.mark.parametrize("kind", ["output", "gradient", "blocked"])
def test_results_have_ordinary_storage(kind):
    y = result(kind)
    assert cache_info().live_bytes == y.nbytes
    values = y.clone()
    lazy = torch._lazy_clone(y).add_(1)
    assert torch.equal(lazy, values + 1)
    assert torch.equal(y.resize_(2 * y.numel())[: values.numel()], values.flatten())
    assert torch.add(torch.ones(MIB * 3), 1, out=result(kind).resize_(0)).eq(2).all()
    assert result(kind).untyped_storage().resize_(0).nbytes() == 0
    y = result(kind)
    assert torch.equal(y.clone(), y.share_memory_())


@pytest.mark.parametrize("switch", [mkldnn_bn.enable, mkldnn_bn.disable])
def test_memory_profiler_sees_the_output(switch):
    x = torch.randn(4, 4, MIB // 16)
    with switch(), torch.profiler.profile(profile_memory=True) as profile:
        mkldnn_bn.batch_norm(x, None, None, training=True)
    sizes = [event.self_cpu_memory_usage for event in profile.events()]
    assert (max(sizes), min(sizes)) == (4 * MIB, -4 * MIB)


def test_enable_puts_large_tensors_of_every_kind_in_the_arena():
    before = [torch.ones(MIB), torch.ones(MIB).to_mkldnn()]
    with mkldnn_bn.enable():
        del before  # these are freed through our allocator, which never saw them
        tensors = [torch.ones(MIB), torch.ones(MIB).to_mkldnn(), torch.ones(100)]
        assert cache_info().live_bytes == 8 * MIB
        assert cache_info().idle_bytes == 4 * MIB
    assert cache_info().idle_bytes == 0
    tensors.append(torch.ones(MIB))
    assert cache_info().live_bytes == 8 * MIB
    assert all(tensor.to_dense().eq(1).all() for tensor in tensors)
    del tensors
    assert cache_info()[:2] == (0, 0)


def test_with_restores_what_was_before():
    def served():
        tensor = torch.empty(MIB)
        return cache_info().live_bytes == tensor.nbytes

    mkldnn_bn.enable()
    with mkldnn_bn.enable():
        with mkldnn_bn.disable():
            assert not served()
        assert served()
    assert served()
    mkldnn_bn.disable()
    with pytest.raises(KeyError), mkldnn_bn.enable():
        raise KeyError
    assert not served()


def test_neighbouring_blocks_join():
    with mkldnn_bn.enable():
        blocks = [torch.empty(MIB) for _ in range(8)]
        start = blocks[0].data_ptr()
        del blocks[::2], blocks
        whole = torch.empty(8 * MIB)
        assert (whole.data_ptr(), cache_info().idle_bytes) == (start, 0)


def test_changing_image_sizes_take_what_the_largest_takes():
    steps = [(nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(5)]
    model = mkldnn_bn.convert(nn.Sequential(*(module for step in steps for module in step)))

    def held_after(sizes):
        with mkldnn_bn.enable():
            for size in sizes:
                model(torch.ones(2, 32, size, size)).sum().backward()
            return sum(cache_info()[:2])

    assert held_after([96, 200, 131, 240, 117, 256, 170, 250]) <= 1.05 * held_after([256])


def test_memory_that_recent_steps_have_not_used_goes_back():
    def steps(count, blocks):
        for _ in range(count):
            tensors = [torch.empty(MIB) for _ in range(blocks)]
            del tensors
        return cache_info().idle_bytes

    with mkldnn_bn.enable():
        assert {steps(1, 40) for _ in range(40)} == {160 * MIB}
        assert steps(100, 10) == 40 * MIB
