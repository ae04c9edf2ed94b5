"""`explain` changes nothing, and says only what is true of the model."""

from collections import deque

import numpy
import pytest
import torch
from models import Block
from torch import nn

import mkldnn_bn


def explained(model, shape=(4, 3, 6, 6), memory_format=torch.contiguous_format):
    model = mkldnn_bn.convert(model.to(memory_format=memory_format))
    return mkldnn_bn.explain(model, torch.randn(shape).to(memory_format=memory_format))


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.steps, self.array, self.recent = torch.zeros(()), numpy.zeros(1), deque()
        self.log, self.sizes = {"totals": [self.steps], "means": []}, set()

    def forward(self, x):
        self.steps += 1
        self.array += 1
        assert self.log["totals"][0] == 1
        self.log["means"].append(x.mean()), self.recent.append(x), self.sizes.add(len(x))
        return super().forward(x)


def test_plain_attributes_stay_as_they_were():
    model = Counting()
    steps, log = model.steps, model.log
    explained(model)
    assert (model.steps, model.array[0], model.recent, model.sizes) == (0, 0, deque(), set())
    assert model.steps is steps is log["totals"][0]
    assert model.log is log
    assert not log["means"]


def test_converted_model_of_instance_norms_is_not_told_to_convert():
    text = str(explained(nn.Sequential(nn.Conv2d(3, 4, 1), nn.InstanceNorm2d(4), nn.ReLU())))
    assert "batch-norm" not in text
    assert "convert(model)" not in text


@pytest.mark.parametrize(
    ("memory_format", "advised"), [(torch.contiguous_format, True), (torch.channels_last, False)]
)
def test_channels_last_is_advised_only_where_it_is_not_used(memory_format, advised):
    model = nn.Sequential(Block(), nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(4))
    assert ("channels-last" in str(explained(model, memory_format=memory_format))) == advised


class Parts(Block):
    def forward(self, x):
        return torch.cat([self.bn1(part) for part in self.conv1(x).chunk(2)])


def test_output_that_goes_to_a_list():
    assert "goes to a list" in explained(Parts()).rows[0].reason


class Sum(Block):
    def forward(self, x):
        return self.term(x) + self.bn1(self.conv1(x))


@pytest.mark.parametrize(
    ("term", "word"),
    [
        (lambda x: torch.ones(4, 1, 1), "shape"),
        (lambda x: torch.ones(4, 4, 6, 6).double(), "dtype"),
        (lambda x: torch.ones(4, 6, 6, 4).movedim(3, 1), "layout"),
    ],
)
def test_add_that_does_not_fit_names_the_difference(term, word):
    model = Sum()
    model.term = term
    assert f"has another {word};" in explained(model).rows[0].reason
