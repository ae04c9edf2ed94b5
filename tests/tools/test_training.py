"""The same network, trained with stock layers and with ours."""

import pytest
import torch
from helpers import ROOT, load_module
from models import Block
from processes import run_forked
from tolerances import ELEMENTWISE
from torch import nn

import mkldnn_bn
from mkldnn_bn._core.settings import recording


def resnet(_):
    stem = [nn.Conv2d(1, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    blocks = [Block(16, 16), nn.MaxPool2d(2), Block(16, 32), Block(32, 32)]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


@pytest.mark.parametrize(
    ("build", "stage"), [(lambda demo: demo.network(8), "depthwise"), (resnet, "winograd")]
)
def test_network_converges_alike(build, stage):
    demo = load_module(ROOT / "examples/demo.py")
    train, held_out = demo.load_digits()
    with recording() as records:
        # This batch makes one depthwise convolution large enough to fuse.
        stock, ours = demo.train_both(train, 100, build(demo), batch=48)
    assert any(isinstance(layer, mkldnn_bn.BatchNorm2d) for layer in ours.model.modules())
    assert {record.engine for record in records} >= {"simd", stage, "pointwise"}
    # The runs start out equal, and drift apart as training amplifies rounding.
    torch.testing.assert_close(ours.losses[:2], stock.losses[:2], **ELEMENTWISE["first_losses"])
    accuracies = [demo.accuracy(run.model, held_out) for run in (stock, ours)]
    assert min(accuracies) > 0.85
    assert abs(accuracies[0] - accuracies[1]) < 0.04


def test_demo_prints_its_results_and_draws_them(tmp_path):
    result = run_forked(ROOT / "examples/demo.py", "--steps", "3", cwd=tmp_path)
    assert result.stdout.count("held-out accuracy") == 2
    assert (tmp_path / "demo_loss.png").read_bytes().startswith(b"\x89PNG")
