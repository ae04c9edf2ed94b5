"""A large team shares out a deep layer's products by point, and gives a small team's bits."""

import copy
import random

import pytest
import torch
from chains import LAYOUTS, around, check, pair, step
from helpers import assert_close
from odd_cases import data, laid_out, results
from splits import split_of
from torch import nn

import mkldnn_bn

pytestmark = pytest.mark.usefixtures("isa", "alone")

THREADS = 59
GEOMETRIES = {
    "ragged": (lambda: nn.Conv2d(200, 250, 3, 1, 1), (3, 200, 13, 18)),
    "strided": (lambda: nn.Conv2d(192, 256, 3, 2, 1), (6, 192, 28, 28)),
    "transposed": (lambda: nn.ConvTranspose2d(256, 128, 4, 2, 1), (4, 256, 14, 14)),
    "dilated": (lambda: nn.Conv2d(192, 192, 3, 1, 2, 2), (2, 192, 23, 23)),
    "long": (lambda: nn.Conv1d(192, 192, 15, 1, 7), (4, 192, 125)),
    "causal": (lambda: nn.Conv1d(512, 512, 3), (4, 512, 125)),
    "volume": (lambda: nn.Conv3d(128, 128, 3, 1, 1), (1, 128, 6, 14, 14)),
    "wide": (lambda: nn.Conv2d(512, 384, 3, 1, 1), (9, 512, 7, 7)),
}


def shared(name, layout):
    make, shape = GEOMETRIES[name]
    layout = layout if len(shape) > 3 else "contiguous"
    for backward in (False, True):
        assert split_of(make(), shape, layout, THREADS, backward)[0].has_shared_products, backward
    return make(), shape, layout


def on(threads, run, model, *tensors):
    torch.set_num_threads(threads)
    return run(copy.deepcopy(model), *tensors)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_between_norms(name):
    conv, shape, layout = shared(name, LAYOUTS[1])
    conv.bias = None
    ours, stock, x = pair(around(conv), shape, layout)
    crowded = on(THREADS, step, ours, x)
    torch.set_num_threads(2)
    for key, value in check(ours, stock, x, "winograd")[0].items():
        assert torch.equal(value, crowded[key]), key


@pytest.mark.parametrize("name", GEOMETRIES)
def test_on_odd_data(name):
    draw = random.Random(name)
    for layout, kind in zip(
        LAYOUTS * 2, ["half flat", "zero-padded", "spiky", "not finite"], strict=True
    ):
        conv, shape, layout = shared(name, layout)
        x = laid_out(data(kind, shape, draw), layout)
        with mkldnn_bn.enable():
            dy = laid_out(data(kind, conv(x).shape, draw), layout)
            few, many = (on(threads, results, conv, x, dy) for threads in (2, THREADS))
        for index, both in enumerate(zip(few, many, strict=True)):
            assert torch.equal(*(each.nan_to_num(7) for each in both)), (kind, index)


def test_in_rounds():
    """This source's points are 14 MB, and a round takes 12."""
    conv, x = nn.Conv2d(512, 512, 3, 1, 1), torch.randn(4, 512, 28, 28)
    assert split_of(conv, x.shape, "contiguous", 7, False)[0].has_shared_products
    with mkldnn_bn.enable():
        few, many = (on(threads, nn.Module.__call__, conv, x) for threads in (1, 7))
    assert torch.equal(few, many)
    assert_close(many, conv.double()(x.double()), "simd")
