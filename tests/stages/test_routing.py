"""Which convolutions are ours, on each instruction set."""

import pytest
import torch
from chains import Gated, check, pair
from helpers import to_layout
from torch import nn

import mkldnn_bn
from mkldnn_bn._compat import convolutions
from mkldnn_bn._core.settings import recording
from mkldnn_bn._native.library import _C
from mkldnn_bn._stages import routing


def engines(conv, shape, layout="contiguous", of_input=True):
    x = to_layout(torch.randn(shape, dtype=conv.weight.dtype), layout).requires_grad_(of_input)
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


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.usefixtures("fresh_plans")
def test_gate_of_a_modest_image_is_fused(layout, monkeypatch):
    """As in most of EfficientNet's blocks. The copy replaces the norm's pass and the product."""
    monkeypatch.setattr(routing, "surprises_near", lambda *_: None)  # the convolution stays torch's
    model = nn.Sequential(nn.BatchNorm2d(96), nn.SiLU(), Gated(96))
    check(*pair(model, (4, 96, 7, 7), layout), "pooling", "copy")


def test_shape_unlike_every_timed_one_stays_torchs(isa):
    conv = nn.Conv3d(64, 64, 3, padding=960, dilation=960, groups=4)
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


@pytest.mark.parametrize(("batch", "expected"), [(1, "pointwise"), (64, "torch")])
@pytest.mark.usefixtures("fresh_plans")
def test_only_a_small_layer_may_lose_what_torchs_set_up_costs(batch, expected, monkeypatch):
    """Alone, each pass takes us 1.3 times torch's time."""

    def estimates(op, _, usual=routing.estimates):
        return [(theirs, 1.3 * theirs) for theirs, _ in usual(op, (0, 0))]

    monkeypatch.setattr(routing, "estimates", estimates)
    monkeypatch.setattr(routing, "surprises_near", lambda *_: [routing.Guess(0, 0)] * 3)
    assert engines(nn.Conv2d(32, 32, 1), (batch, 32, 28, 28)) == [expected] * 2


@pytest.mark.parametrize(
    ("inputs", "outputs", "kind"),
    [(16, 32, "separate groups"), (16, 24, "grouped"), (8, 16, "grouped")],
)
@pytest.mark.usefixtures("fresh_plans")
def test_groups_of_whole_cache_lines_learn_only_from_their_like(inputs, outputs, kind, monkeypatch):
    asked = set()
    monkeypatch.setattr(routing, "_timings", lambda _, read=routing._timings: read("avx512"))
    monkeypatch.setattr(
        routing, "surprises_near", lambda _, timed: asked.update(each.kind for each in timed)
    )
    engines(nn.Conv2d(4 * inputs, 4 * outputs, 1, groups=4), (2, 4 * inputs, 14, 14))
    assert asked == {f"{kind} nchw"}


def test_tables_are_named_for_a_build_and_read_back_as_they_were_written():
    tables = list(routing.FOLDER.glob("*.csv"))
    assert tables
    for table in tables:
        assert table.stem in ("avx2", "avx512", *_C.available_isas())
        lines = table.read_text().splitlines()
        assert [routing.Timed.parse(line).line() for line in lines] == lines


@pytest.fixture
def cpu(monkeypatch, fresh_plans):
    """Makes torch describe another CPU."""

    def pretend(flags, cap=None):
        onednn = "avx512" in flags and cap != "avx2"
        monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn)
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: "bf16" in flags)
        monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: "amx" in flags)
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap or "")
        convolutions.products_in.cache_clear()

    yield pretend
    convolutions.products_in.cache_clear()


@pytest.mark.parametrize(
    ("flags", "cap", "expected"),
    [
        ("avx2", None, ["winograd", "pointwise"]),
        ("avx512", None, ["winograd", "pointwise"]),
        ("avx512 bf16", None, ["winograd", "torch"]),
        ("avx512 bf16 amx", None, ["torch", "torch"]),
        ("avx512 bf16 amx", "no_such_cap", ["torch", "torch"]),
        ("avx512 bf16 amx", "AVX512_CORE_BF16", ["winograd", "torch"]),
        ("avx512 bf16 amx", "avx512_core_vnni", ["winograd", "pointwise"]),
        ("avx512 bf16 amx", "avx2", ["winograd", "pointwise"]),
    ],
)
def test_bfloat16_is_routed_by_torchs_instructions_for_it(cpu, flags, cap, expected, monkeypatch):
    """In float32 the 3 x 3 layer is far faster than torch's, and the 1 x 1 about level."""
    cpu(flags, cap)
    monkeypatch.setattr(routing, "surprises_near", lambda *_: [routing.Guess(0.3, 0.3)] * 3)
    x = to_layout(torch.randn(8, 128, 28, 28), "channels_last").bfloat16()
    with mkldnn_bn.enable(), recording() as records:
        for size in (3, 1):
            nn.Conv2d(128, 128, size).bfloat16()(x)
    assert [record.engine for record in records] == expected


@pytest.mark.parametrize("flags", ["avx512 bf16", "avx512 bf16 amx"])
@pytest.mark.parametrize(
    ("size", "stride", "expected"), [(3, 1, "torch"), (3, 2, "depthwise"), (5, 1, "depthwise")]
)
def test_depthwise_backward_in_bfloat16_is_ours_where_onednn_runs_it_as_dense(
    cpu, flags, size, stride, expected, monkeypatch
):
    cpu(flags)
    monkeypatch.setattr(routing, "surprises_near", lambda *_: [routing.Guess(-3, -3)] * 3)
    conv = nn.Conv2d(64, 64, size, stride, size // 2, groups=64).bfloat16()
    assert engines(conv, (4, 64, 14, 14), "channels_last") == ["torch", expected]


@pytest.mark.parametrize("flags", ["avx512 bf16", "avx512 bf16 amx"])
def test_long_depthwise_filter_in_bfloat16_is_ours_beside_amx_too(cpu, flags):
    cpu(flags)
    conv = nn.Conv1d(256, 256, 33, padding=16, groups=256).bfloat16()
    assert engines(conv, (16, 256, 300)) == ["depthwise"] * 2
