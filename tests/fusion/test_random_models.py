"""Writes modules with random control flow, and compares each with its converted copy."""

import copy
import random
import re
from collections import Counter
from unittest import mock

import pytest
import torch
from helpers import assert_close, assert_gradients_close, images, load_module, randomised
from torch.nn import functional as F

import mkldnn_bn
from mkldnn_bn._core.settings import recording

HEAD = """
import torch
from torch import nn
from torch.nn import functional as F

def spoil(x):
    return x.mul_(0.5) if not torch.is_grad_enabled() else x * 0.5

class Gate(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layers = [layer]
    def forward(self, x):
        return x * self.layers[0].running_var.sum()

class Squeeze(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.pool = nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1)
        self.sigmoid = nn.Sigmoid()
    def forward(self, x):
        x = F.silu(self.bn(x))
        return x * self.sigmoid(self.pool(x))

class Base(nn.Module):
    def __init__(self, child=None):
        super().__init__()
        for i in range(3):
            setattr(self, f"bn{i}", nn.BatchNorm2d(3))
        self.conv, self.gate, self.child = nn.Conv2d(3, 3, 1), Gate(self.bn0), child
        self.unit = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
        self.relu, self.silu, self.prelu = nn.ReLU(inplace=True), nn.SiLU(), nn.PReLU()
        self.skip, self.drop, self.flag = nn.Identity(), nn.Dropout(0.3), True
        self.depthwise, self.squeeze = nn.Conv2d(3, 3, 3, padding=1, groups=3), Squeeze()
        self.dense = nn.Conv2d(3, 3, 3, padding=1)
"""
NORMS = [
    "self.bn0({})",
    "self.bn1({})",
    "self.bn2(self.conv({}))",
    "self.bn0(self.conv({}))",
    "self.unit({})",
    "self.bn1(self.depthwise({}))",
    "self.depthwise(self.silu(self.bn2({})))",
    "self.bn2(self.dense({}))",
    "self.dense(self.silu(self.bn0({})))",
]
UNARY = [
    *NORMS,
    *NORMS,
    *[
        "F.relu({})",
        "self.silu({})",
        "self.prelu({})",
        "F.elu({}, 0.5)",
        "({}).relu()",
        "F.gelu({})",
    ]
    * 2,
    "self.conv({})",
    "self.depthwise({})",
    "self.dense({})",
    "self.squeeze({})",
    "self.skip({})",
    "self.drop({})",
    "self.gate({})",
    "torch.tanh({})",
    "({} * self.bn1.running_var.mean())",
    "({}).transpose(2, 3)",
]
BINARY = ["({} + {})"] * 4 + [
    "torch.add({}, {})",
    "({}).add({})",
    "({} - {})",
    "({} if self.flag else {})",
]
IN_PLACE = [
    "{v} += {e}",
    "{v} += {e}",
    "{v}.add_({e})",
    "self.relu({v})",
    "{v}.relu_()",
    "{v} *= 0.9",
    "{v} = spoil({v})",
]


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.has_child = False

    def expression(self, depth=2):
        draw = self.random.random()
        if depth == 0 or draw < 0.15:
            return self.random.choice("abcx")
        if draw < 0.7:
            calls = UNARY + ["self.child({})"] * 6 * self.has_child
            return self.random.choice(calls).format(self.expression(depth - 1))
        return self.random.choice(BINARY).format(
            self.expression(depth - 1), self.expression(depth - 1)
        )

    def block(self, count, depth=1):
        return [line for _ in range(count) for line in self.statement(depth)]

    def statement(self, depth):
        draw, variable = self.random.random(), self.random.choice("abc")
        if draw < 0.55:
            return [f"{variable} = {self.expression()}"]
        if draw < 0.72:
            return [self.random.choice(IN_PLACE).format(v=variable, e=self.expression(1))]
        if draw < 0.8 or depth == 0:
            lines = [
                "self.flag = not self.flag",
                f"assert {variable}.shape == x.shape",
                f"self.kept = {variable}",
            ]
            return [
                self.random.choice([*lines, "self.bn1.train(not self.bn1.training)", "a, b = b, a"])
            ]
        body = [f"    {line}" for line in self.block(2, depth - 1)]
        return self.random.choice(
            [
                ["if self.flag:", *body],
                ["if x.sum() > 0:", *body, "else:", f"    {variable} = {self.expression()}"],
                ["if not self.flag:", f"    return {self.expression()}"],
                ["for _ in range(2):", *body],
                ["for i in range(3):", *body, "    if i:", "        break"],
                ["with torch.no_grad():", *body],
                ["try:", *body, "finally:", "    pass"],
            ]
        )

    def module(self, name):
        lines = ["a, b, c = x * 1, x * 2, x.cos()", *self.block(6), f"return {self.expression()}"]
        return f"class {name}(Base):\n    def forward(self, x):\n" + "".join(
            f"        {s}\n" for s in lines
        )

    def source(self):
        inner = self.module("Inner")
        self.has_child = True
        return HEAD + inner + self.module("Outer")


def batch_norm(input, mean, var, weight, bias, training, *rest, original=F.batch_norm):
    """Stock's, except that an eval call's backward keeps the statistics that its forward used."""
    statistics = (mean, var) if training else (mean.clone(), var.clone())
    return original(input, *statistics, weight, bias, training, *rest)


def observe(model, x, grad):
    """Everything that a caller can see, as far as stock itself gets."""
    torch.manual_seed(1)
    leaf = x.clone().requires_grad_(grad)
    with torch.set_grad_enabled(grad):
        output = model(input := leaf * 1)
    kept = [module.kept for module in model.modules() if hasattr(module, "kept")]
    yield torch.tensor(output.stride())
    yield from (output, input, *kept, *model.buffers())
    if output.requires_grad:
        leaves = [leaf, *model.parameters()]
        yield torch.autograd.grad((output * x).sum(), leaves, materialize_grads=True)


def expected_of(stock, x, grad):
    """What stock shows, and whether it then refused a change in place."""
    seen = []
    try:
        with mock.patch.object(F, "batch_norm", batch_norm):
            seen.extend(observe(stock, x, grad))
    except RuntimeError as error:
        if not re.search("in-?place|single memory location", str(error)):
            raise
        return seen, True
    return seen, False


# The fused convolutions take only float32, and only float64 shows a small mistake.
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("batch", range(4))
def test_converted_module_does_what_it_did(batch, dtype, tmp_path, any_size):
    tolerance, seen = "model" if dtype == torch.float64 else "float32_model", Counter()
    for seed in range(batch * 30, batch * 30 + 30):
        (path := tmp_path / f"random_{seed}.py").write_text(Writer(seed).source())
        written, x = load_module(path), images().float().double()
        for grad in (True, False):
            model = randomised(written.Outer(written.Inner())).float()
            ours = mkldnn_bn.convert(copy.deepcopy(model).to(dtype), save_memory=seed % 2 == 0)
            expected, refused = expected_of(model.double(), x, grad)
            seen["differentiated"] += grad and not refused
            with recording() as records:
                for wanted, actual in zip(expected, observe(ours, x.to(dtype), grad), strict=False):
                    compare = assert_gradients_close if type(wanted) is tuple else assert_close
                    compare(actual, wanted, tolerance, f"seed {seed}")
            seen.update(
                {r.engine for r in records} | {"activation" for r in records if r.activation}
            )
            seen["squeeze"] += any(r.gated for r in records)
    assert min(seen["activation"], seen["differentiated"]) >= 10
    assert (seen["squeeze"] >= 3) == (dtype == torch.float32)
    for stage in ("depthwise", "winograd", "pointwise"):
        assert (seen[stage] >= 10) == (dtype == torch.float32)
