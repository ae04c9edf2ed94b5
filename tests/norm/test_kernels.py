"""Every engine, layout, dtype and instruction set against the formula and against stock."""

import itertools
import os
from dataclasses import replace

import pytest
import torch
from helpers import (
    ACTIVATIONS,
    DTYPES,
    HALVES,
    LAYOUTS,
    LEAVES,
    assert_matches,
    assert_same_bits,
    check,
    make_case,
    reference,
    run,
    stock,
)
from tolerances import ELEMENTWISE

import mkldnn_bn
from mkldnn_bn._native.library import _C

SHAPES = [
    (7, 5),
    (40, 130),
    (9, 2100),
    (5, 19, 7),
    (4, 1, 9, 5),
    (3, 16, 7, 7),
    (8, 72, 1, 1),
    (1, 3, 111, 113),
    (6, 24, 17, 19),
    (5, 257, 5, 6),
    (2, 12, 3, 4, 5),
]


@pytest.mark.skipif(not os.environ.get("MKLDNN_BN_PORTABLE16"), reason="only `make` builds it")
def test_sixteen_lane_code_runs_on_any_cpu():
    assert "portable16" in _C.available_isas()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_simd_matches_the_formula(isa, dtype, layout, training):
    for shape in SHAPES:
        check(make_case(shape, dtype=dtype, layout=layout, training=training), "simd")


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("engine", ["simd", "onednn"])
def test_engine_matches_the_formula_and_stock(engine, layout, training):
    for shape in SHAPES:
        case = make_case(shape, layout=layout, training=training)
        assert_matches(check(case, engine), stock(case), "stock")


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_fused_kernels_match_the_formula(isa, dtype, activation, residual):
    for layout, training, shape in itertools.product(
        LAYOUTS, [True, False], [(5, 19, 7, 5), (3, 75, 9, 13)]
    ):
        options = {"layout": layout, "training": training, "activation": activation}
        check(make_case(shape, dtype=dtype, residual=residual, **options), "simd")


@pytest.mark.usefixtures("recycled_memory")
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_outputs_larger_than_the_cache(isa, dtype, layout, fused):
    torch.set_num_threads(1)  # which puts these sizes past the threshold for streaming stores
    for shape in [(2, 80, 96, 80), (5, 24, 101, 101), (3, 72, 91, 91)]:
        options = {"activation": "relu", "residual": True} if fused else {}
        training = shape[0] != 5 or dtype == torch.float32
        check(make_case(shape, dtype=dtype, layout=layout, training=training, **options), "simd")


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_eval_outputs_larger_than_the_shared_cache(isa, layout):
    for shape in [(45, 2000, 7, 7), (5, 88, 101, 101)]:
        check(make_case(shape, layout=layout, training=False, needs=()), "simd")


@pytest.mark.parametrize("dtype", DTYPES)
def test_vectors_that_span_two_channels(isa, dtype):
    for length, training in itertools.product(range(1, 35), [True, False]):
        options = {"activation": "leaky_relu", "residual": True, "training": training}
        check(make_case((9, 37, length), dtype=dtype, **options), "simd")


@pytest.mark.parametrize("needs", [LEAVES, ("residual",)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.usefixtures("recycled_memory")
def test_short_runs_in_outputs_larger_than_the_cache(isa, dtype, needs):
    options = {"dtype": dtype, "activation": "leaky_relu", "residual": True, "needs": needs}
    for threads, shape in [(1, (23, 1001, 7, 7)), (2, (31, 363, 14, 14)), (2, (6000, 3, 11, 11))]:
        torch.set_num_threads(threads)
        check(make_case(shape, **options), "simd")


@pytest.mark.parametrize("dtype", HALVES)
def test_nan_with_a_payload_survives_rounding(isa, dtype):
    nan = torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    x, ones = -torch.ones(4, 2, 40, dtype=dtype), torch.ones(2)
    for index in range(4):
        vectors = [nan if i == index else ones for i in range(4)]
        assert mkldnn_bn.batch_norm(x, *vectors).isnan().all()
    leaky = torch.nn.LeakyReLU(nan[0].item())
    assert mkldnn_bn.batch_norm(x, ones, ones, activation=leaky).isnan().all()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_half_precision_parameters(isa, layout, dtype):
    check(make_case((6, 20, 9, 9), dtype=dtype, vector_dtype=dtype, layout=layout))
    absent = dict.fromkeys(["weight", "bias", "running_mean", "running_var"])
    check(make_case((6, 20, 9, 9), dtype=dtype, layout=layout, mean=20, **absent))


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_precision_value_converts_as_in_torch(isa, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 1)
    for scale in (1.0, 1.00390625, 0.3, 7.0):
        ones, weight = torch.ones(1), torch.tensor([scale])
        y = mkldnn_bn.batch_norm(x, ones - 1, ones, weight, eps=0.0)
        torch.testing.assert_close(
            y, (x.float() * weight).to(dtype), equal_nan=True, **ELEMENTWISE["exact"]
        )


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("engine", "activation"), [("onednn", None), ("simd", None), ("simd", "relu"), ("simd", "silu")]
)
def test_any_subset_of_parameters_and_gradients(engine, activation, training):
    options = {"layout": "blocked8", "training": training, "activation": activation}
    for absent in [(), ("weight",), ("bias",), ("weight", "bias")]:
        case = make_case(
            (4, 11, 5, 3), residual=engine == "simd", **options, **dict.fromkeys(absent)
        )
        for count in range(5):
            for needs in itertools.combinations(LEAVES, count):
                check(replace(case, needs=needs), engine)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_same_bits_on_any_thread_count(isa, layout, dtype):
    shapes = [(8, 3, 70, 71), (16, 100, 9, 9), (64, 9, 11, 11), (600, 130), (25000, 72)]
    for shape, residual in zip(shapes, itertools.cycle([True, True, False])):
        case = make_case(shape, dtype=dtype, layout=layout, residual=residual)
        case.activation = "relu"  # set now, since no reference is needed to avoid its kink
        case.input[:, 1] *= 1e-20  # which bfloat16 sums in another way
        torch.set_num_threads(1)
        expected = run(case, "simd")
        for threads in (2, 3, 7):
            torch.set_num_threads(threads)
            assert_same_bits(run(case, "simd"), expected)


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_kinks_and_special_values_follow_torch(isa, activation, residual):
    values = [-3, 0, 3, 6, -1e4, 1e4, -90, 90, float("nan"), float("inf"), -float("inf")]
    x = torch.tensor(values).repeat(64, 1)
    ones = torch.ones(len(values))
    case = make_case(x.shape, training=False, eps=0.0, weight=None, bias=None, needs=("input",))
    case = replace(case, input=x, running_mean=ones - 1, running_var=ones, activation=activation)
    case.residual = torch.zeros_like(x) if residual else None
    actual, expected = run(case), reference(case)
    for name in ("output", "grad_input"):
        torch.testing.assert_close(actual[name], expected[name].float(), equal_nan=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_tiny_gradient_does_not_underflow_behind_an_activation(isa, activation):
    x = torch.tensor([0.5, 2, 10, 20, 100]).repeat(64, 1)
    case = make_case(x.shape, training=False, eps=0.0, weight=None, bias=None, needs=("input",))
    statistics = {"running_mean": torch.zeros(5), "running_var": torch.ones(5)}
    case = replace(
        case, input=x, grad=torch.full_like(x, 1e-30), activation=activation, **statistics
    )
    actual, expected = run(case)["grad_input"], reference(case)["grad_input"].float()
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


def test_leaky_relu_takes_its_slope_from_a_module():
    x = torch.randn(4, 3, 5, requires_grad=True)
    act = torch.nn.LeakyReLU(-0.3)
    ours = mkldnn_bn.batch_norm(x, None, None, training=True, activation=act)
    theirs = act(torch.nn.functional.batch_norm(x, None, None, training=True))
    torch.testing.assert_close(ours, theirs)
    grad = torch.randn_like(x)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (ours, theirs)))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_sample_with_thousands_of_short_channels(dtype):
    """One call of a kernel sums many of them, and bfloat16 sums a tiny one again."""
    case = make_case((1, 4200, 5, 7), dtype=dtype)
    case.input[:, [5, 2500]] *= 1e-15
    torch.set_num_threads(1)
    check(case)
