"""A whole ResNet-18 on `to_mkldnn()` tensors."""

import copy

import pytest
import torch
import torchvision
from helpers import ROOT, assert_close, randomised
from processes import run_python

import mkldnn_bn
from mkldnn_bn._core.settings import recording


@pytest.mark.parametrize(("fuse", "engine"), [(False, "onednn"), (True, "simd")])
def test_resnet18_has_the_gradients_of_the_dense_model(fuse, engine):
    stock = randomised(torchvision.models.resnet18(num_classes=10))
    ours = mkldnn_bn.convert(copy.deepcopy(stock).float(), fuse=fuse)
    x, labels = torch.randn(4, 3, 64, 64), torch.arange(4)
    with mkldnn_bn.enable(), recording() as records:
        logits = ours(x.to_mkldnn())
        assert logits.is_mkldnn
        torch.nn.functional.cross_entropy(logits.to_dense(), labels).backward()
    expected = stock(x.double())
    torch.nn.functional.cross_entropy(expected, labels).backward()

    for direction in ("forward", "backward"):
        engines = [record.engine for record in records if record.direction == direction]
        assert len(engines) == 20
        assert engines.count(engine) >= (17 if fuse else 20)
    assert_close(logits.to_dense(), expected, "stock")
    for (name, actual), wanted in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert_close(actual.grad, wanted.grad, "fine_tuning", name)


def test_example_trains_on_onednn():
    lines = run_python(None, ROOT / "examples/blocked.py", ONEDNN_VERBOSE="1").stdout.splitlines()
    losses = [float(line.split()[-1]) for line in lines if line.startswith("step")]
    assert losses[-1] < losses[0] / 2
    for direction in ("forward", "backward"):
        assert sum("batch_normalization" in line and direction in line for line in lines) >= 8 * 20
