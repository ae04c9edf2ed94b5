"""A source with fewer channels than a vector is copied as it lies, unless a norm comes first."""

import math
import random

import pytest
import torch
from chains import LAYOUTS, around, check, pair
from helpers import assert_close
from odd_cases import data, in_float64, laid_out, results
from torch import nn

import mkldnn_bn
from mkldnn_bn._core.settings import recording
from mkldnn_bn._stages import dense

pytestmark = pytest.mark.usefixtures("isa", "alone")

CASES = {
    "stem": (lambda: nn.Conv2d(3, 16, 3, 2, 1), (3, 3, 97, 203)),
    "grey": (lambda: nn.Conv2d(1, 6, 5, padding=2), (33, 1, 28, 28)),
    "patches": (lambda: nn.Conv2d(3, 40, 4, 4), (2, 3, 70, 85)),
    "gaps": (lambda: nn.Conv2d(2, 17, 2, 5, 3), (4, 2, 61, 90)),
    "dilated": (lambda: nn.Conv2d(3, 20, 3, 1, 12, 12), (2, 3, 40, 51)),
    "groups": (lambda: nn.Conv2d(6, 36, 3, 1, 1, groups=3), (2, 6, 30, 31)),
    "pointwise": (lambda: nn.Conv2d(7, 33, 1), (2, 7, 31, 45)),
    "signal": (lambda: nn.Conv1d(2, 24, 31, 4, 15), (3, 2, 4001)),
    "volume": (lambda: nn.Conv3d(2, 18, 3, (1, 2, 2), 1), (2, 2, 9, 23, 30)),
    "transposed": (lambda: nn.ConvTranspose2d(3, 20, 4, 2, 1), (2, 3, 19, 33)),
    # In backward, the output's gradient is the source.
    "head": (lambda: nn.Conv2d(20, 3, 3, 1, 1, bias=False), (2, 20, 33, 41)),
    "head with a bias": (lambda: nn.ConvTranspose2d(20, 3, 4, 2, 1), (2, 20, 19, 33)),
}


@pytest.fixture(autouse=True)
def direct(alone, monkeypatch):
    monkeypatch.setattr(dense, "HANDICAP", math.inf)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CASES)
def test_every_pass_is_right_on_any_team(name, layout):
    make, shape = CASES[name]
    conv, x = make(), laid_out(data("half flat", shape, random.Random(0)), layout)
    dy = laid_out(torch.randn_like(conv(x)), layout)
    expected = in_float64(conv, x, dy)
    with mkldnn_bn.enable(), recording() as records:
        found = []
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            # Without the input's gradient, the weight's comes from the other direction.
            found.append((*results(conv, x, dy), *torch.autograd.grad(conv(x), conv.weight, dy)))
    assert {record.engine for record in records} <= {"pointwise", "direct"}
    for first, *others, wanted in zip(*found, (*expected, expected[2]), strict=True):
        assert_close(first, wanted, "simd")
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_plan_serves_calls_with_and_without_a_norm(layout):
    """The first call settles the scratch memory, and the second then widens its rows."""
    first, second = (nn.Conv2d(3, 3, 3, padding=1, bias=False) for _ in range(2))
    model = nn.Sequential(first, *around(second))
    check(*pair(model, (4, 3, 60, 70), layout), "direct", "direct")


def test_filter_as_large_as_its_image_needs_little_scratch():
    """Each of its patches is one tile, and a whole image of the source."""
    conv, x = nn.Conv2d(1, 16, 28), torch.randn(2048, 1, 28, 28)
    torch.set_num_threads(2)
    with mkldnn_bn.enable():
        mkldnn_bn.empty_cache()
        conv(x).sum().backward()
        assert mkldnn_bn.cache_info().idle_bytes < 5 * x.nbytes
