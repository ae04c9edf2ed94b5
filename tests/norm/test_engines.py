"""Which engine runs, and the conditions that oneDNN needs."""

import pytest
import torch
from helpers import ACTIVATIONS, check, make_case, run
from processes import run_forked

import mkldnn_bn
from mkldnn_bn import _native
from mkldnn_bn._core import activations
from mkldnn_bn._core.settings import recording
from mkldnn_bn._native.geometry import dense_geometry
from mkldnn_bn._native.library import _C, ISAS
from mkldnn_bn._native.plans import Signature, plan_of


def test_auto_uses_onednn_only_for_blocked_input_with_a_jit_kernel():
    wide = _native.best_block() == 16
    shape = (4, 20, 5, 5)
    check(make_case(shape, layout="blocked8"), expect="onednn")
    check(make_case(shape, layout="blocked16"), expect="onednn" if wide else "simd")
    half = make_case(shape, layout="blocked16", dtype=torch.bfloat16)
    check(half, expect="onednn" if wide else "simd")
    check(make_case(shape, layout="blocked8", dtype=torch.bfloat16), expect="simd")
    check(make_case(shape, layout="blocked8", dtype=torch.float64), expect="simd")
    check(make_case(shape, layout="blocked8", activation="relu"), expect="simd")
    check(make_case((2, 1, 2**19 + 1), layout="blocked8"), expect="simd")
    check(make_case(shape, layout="contiguous"), expect="simd")
    check(make_case(shape, layout="channels_last"), expect="simd")


@pytest.mark.parametrize("cap", ISAS)
def test_verbose_shows_both_directions_under_each_isa_cap(cap):
    code = """
        from helpers import *
        print("isa", mkldnn_bn._native.isa())
        case = make_case((4, 20, 5, 5))
        check(replace(case, layout=f"blocked{mkldnn_bn._native.best_block()}"), expect="onednn")
        print("forced", flush=True)
        for channels in (3, 12, 16):
            for layout in LAYOUTS:
                for training in (True, False):
                    shape = (8, channels, 30, 30)
                    check(make_case(shape, layout=layout, training=training), "onednn")
        data = torch.randn(1 + 4 * 25 * 8)[1:].view(4, 1, 25, 8).requires_grad_()
        unaligned = mkldnn_bn.BlockedTensor(data, (4, 8, 25))
        mkldnn_bn.BatchNorm1d(8)(unaligned).data.backward(data.detach())
    """
    output = run_forked(code, ONEDNN_VERBOSE="1", MKLDNN_BN_MAX_ISA=cap).stdout
    isa = [name for name in ISAS[: ISAS.index(cap) + 1] if name in _C.available_isas()][-1]
    assert f"isa {isa}\n" in output
    lines = [line for line in output.split("forced")[0].splitlines() if "batch_norm" in line]
    kernel = {"baseline": "sse41", "avx2": "avx2", "avx512": "avx512"}[isa]
    assert [f"jit:{kernel}" in line for line in lines] == [True, True]
    assert "forward" in lines[0]
    assert "backward" in lines[1]
    assert "tbb" not in output


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": torch.float64}, "float64"),
        ({"activation": "relu"}, "activation"),
        ({"residual": True}, "residual"),
    ],
)
def test_forced_engine_says_why_it_cannot_run(options, reason):
    with pytest.raises(RuntimeError, match=f"engine 'onednn' cannot run.*{reason}"):
        run(make_case((4, 8, 5), **options), "onednn")


def test_backward_uses_the_engine_of_forward():
    with recording() as records:
        with mkldnn_bn.engine("simd"), mkldnn_bn.engine("onednn"):
            y = mkldnn_bn.BatchNorm1d(4)(torch.randn(8, 4))
        with mkldnn_bn.engine("simd"):
            y.sum().backward()
    assert [record.engine for record in records] == ["onednn", "onednn"]


def test_unknown_engine_raises():
    with pytest.raises(ValueError, match="engine must be one of .* got 'cudnn'"):
        mkldnn_bn.engine("cudnn")


def test_primitive_cache_is_bounded():
    layer = mkldnn_bn.BatchNorm1d(8)
    for length in range(1, _C.PRIMITIVE_CACHE_CAPACITY):
        layer(mkldnn_bn.to_blocked(torch.randn(2, 8, length), 8))
    assert _C.cached_primitives() == _C.PRIMITIVE_CACHE_CAPACITY


@pytest.mark.parametrize("variable", ["MKLDNN_BN_MAX_ISA", "MKLDNN_BN_CACHE_LIMIT_MB"])
def test_bad_environment_variable_is_named(variable):
    result = run_forked("import mkldnn_bn", check=False, **{variable: "sse9"})
    assert f"ValueError: {variable} must be" in result.stderr


def test_kernels_and_python_know_the_same_activations_and_no_others():
    assert list(activations.KINDS) == _C.ACTIVATIONS
    assert set(activations.NAMES) == set(ACTIVATIONS) - {None}
    x, options = torch.randn(4, 3), (True, 1e-5, "tanh", 0.0, "auto")
    with pytest.raises(ValueError, match="activation must be one of"):
        torch.ops.mkldnn_bn.batch_norm(x, *[None] * 5, *options)
    geometry = dense_geometry(x.shape, x.stride(), x.dtype)
    unknown = activations.Activation("tanh")
    with pytest.raises(ValueError, match="the kernels know none, relu.* but not 'tanh'"):
        plan_of(Signature(geometry, x.dtype, "batch", 1e-5, unknown, "auto"))
