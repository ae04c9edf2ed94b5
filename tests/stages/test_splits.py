"""On larger servers, a stage's threads all get work, and keep out of each other's cache lines."""

import itertools
import math

import pytest
import torch
from chains import LAYOUTS
from splits import shared_lines, shares, split_of, writers
from torch import nn


def depthwise(channels, stride):
    return nn.Conv2d(channels, channels, 3, stride, 1, groups=channels)


# Each with its input's sizes, from ResNets and MobileNets.
BANDED = {
    "depthwise-early": (lambda: depthwise(96, 2), (96, 112, 112)),
    "depthwise-late": (lambda: depthwise(960, 1), (960, 7, 7)),
    "max-pool": (lambda: nn.MaxPool2d(3, 2, 1), (64, 112, 112)),
}
DENSE = {
    "winograd-early": (lambda: nn.Conv2d(64, 64, 3, padding=1), (64, 56, 56)),
    "winograd-late": (lambda: nn.Conv2d(256, 256, 3, padding=1), (256, 14, 14)),
    "winograd-3d": (lambda: nn.Conv3d(32, 32, 3, padding=1), (32, 24, 32, 16)),
    "winograd-grouped": (lambda: nn.Conv2d(144, 144, 3, padding=1, groups=9), (144, 56, 56)),
    "pointwise-early": (lambda: nn.Conv2d(16, 96, 1), (16, 56, 56)),
    "pointwise-late": (lambda: nn.Conv2d(1024, 256, 1), (1024, 14, 14)),
}
CASES = [pytest.param(*case, torch.float32, id=name) for name, case in (BANDED | DENSE).items()]
CASES.append(pytest.param(*BANDED["depthwise-late"], torch.bfloat16, id="depthwise-bfloat16"))


def passes(make, shape, layout, threads, dtype, per_sample):
    """Forward's and backward's split, each with the writer of every element of its result."""
    module = make()
    output = make().to("meta")(torch.empty(shape, device="meta"))
    for backward, result in enumerate((output.shape, shape)):
        split = split_of(module, shape, layout, threads, bool(backward), dtype, per_sample)
        yield split, writers(split, math.prod(result))


def uses_the_team(split):
    """Every thread has work, unless the others could end only a little sooner for it. Cutting the
    tasks further would then repeat about as much work as it saved."""
    work = [share.work for share in split]
    return all(work) or max(work) <= 1.3 * sum(work) / len(work)


@pytest.mark.usefixtures("isa", "any_size")
@pytest.mark.parametrize("threads", [8, 56, 128])
# Group norm and gates keep the samples' sums apart, for which the work is cut in another way.
@pytest.mark.parametrize(("batch", "per_sample"), [(1, False), (8, False), (5, True)])
@pytest.mark.parametrize(("make", "sizes", "dtype"), CASES)
class TestSplits:
    def test_channels_last_shares_no_cache_line(
        self, make, sizes, dtype, batch, per_sample, threads
    ):
        shape = (batch, *sizes)
        for split, writer in passes(make, shape, "channels_last", threads, dtype, per_sample):
            assert shared_lines(writer, dtype) == 0
            assert uses_the_team(split)

    def test_nchw_uses_the_whole_team(self, make, sizes, dtype, batch, per_sample, threads):
        """Its rows end inside cache lines, so threads that share an image also share those."""
        for split, _ in passes(make, (batch, *sizes), "contiguous", threads, dtype, per_sample):
            assert uses_the_team(split)


@pytest.mark.parametrize("threads", [8, 56, 128])
@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.usefixtures("any_size")
def test_slowest_thread_does_not_much_more_than_its_share(isa, batch, threads):
    """The work counts loads and transforms too, so what each thread repeats shows."""
    sizes = [(32, 256), (64, 56), (128, 28), (256, 14), (512, 7 if batch > 1 else 28)]
    limit = 1.6 if isa == "baseline" else 1.4  # whose convolutions stay torch's
    for (channels, side), layout, backward in itertools.product(sizes, LAYOUTS, [False, True]):
        conv, shape = nn.Conv2d(channels, channels, 3, padding=1), (batch, channels, side, side)
        alone, work = (shares(conv, shape, layout, team, backward) for team in (1, threads))
        case = (channels, side, layout, backward)
        # One image has too few tiles to give each of a large team several items.
        assert sum(work) <= (1.4 if batch > 1 else 2) * sum(alone), case
        assert max(work) <= limit * sum(alone) / threads or (batch == 1 and threads > 8), case
        assert all(work), case


@pytest.mark.parametrize("threads", [16, 56, 128])
@pytest.mark.parametrize(("inputs", "outputs", "side"), [(16, 96, 112), (24, 144, 56)])
@pytest.mark.usefixtures("isa", "any_size")
def test_narrow_layers_backward_reads_its_tensors_once(inputs, outputs, side, threads):
    """A sweep for each gradient would be a sixth more work, and wait for memory twice as long."""
    conv, shape = nn.Conv2d(inputs, outputs, 1), (32, inputs, side, side)
    alone, work = (shares(conv, shape, "channels_last", team, True) for team in (1, threads))
    assert sum(work) <= 1.1 * sum(alone)
