"""The pool of output memory."""

import gc

import pytest
import torch
from helpers import run_python

import mkldnn_bn
from mkldnn_bn import cache_info

MIB = 1 << 20


def output(mebibytes=2):
    return mkldnn_bn.batch_norm(torch.randn(mebibytes, 4, MIB // 16), None, None, training=True)


@pytest.fixture(autouse=True)
def _empty_pool():
    gc.collect()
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


def test_small_outputs_are_ordinary_and_pooled_ones_can_be_shared():
    small = mkldnn_bn.batch_norm(torch.randn(8, 3), None, None, training=True)
    assert small.resize_(100).numel() == 100
    y = output()
    assert torch.equal(y.clone(), y.share_memory_())


MEASURING = """
        import random, resource, torch, mkldnn_bn
        def megabytes(field):
            pages = int(open("/proc/self/statm").read().split()[field])
            return pages * resource.getpagesize() / 2**20
"""


def test_memory_levels_off():
    code = """
        def growth(shapes, kind):
            sizes = []
            for shape in shapes:
                x = kind(torch.ones(shape, requires_grad=True))
                y = mkldnn_bn.BatchNorm1d(shape[1])(x)
                mkldnn_bn.to_dense(y).sum().backward()
                del x, y
                sizes.append(megabytes(1))
            half = len(sizes) // 2
            return max(sizes[half:]) - max(sizes[:half])
        small = [(2 + i % 10, 1 + i // 10 % 20, 1 + i // 200) for i in range(5000)]
        random.seed(0)
        random.shuffle(small)
        large = [(4, 16, random.randrange(5000, 100000)) for _ in range(200)]
        print(growth(small, mkldnn_bn.to_blocked), growth(large, lambda x: x))
        print(mkldnn_bn.cache_info().idle_bytes / 2**20)
    """
    # A fixed threshold keeps glibc's own heap from adding noise.
    result = run_python(MEASURING + code, MALLOC_MMAP_THRESHOLD_="131072")
    small, large, idle = map(float, result.stdout.split())
    assert small < 8
    assert large < 25  # one block of the largest size
    assert idle < 2 * 3 * 25  # twice the three that are ever live together


def test_running_out_of_memory_empties_the_pool_and_then_raises():
    code = """
        import pytest
        layer, x = mkldnn_bn.BatchNorm1d(4), torch.ones(400, 4, 1 << 16)
        layer(x[:300])
        limit = int((megabytes(0) + 200) * 2**20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        y = layer(x)
        assert mkldnn_bn.cache_info()[:2] == (400 << 20, 0)
        with pytest.raises(torch.OutOfMemoryError, match="could not allocate"):
            layer(x)
        print(int(layer.num_batches_tracked))
    """
    assert run_python(MEASURING + code).stdout == "2\n"
