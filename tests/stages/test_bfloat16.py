"""Pools and gates on bfloat16 values, beside stock."""

import copy

import pytest
import torch
from chains import LAYOUTS, Gated, pair, stages_in, step
from helpers import error
from torch import nn

from mkldnn_bn._core.settings import recording

pytestmark = pytest.mark.usefixtures("any_size")
OPS = {
    "average": lambda: nn.AvgPool2d(3, 2, 1),
    "global": lambda: nn.AdaptiveAvgPool2d(1),
    "maximum": lambda: nn.MaxPool2d(3, 2, 1),
    "gate": lambda: Gated(27),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", OPS)
def test_no_further_from_float64_than_stock(isa, name, layout):
    """Or than twice that, since either may round a value the other way."""
    model = nn.Sequential(nn.BatchNorm2d(27), nn.SiLU(), OPS[name]())
    ours, wide, x = pair(model, (4, 27, 19, 21), layout)
    stock, x = copy.deepcopy(wide).float(), x.bfloat16()
    with recording() as records:
        actual, theirs = (step(m, x, torch.autocast("cpu")(m)) for m in (ours, stock))
    assert ("pooling", "backward") in stages_in(records)
    assert any(record.gated for record in records) == (name == "gate")
    for key, expected in step(wide, x.double()).items():
        assert (actual[key].dtype, actual[key].shape) == (theirs[key].dtype, theirs[key].shape)
        assert error(actual[key], expected) <= 2 * error(theirs[key], expected) + 2**-8, key


def test_first_of_the_values_that_round_alike_wins():
    model = nn.Sequential(nn.BatchNorm2d(16), nn.MaxPool2d(2)).eval()
    ours, _, x = pair(model, (2, 16, 8, 8))
    ours[0].bias.data.fill_(1e6)  # beside which the input is lost
    with recording() as records:
        gradient = step(ours, x.bfloat16())["input"]
    assert stages_in(records)
    assert gradient[..., ::2, ::2].count_nonzero() == gradient.count_nonzero() > 0
