"""In channels-last, the direct algorithm's products use the tensors where they lie."""

import math

import pytest
import torch
from helpers import assert_close, to_layout
from odd_cases import in_float64, results
from torch import nn

import mkldnn_bn
from mkldnn_bn._core.settings import recording
from mkldnn_bn._stages import dense

# A side is used in place if it has whole vectors of channels, and a source if the filter is 1 x 1.
# The weight's gradient reads the target's side in place if the source has at most 64 channels.
CASES = {
    "narrowing": (lambda: nn.Conv2d(144, 32, 1), (3, 144, 19, 23)),
    "widening": (lambda: nn.Conv2d(16, 112, 1), (3, 16, 19, 23)),
    "one-vector": (lambda: nn.Conv2d(16, 16, 3, padding=1), (2, 16, 21, 30)),
    "one-output": (lambda: nn.Conv2d(16, 16, 3), (1, 16, 3, 3)),
    "pointwise": (lambda: nn.Conv2d(48, 80, 1), (3, 48, 19, 23)),
    "no-bias": (lambda: nn.Conv2d(96, 96, 1, bias=False), (3, 96, 19, 23)),
    "separate-groups": (lambda: nn.Conv2d(48, 96, 1, groups=3, bias=False), (3, 48, 14, 17)),
    "strided-back": (lambda: nn.ConvTranspose2d(32, 48, 1, 2, bias=False), (3, 32, 9, 8)),
    "narrow-source": (lambda: nn.Conv2d(5, 32, 1, bias=False), (2, 5, 31, 29)),
    "narrow-target": (lambda: nn.Conv2d(32, 7, 1), (2, 32, 31, 29)),
    "several-sums": (lambda: nn.Conv2d(600, 272, 1), (2, 600, 5, 7)),
    "few-positions": (lambda: nn.Conv2d(1040, 528, 1), (2, 1040, 2, 1)),
    "strided": (lambda: nn.Conv2d(32, 48, 1, (2, 3)), (3, 32, 28, 25)),
    "padded": (lambda: nn.Conv2d(32, 48, 1, 1, (1, 2)), (3, 32, 14, 17)),
    "groups-in-a-vector": (lambda: nn.Conv2d(48, 96, 1, groups=16), (3, 48, 14, 17)),
    "stem": (lambda: nn.Conv2d(3, 32, 3, 2, 1), (3, 3, 47, 201)),
    "dilated": (lambda: nn.Conv2d(16, 32, 3, 1, 2, 2), (2, 16, 21, 30)),
    "transposed": (lambda: nn.ConvTranspose2d(32, 48, 1), (3, 32, 14, 17)),
    "transposed-strided": (lambda: nn.ConvTranspose2d(32, 48, 1, 2, 0, 1), (3, 32, 9, 8)),
    "volume": (lambda: nn.Conv3d(16, 32, (3, 1, 2), 1, (1, 0, 0)), (2, 16, 5, 9, 11)),
    "strided-volume": (lambda: nn.Conv3d(16, 32, 1, (2, 1, 2)), (2, 16, 7, 9, 12)),
}


@pytest.mark.parametrize("name", CASES)
def test_results_are_right_and_have_the_bits_of_nchw(isa, name, alone, monkeypatch):
    monkeypatch.setattr(dense, "HANDICAP", math.inf)
    make, shape = CASES[name]
    conv, x = make(), torch.randn(shape)
    dy = torch.randn_like(conv(x))
    expected = in_float64(conv, x, dy)
    with mkldnn_bn.enable(), recording() as records:
        planar = results(conv, x, dy)
        x, dy, conv.weight.data = (to_layout(t, "channels_last") for t in (x, dy, conv.weight.data))
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            actual = results(conv, x, dy)
            for got, wanted in zip(actual, expected, strict=True):
                assert_close(got, wanted, "simd")
            assert torch.equal(actual[0], planar[0])
            assert torch.equal(actual[1], planar[1])
            # Without the input's gradient, the weight's comes from the other direction.
            assert_close(*torch.autograd.grad(conv(x), conv.weight, dy), expected[2], "simd")
            found = torch.autograd.grad(conv(x), list(conv.parameters()), dy)
            for got, wanted in zip(found, expected[2:], strict=True):
                assert_close(got, wanted, "simd")
    assert {record.engine for record in records} <= {"pointwise", "direct"}
    assert {record.layout for record in records} == {"contiguous", "channels_last"}


@pytest.mark.parametrize("groups", [1, 32])
def test_results_that_are_stored_past_the_cache_have_the_same_bits(groups, alone):
    """These are 33 MiB, which AVX-512 streams on 2 threads, and writes in place on 17."""
    conv = nn.Conv2d(32, 32, 1 if groups == 1 else 3, padding="same", groups=groups)
    x, dy = (to_layout(torch.randn(2, 32, 368, 368), "channels_last") for _ in range(2))
    expected = in_float64(conv, x, dy)
    with mkldnn_bn.enable(), recording() as records:
        torch.set_num_threads(2)
        streamed = results(conv, x, dy)
        torch.set_num_threads(17)
        cached = results(conv, x, dy)
    assert len(records) == 4
    for got, same, wanted in zip(streamed, cached, expected, strict=True):
        assert_close(got, wanted, "simd")
        assert torch.equal(got, same)
