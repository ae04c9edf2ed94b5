"""Each reason that `explain` gives is true of some model, and goes when its cause does."""

import re
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mkldnn_bn
from mkldnn_bn._fusion import reasons

pytestmark = pytest.mark.usefixtures("any_size")
SHAPE = (4, 8, 6, 6)


def opaque(x):
    return x


class Model(nn.Module):
    """With `mended`, each `forward` below does what its reason advises."""

    def __init__(self, mended):
        super().__init__()
        self.mended, self.norm, self.conv = mended, nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1)
        self.other, self.prelu = nn.BatchNorm2d(8), nn.PReLU(8)
        self.drop = nn.Dropout(0 if mended else 0.5)


CASES = {}


def gives(reason, **options):
    def register(forward):
        CASES[forward.__name__] = (reason, type("Case", (Model,), {"forward": forward}), options)

    return register


@gives(reasons.USED_ELSEWHERE)
def read_twice(self, x):
    y = self.norm(x)
    return F.relu(y) if self.mended else F.relu(y) + y


@gives(reasons.EXPOSED)
def function_in_between(self, x):
    if self.mended:
        opaque(x)
    y = self.norm(x)
    if not self.mended:
        opaque(x)
    return F.relu(y)


@gives(reasons.SYNCHRONISED, sync=True)
def shortcut_in_between(self, x):
    if self.mended:
        shortcut = self.conv(x)
        return self.norm(x) + shortcut
    return self.norm(x) + self.conv(x)


@gives(reasons.UNFIT_SLOPE)
def slope_for_another_dtype(self, x):
    with torch.autocast("cpu", enabled=not self.mended):
        return self.prelu(self.norm(x))


@gives(reasons.ADDED_IN_PLACE)
def added_in_place(self, x):
    total = x.sin()
    if self.mended:
        return total + self.norm(x)
    total += self.norm(x)
    return total


@gives(reasons.DROPPED)
def dropped(self, x):
    return F.relu(self.drop(self.norm(x)))


@gives(reasons.RETURNED)
def returned(self, x):
    return F.relu(self.norm(x)) if self.mended else self.norm(x)


@gives(reasons.GUARDED)
def in_a_lambda(self, x):
    return F.relu(self.norm(x)) if self.mended else (lambda: F.relu(self.norm(x)))()


@gives(reasons.WRITTEN)
def second_term_before_silu(self, x):
    total = self.other(x) + self.norm(x)
    return F.relu(total) if self.mended else F.silu(total)


@gives(reasons.goes_to("`tanh`"))
def unknown_activation(self, x):
    function = torch.relu if self.mended else torch.tanh
    return function(self.norm(x))


def norm_row(model, x=None):
    x = torch.randn(SHAPE) if x is None else x
    return mkldnn_bn.explain(model, x).rows[0]


@pytest.mark.parametrize("name", CASES)
def test_reason_about_code(name):
    reason, cls, options = CASES[name]
    before, after = (
        norm_row(mkldnn_bn.convert(cls(mended), **options)) for mended in (False, True)
    )
    assert before.reason.startswith(reason)
    assert after.activation or after.residual
    if reason not in (reasons.RETURNED, reasons.GUARDED):
        (line,) = re.findall(r"\(test_reasons.py:(\d+)\)$", before.reason)
        assert int(line) in [number for *_, number in cls.forward.__code__.co_lines()]


def unit(norm=None, conv=None):
    layers = (norm or nn.BatchNorm2d(8), nn.ReLU(), conv or nn.Conv2d(8, 8, 1))
    return mkldnn_bn.convert(nn.Sequential(*layers))


def look(*_):
    return None


SURROUNDINGS = {
    reasons.HOOKED: lambda model: model[1].register_forward_hook(look),
    reasons.WATCHED: lambda _: nn.modules.module.register_module_forward_hook(look),
    reasons.NO_STAGES: lambda _: mkldnn_bn.engine("onednn"),
}


@pytest.mark.parametrize("reason", SURROUNDINGS)
def test_reason_in_the_surroundings(reason):
    is_of_convolution, found = reason == reasons.NO_STAGES, []
    model = unit() if not is_of_convolution else unit()[2:] + unit()[:1]
    for context in (SURROUNDINGS[reason], lambda _: nullcontext()):
        with context(mkldnn_bn.convert(model)):
            report = mkldnn_bn.explain(model, torch.randn(SHAPE))
        found.append((report.convolutions if is_of_convolution else report.rows)[0].reason)
    assert found[0].startswith(reason)
    assert found[1] == ""


GROUP_NORMS = {reasons.UNUSUAL_INPUT: (200, 8, 2, 2), reasons.SMALL_SAMPLES: (200, 8, 22, 22)}


@pytest.mark.parametrize("reason", GROUP_NORMS)
def test_reason_in_a_group_norms_input(reason):
    channels = 8 if reason == reasons.UNUSUAL_INPUT else 16
    model = mkldnn_bn.convert(nn.Sequential(nn.GroupNorm(2, channels)))
    batch, _, *sides = GROUP_NORMS[reason]
    assert norm_row(model, torch.randn(batch, channels, *sides)).reason == reason
    assert norm_row(model, torch.randn(batch, channels, 32, 32)).engine == "simd"


class Subclass(nn.Conv2d):
    pass


CONVOLUTIONS = {
    "padding_mode is 'reflect'": nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
    "Subclass is a subclass": Subclass(8, 8, 1),
    "stride is very large": nn.Conv2d(8, 8, 2, 9, 2),
    "stride is more than 2": nn.Conv2d(8, 8, 3, 3, groups=8),
    "both strided and dilated": nn.Conv2d(8, 8, 3, 2, 2, 2, groups=8),
    "as wide as its filter": nn.Conv2d(8, 8, 3, 1, 3, groups=8),
}


@pytest.mark.parametrize("words", CONVOLUTIONS)
def test_reason_in_a_convolution(words):
    x = torch.randn(SHAPE)
    assert words in mkldnn_bn.explain(unit(conv=CONVOLUTIONS[words]), x).convolutions[0].reason
    assert mkldnn_bn.explain(unit(), x).convolutions[0].route == "fused"


def test_convolution_without_a_norm_or_a_plain_input():
    model, x = unit(), torch.randn(SHAPE)
    with torch.no_grad():
        assert (
            mkldnn_bn.explain(model.eval(), x.to_mkldnn())
            .convolutions[0]
            .reason.startswith(reasons.NOT_DENSE)
        )
    assert mkldnn_bn.explain(model, x).convolutions[0].route == "fused"
    model[1] = nn.Tanh()
    assert mkldnn_bn.explain(model, x).convolutions[0].reason.startswith(reasons.ALONE)


def test_layer_that_is_not_converted_is_told_what_converts_it():
    for norm, options in ((nn.BatchNorm2d(8), {}), (nn.GroupNorm(2, 8), {})):
        model = nn.Sequential(norm, nn.ReLU())
        assert "call convert(model" in norm_row(model).reason
        assert norm_row(mkldnn_bn.convert(model, **options)).activation == "relu"
    model = mkldnn_bn.convert(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()), fuse=False)
    assert "fusion is off" in norm_row(model).reason
    assert norm_row(mkldnn_bn.convert(model)).activation == "relu"


def test_no_reason_is_left_out():
    tested = {reason for reason, _, _ in CASES.values()} | {*SURROUNDINGS, *GROUP_NORMS}
    constants = {value for name, value in vars(reasons).items() if name.isupper()}
    assert constants - tested == {reasons.CONTEXT, reasons.ALONE, reasons.NOT_DENSE}


@pytest.mark.parametrize("package", ["tsai.models.layers", "mine"])
def test_add_that_is_a_module_fuses_only_if_it_is_known(package):
    namespace = {"__name__": package, "nn": nn}
    exec("class Add(nn.Module):\n def forward(self, x, y): return x.add(y)", namespace)

    class Block(Model):
        def forward(self, x):
            return self.add(self.norm(x), x)

    model, x = Block(False), torch.randn(SHAPE)
    model.add = namespace["Add"]()
    expected = model(x)
    row = norm_row(mkldnn_bn.convert(model))
    assert (row.residual, "goes to Add" in row.reason) == (package != "mine", package == "mine")
    torch.testing.assert_close(model(x), expected)
