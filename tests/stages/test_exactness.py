"""What is exact in a direct convolution stays exact: integers, zeros, masks and causality."""

import math

import pytest
import torch
from helpers import assert_close
from torch.nn import functional as F

import mkldnn_bn
from mkldnn_bn._core.settings import recording

pytestmark = pytest.mark.usefixtures("isa", "alone")


def results(x, weight, dy=None, convolve=None, **options):
    """The output, and with `dy` the gradients of the input and the weight."""
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = (convolve or getattr(F, f"conv{x.dim() - 2}d"))(x, weight, **options)
    return y.detach(), *(() if dy is None else torch.autograd.grad(y, [x, weight], dy))


def ours(*arguments, **options):
    with mkldnn_bn.enable(), recording() as records:
        found = results(*arguments, **options)
    assert {record.engine for record in records} == {"winograd"}
    return found


def exact(*tensors, **options):
    return results(*(each.double() for each in tensors), **options)


# The filter's size, and the options of the call.
CAUSAL = [
    *[((size,), {}) for size in (2, 3, 4, 5, 6, 7, 8, 11, 15)],
    ((3,), {"padding": 2}),
    ((3,), {"padding": 16, "dilation": 8}),
    ((2,), {"dilation": 4}),
    ((8,), {"stride": 2}),
    ((7,), {"stride": 2}),
    ((8,), {"stride": 2, "convolve": F.conv_transpose1d}),
    ((2, 3), {"padding": (0, 1)}),
    ((3, 3), {"padding": (0, 1)}),
    ((3, 3, 3), {"padding": (0, 1, 1), "stride": (2, 1, 1)}),
]


@pytest.mark.parametrize("later", [1, 0, 1e6, math.nan])
@pytest.mark.parametrize(("size", "options"), CAUSAL)
def test_past_does_not_depend_on_the_future(size, options, later):
    """Time is the first axis. In backward, the future must not depend on the past."""
    sides = {1: (8, 64, 200), 2: (4, 64, 24, 12), 3: (1, 64, 16, 8, 8)}[len(size)]
    x, weight = torch.randn(sides), torch.randn(64, 64, *size)
    dy = torch.randn_like(results(x, weight, **options)[0])
    before = ours(x, weight, dy, **options)
    for now in range(5, 9):
        changed = [torch.zeros_like(x), torch.zeros_like(dy)]
        changed[0][:, :, -now:], changed[1][:, :, :now] = 1, 1
        pairs = zip((x, dy), changed, strict=True)
        other_x, other_dy = (a.where(b == 0, torch.randn_like(a) * later) for a, b in pairs)
        reached = results(changed[0], torch.ones_like(weight), changed[1], **options)
        after = ours(other_x, weight, other_dy, **options)
        for got, expected, sees in zip(after[:2], before, reached, strict=False):
            assert torch.equal(got[sees == 0], expected[sees == 0])
    for got, expected in zip(before, exact(x, weight, dy, **options), strict=True):
        assert_close(got, expected, "simd")
