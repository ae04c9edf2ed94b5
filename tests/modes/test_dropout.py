"""Under `enable()`, `bernoulli_` gives torch's values, and leaves the generator as torch does."""

import math
import threading

import pytest
import torch
from helpers import DTYPES
from torch import nn

import mkldnn_bn
from mkldnn_bn._core.settings import recording

INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def compare(draw, calls=1, seed=0):
    """`draw` takes a generator, and makes that many calls of our kernel."""

    def outcome():
        generator = torch.Generator().manual_seed(seed)
        return draw(generator), generator.get_state(), torch.randn(3, generator=generator)

    expected = outcome()
    with mkldnn_bn.enable(), recording() as records:
        actual = outcome()
    assert [record.engine for record in records] == ["bernoulli"] * calls
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("dtype", [*DTYPES, *INTEGERS])
def test_every_dtype(isa, dtype):
    compare(lambda g: torch.empty(70, 101, dtype=dtype).bernoulli_(0.3, generator=g))


@pytest.mark.parametrize("used", [0, 1, 2, 495, 496, 623, 624, 625])
def test_every_place_in_the_generators_block(isa, used):
    def draw(generator):
        torch.rand(used, generator=generator)  # which takes one word for each value
        return torch.empty(count).bernoulli_(0.9, generator=generator)

    for count in (64, 311, 312, 313, 624, 2495, 2496, 2497, 2807, 2808, 2809, 9000):
        compare(draw, seed=count)


@pytest.mark.parametrize("p", [0.0, 1.0, 5e-324, 1e-3, 1 - 2**-53, 0.5])
def test_extreme_probabilities(p):
    compare(lambda g: torch.empty(100_000).bernoulli_(p, generator=g))


@pytest.mark.parametrize("place", [0, 77, 4999])
def test_probability_that_only_the_last_bit_tells_from_a_draw(isa, place):
    drawn = float(
        torch.rand(5000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))[place]
    )
    for p, kept in ((drawn, 0), (math.nextafter(drawn, 1), 1)):

        def draw(generator, p=p, kept=kept):
            mask = torch.empty(5000).bernoulli_(p, generator=generator)
            assert mask[place] == kept
            return mask

        compare(draw)


@pytest.mark.parametrize(
    ("view", "calls"),
    [
        (lambda x: x.contiguous(memory_format=torch.channels_last), 1),
        (lambda x: x.permute(2, 0, 3, 1), 1),
        (lambda x: x[1:2], 1),
        (lambda x: x[..., ::2], 0),
        (lambda x: x[:, :2], 0),
        (lambda x: x[:0], 0),
    ],
)
def test_every_layout(view, calls):
    compare(lambda g: view(torch.zeros(3, 5, 7, 8)).bernoulli_(0.5, generator=g), calls)


@pytest.mark.skipif(not hasattr(torch.Tensor, "refine_names"), reason="this torch has no names")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_tensor_with_names():
    compare(lambda g: torch.zeros(9, 31, names=("N", "C")).bernoulli_(0.5, generator=g))


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.Dropout2d(0.2), nn.AlphaDropout(0.1)])
def test_layers_with_the_default_generator(layer):
    def draw(_):
        torch.manual_seed(3)
        torch.randn(1)  # which leaves a second normal sample in the generator
        return torch.cat([layer(x).flatten(), torch.randn(1), torch.get_rng_state()])

    x = torch.randn(8, 16, 5, 5)
    compare(draw)


@pytest.mark.parametrize(
    ("p", "expand"), [(-0.1, False), (1.5, False), (math.nan, False), (0.5, True)]
)
def test_bad_call_raises_what_it_raises_in_stock(p, expand):
    mask = torch.zeros(100).expand(2, 100) if expand else torch.zeros(100)
    with pytest.raises(RuntimeError) as expected:
        mask.bernoulli_(p)
    before = torch.get_rng_state()
    with mkldnn_bn.enable(), pytest.raises(RuntimeError) as actual:
        mask.bernoulli_(p)
    assert str(actual.value) == str(expected.value)
    assert torch.equal(torch.get_rng_state(), before)


def test_threads_never_get_the_same_numbers():
    def work():
        masks.extend([torch.empty(50_000, dtype=torch.bool).bernoulli_(0.5) for _ in range(40)])

    def drawn(threads):
        masks.clear()
        torch.manual_seed(0)
        for act in (threading.Thread.start, threading.Thread.join):
            list(map(act, threads))
        return sorted(mask[:200].tolist() for mask in masks)

    masks = []
    expected = drawn([threading.Thread(target=work) for _ in range(3)])
    with mkldnn_bn.enable():
        assert drawn([threading.Thread(target=work) for _ in range(3)]) == expected


def test_it_can_be_turned_off():
    with mkldnn_bn.enable(dropout=False), recording() as records:
        nn.Dropout()(torch.ones(1000))
    assert records == []
