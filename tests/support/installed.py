"""Checks an installed package, with nothing but torch beside it. `make test-install` runs this."""

import sys
from importlib import metadata
from pathlib import Path

import torch
from torch import nn

import mkldnn_bn
from mkldnn_bn._cli.info import openmp_runtimes
from mkldnn_bn._core.settings import recording

assert Path(mkldnn_bn.__file__).is_relative_to(sys.prefix)
names = {file.name for file in metadata.files("mkldnn_bn")}
assert {
    "py.typed",
    "_C.pyi",
    "libdnnl_mkldnn_bn.so.3",
    "oneDNN-LICENSE",
    "pybind11-LICENSE",
} <= names
assert not any("gomp" in name for name in names)

torch.manual_seed(0)
model = mkldnn_bn.convert(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()))
head = mkldnn_bn.BatchNorm2d(8)
optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.5)
x, losses = torch.randn(8, 3, 32, 32), []
with recording() as records:
    for _ in range(5):
        losses.append(mkldnn_bn.to_dense(head(mkldnn_bn.to_blocked(model(x)))).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
assert losses[-1] < losses[0] / 2
layers = {(r.engine, r.activation) for r in records if not r.is_stage}
assert layers == {("simd", "relu"), ("onednn", None)}
assert len(openmp_runtimes()) == 1
print("The installed package trains.")
