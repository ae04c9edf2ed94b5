"""Random models under random combinations of features, beside stock. Several faults need two."""

import copy
import random
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from chains import STAGES
from helpers import assert_close, error, randomised
from torch import nn
from torch.utils.checkpoint import checkpoint

import mkldnn_bn
from mkldnn_bn._core.settings import recording

FEATURES = ["sync", "save_memory", "frozen", "eval", "channels_last", "autocast", "enable"]
FEATURES += ["checkpoint", "reentrant", "empty"]


class Residual(nn.Module):
    def __init__(self, body, shortcut):
        super().__init__()
        self.body, self.shortcut, self.act = body, shortcut, nn.SiLU()

    def forward(self, x):
        return self.act(self.body(x) + self.shortcut(x))


def draw_model(draw, channels, empty):
    """Stock's instance norm takes no empty batch."""
    layers = []
    for _ in range(draw.randint(1, 3)):
        affine = draw.random() < 0.8
        others = [
            nn.GroupNorm(1, channels, affine=affine),
            nn.InstanceNorm2d(channels, affine=affine),
        ]
        norm = draw.choice([nn.BatchNorm2d(channels, affine=affine)] * 4 + others * (not empty))
        if draw.random() < 0.3:
            body = nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1, bias=False), norm)
            projection = nn.Conv2d(channels, channels, 1, bias=False), nn.BatchNorm2d(channels)
            layers.append(Residual(body, nn.Sequential(*projection * draw.randint(0, 1))))
            continue
        stage = STAGES[draw.choice(list(STAGES))](channels, bias=False)
        layers += [norm, draw.choice([nn.SiLU, nn.GELU, nn.Mish])(), stage]
        channels = stage.out_channels
    return nn.Sequential(*layers, *[nn.BatchNorm2d(channels)] * draw.randint(0, 1))


def run(model, x, features):
    def call(x):
        with torch.autocast("cpu", enabled="autocast" in features and x.dtype != torch.float64):
            if "checkpoint" not in features:
                return model(x)
            return checkpoint(model, x, use_reentrant="reentrant" in features)

    x = x.detach().requires_grad_()
    output = call(x)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    output.backward(weights.bfloat16().to(output.dtype))
    gradients = [p.grad.flatten() for p in model.parameters() if p.requires_grad]
    return [output, x.grad, torch.cat([x.new_zeros(1), *gradients]), *model.buffers()]


def check_seed(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    features = {name for name in FEATURES if draw.random() < (0.1 if name == "empty" else 0.3)}
    layout = torch.channels_last if "channels_last" in features else torch.contiguous_format
    channels = draw.choice([6, 16, 19])
    stock = (
        randomised(draw_model(draw, channels, "empty" in features)).float().to(memory_format=layout)
    )
    stock.train("eval" not in features)
    options = {name: name in features for name in ("sync", "save_memory")}
    ours = mkldnn_bn.convert(copy.deepcopy(stock), **options)
    if "frozen" in features:
        mkldnn_bn.freeze(ours), mkldnn_bn.revert(mkldnn_bn.freeze(stock))
    x = torch.randn(0 if "empty" in features else 4, channels, 19, 17).to(memory_format=layout)

    expected = run(copy.deepcopy(stock).double(), x.double(), features)
    theirs = run(stock, x, features)
    with recording() as records, mkldnn_bn.enable() if "enable" in features else nullcontext():
        actual = run(ours, x, features)
    for index, (a, b, exact) in enumerate(zip(actual, theirs, expected, strict=True)):
        where = f"seed {seed}, {sorted(features)}, result {index}"
        assert (a.shape, a.dtype) == (b.shape, b.dtype), where
        if a.numel() == 0:
            continue
        assert a.stride() == b.stride(), where
        if "autocast" in features:
            assert error(a, exact) <= 3 * error(b, exact) + 2**-8, where
        else:
            assert_close(a, exact, "simd", where)
    return {record.engine for record in records} | features


@pytest.mark.usefixtures("any_size")
def test_random_models_under_random_features():
    seen = Counter(name for seed in range(200) for name in check_seed(seed))
    assert min(seen[name] for name in [*STAGES, *FEATURES]) >= 10
