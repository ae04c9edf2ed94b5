"""The arena under random sizes and lifetimes. This also runs under the sanitizers."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mkldnn_bn
from mkldnn_bn import cache_info

EVENTS = [
    mkldnn_bn.empty_cache,
    mkldnn_bn.disable,
    *[mkldnn_bn.enable] * 4,
    lambda: mkldnn_bn.set_cache_limit(0),
    lambda: mkldnn_bn.set_cache_limit(5 << 20),
    *[lambda: mkldnn_bn.set_cache_limit(None)] * 2,
]


def churn(seed):
    """Returns the most that was live. Each tensor holds its own number until it is dropped."""
    chance, live, peak = random.Random(seed), [], 0
    for number in range(700):
        if chance.random() < 0.03:
            chance.choice(EVENTS)()
        while live and chance.random() < len(live) / 60:
            mark, tensor = live.pop(chance.randrange(len(live)))
            assert tensor.to_dense().eq(mark).all()
        tensor = torch.full((int(2 ** chance.uniform(13, 20)),), seed * 1000.0 + number)
        start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        dense = [other for _, other in live if not other.is_mkldnn]
        assert all(end <= t.data_ptr() or t.data_ptr() + t.nbytes <= start for t in dense)
        live.append((seed * 1000 + number, tensor.to_mkldnn() if number % 5 == 0 else tensor))
        info = cache_info()
        assert info.idle_bytes <= info.limit_bytes
        peak = max(peak, info.live_bytes)
    return peak


@pytest.mark.parametrize("seeds", [[0], [1], [2, 3, 4, 5]])
def test_blocks_never_overlap_or_leak(seeds):
    gc.collect()
    before = cache_info().live_bytes
    mkldnn_bn.enable()
    with ThreadPoolExecutor(len(seeds)) as pool:
        assert min(pool.map(churn, seeds)) > before + (10 << 20)
    mkldnn_bn.disable()
    assert cache_info()[:2] == (before, 0)
