"""Which convolutions are ours, on each instruction set."""

import pytest
import torch
from helpers import to_layout
from torch import nn

import mkldnn_bn
from mkldnn_bn._core.settings import recording
from mkldnn_bn._native.library import _C
from mkldnn_bn._stages import routing


def engines(conv, shape, layout="contiguous", of_input=True):
    x = to_layout(torch.randn(shape), layout).requires_grad_(of_input)
    with mkldnn_bn.enable(), recording() as records:
        conv(x).sum().backward()
    return [record.engine for record in records]


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_plain_layer_is_ours_wherever_there_is_a_fused_multiply_add(isa, layout):
    expected = "torch" if isa == "baseline" else "winograd"
    assert engines(nn.Conv2d(64, 64, 3, padding=1), (4, 64, 28, 28), layout) == [expected] * 2


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(1, 514, 512, 64), (2, 1, 32000)),
        (lambda: nn.ConvTranspose1d(514, 1, 512, 64), (2, 514, 500)),
    ],
)
def test_filter_bank_stays_torchs(isa, make, shape):
    assert engines(make(), shape) == ["torch"] * 2


def test_shape_unlike_every_timed_one_stays_torchs(isa):
    conv = nn.Conv3d(64, 64, 3, padding=96, dilation=96, groups=4)
    assert engines(conv, (1, 64, 1, 1, 200)) == ["torch"] * 2


@pytest.mark.parametrize(
    ("surprises", "of_input", "expected"),
    [
        ((3, -3, 3), True, ["winograd", "torch"]),
        ((3, -3, 3), False, ["winograd", "winograd"]),
        ((-3, 3, -3), True, ["torch", "winograd"]),
        ((-3, 3, -3), False, ["torch", "torch"]),
    ],
)
@pytest.mark.usefixtures("fresh_plans")
def test_each_pass_is_routed_by_its_own_timings(surprises, of_input, expected, monkeypatch):
    guesses = [routing.Guess(each, each) for each in surprises]
    monkeypatch.setattr(routing, "surprises_near", lambda *_: guesses)
    conv = nn.Conv2d(32, 32, 3, padding=1)
    assert engines(conv, (4, 32, 28, 28), of_input=of_input) == expected


def test_tables_are_named_for_a_build_and_read_back_as_they_were_written():
    tables = list(routing.FOLDER.glob("*.csv"))
    assert tables
    for table in tables:
        assert table.stem in ("avx2", "avx512", *_C.available_isas())
        lines = table.read_text().splitlines()
        assert [routing.Timed.parse(line).line() for line in lines] == lines
