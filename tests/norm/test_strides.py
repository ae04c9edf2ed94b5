"""Any strides, for the input, the gradient, the residual and the vectors."""

from dataclasses import replace

import pytest
import torch
from helpers import ACTIVATIONS, DTYPES, LAYOUTS, away_from_kinks, check, make_case, to_layout
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tolerances import ELEMENTWISE
from torch.nn import functional as F

import mkldnn_bn


def sliced(tensor):
    wide = tensor.new_zeros([2 * size + 1 for size in tensor.shape])
    return wide[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def unaligned(tensor):
    memory = bytearray(tensor.nbytes + 1)
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape).copy_(tensor)


def reversed_dims(tensor):
    order = tuple(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


RESTRIDE = {
    "contiguous": lambda t: t,
    "channels_last": lambda t: to_layout(t, "channels_last"),
    "sliced": sliced,
    "sliced_channels_last": lambda t: sliced(t.movedim(1, -1)).movedim(-1, 1),
    "permuted": reversed_dims,
    "offset": lambda t: t.new_zeros(t.numel() + 1)[1:].view(t.shape).copy_(t),
    "unaligned": unaligned,
    "expanded": lambda t: t[:1].expand(t.shape),
    "negated": lambda t: torch._neg_view(t),
}


@pytest.mark.parametrize("engine", ["simd", "onednn"])
@pytest.mark.parametrize("grad", RESTRIDE)
@pytest.mark.parametrize("input", RESTRIDE)
def test_input_and_gradient_strides(input, grad, engine):
    for shape in [(4, 16, 5, 3), (3, 5, 1, 7), (2, 3, 4, 1, 5), (3, 4, 9)]:
        case = make_case(shape)
        case = replace(case, input=RESTRIDE[input](case.input), grad=RESTRIDE[grad](case.grad))
        output = check(case, engine)["output"]
        if input != "negated":
            assert output.stride() == F.batch_norm(case.input, None, None, training=True).stride()


@pytest.mark.parametrize("dim", range(4))
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("enabled", [False, True])
def test_part_of_a_concatenation_gives_the_bits_of_its_copy(dim, layout, dtype, enabled):
    """We copy such a part ourselves, in runs that threads may share."""
    torch.set_num_threads(3)
    x, dy = (to_layout(torch.randn(5, 24, 19, 23).to(dtype), layout) for _ in range(2))

    def part(tensor):
        others = torch.full_like(tensor, torch.nan)
        return torch.cat([others, tensor, others], dim).chunk(3, dim)[1]

    def results(x, dy):
        y = (F.batch_norm if enabled else mkldnn_bn.batch_norm)(x, None, None, training=True)
        return y, *torch.autograd.grad(y, x, dy)

    with mkldnn_bn.enable(norms=enabled):
        expected = results(x.clone().requires_grad_(), dy)
        for gradient in (part(dy), torch._neg_view(part(-dy))):
            assert all(map(torch.equal, results(part(x).requires_grad_(), gradient), expected))


def test_size_one_dimension_with_an_ambiguous_stride():
    x = torch.randn(5, 6, 3).permute(2, 0, 1).unsqueeze(0)
    check(make_case(x.shape, input=x))


@pytest.mark.parametrize("dim", [0, 1, 2, -1])
@pytest.mark.parametrize(
    "shape", [(3, 70, 9, 15), (2, 9, 1, 3000), (5, 131, 3, 3, 1), (1, 8, 8, 1)]
)
@pytest.mark.parametrize(
    "layouts", [("contiguous", "channels_last"), ("channels_last", "contiguous")]
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_gradient_in_the_other_layout_gives_the_bits_of_its_copy(dim, shape, layouts, dtype):
    """We transpose it ourselves, unless the gaps of a concatenation lie between its rows."""
    torch.set_num_threads(3)
    x, dy = (to_layout(torch.randn(shape).to(dtype), layout) for layout in layouts)
    others = torch.full_like(dy, torch.nan)
    part = torch.cat([others, dy, others], dim).chunk(3, dim)[1]
    y = mkldnn_bn.functional.batch_norm(x.requires_grad_(), None, None, training=True)
    (expected,) = torch.autograd.grad(y, x, torch.empty_like(x).copy_(dy), retain_graph=True)
    assert torch.equal(torch.autograd.grad(y, x, part, retain_graph=True)[0], expected)
    with torch.profiler.profile() as profile:
        (found,) = torch.autograd.grad(y, x, dy)
    assert torch.equal(found, expected)
    assert "aten::copy_" not in [event.name for event in profile.events()]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("restride", [sliced, unaligned, RESTRIDE["negated"]])
def test_vector_strides(restride, layout, training):
    case = make_case((4, 6, 5, 5), layout=layout, training=training)
    names = ("weight", "bias", "running_mean", *["running_var"] * (restride is sliced))
    check(replace(case, **{name: restride(getattr(case, name)) for name in names}))


def test_expanded_weight_and_weight_of_another_shape():
    case = make_case((4, 6, 5))
    check(replace(case, weight=torch.tensor(1.5).expand(6)))
    check(replace(case, weight=case.weight.view(1, 6), bias=case.bias.view(6, 1)))


@pytest.mark.parametrize("engine", ["simd", "onednn"])
def test_rank_above_five(engine):
    check(make_case((2, 3, 2, 3, 2, 3, 2)), engine)
    check(make_case((2, 3, 2, 3, 2, 3, 2), layout="blocked8"), engine)


@pytest.mark.parametrize("layout", [*LAYOUTS, "mkldnn"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((4, 6, 5, 1), torch.float32),
        ((6, 1, 1), torch.float32),
        ((), torch.float64),
        ((4, 6, 5, 3), torch.bfloat16),
        ((4, 6, 5, 3), torch.int64),
        ((4, 6, 5, 3), torch.float64),
        ((2, 4, 6, 5, 3), torch.float32),
    ],
)
def test_residual_of_another_shape_dtype_or_layout(layout, shape, dtype):
    if layout == "mkldnn" and dtype == torch.float64 and shape:
        layout = "contiguous"  # to_mkldnn() has no float64 for the promoted sum
    x = torch.randn(4, 6, 5, 3, requires_grad=True)
    residual = torch.randn(shape).to(dtype).requires_grad_(dtype.is_floating_point)
    options = {"training": True, "activation": "relu", "residual": residual}
    ours = mkldnn_bn.to_dense(mkldnn_bn.batch_norm(to_layout(x, layout), None, None, **options))
    theirs = F.relu(F.batch_norm(x, None, None, training=True) + residual)
    torch.testing.assert_close(ours, theirs, **ELEMENTWISE["float32"])
    leaves, grad = [t for t in (x, residual) if t.requires_grad], torch.randn_like(theirs)
    gradients = [torch.autograd.grad(y, leaves, grad) for y in (ours, theirs)]
    torch.testing.assert_close(*gradients, **ELEMENTWISE["float32"])


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    batch=st.integers(1, 9),
    channels=st.sampled_from([1, 2, 3, 7, 8, 12, 16, 17, 33, 63, 64, 65, 80]),
    spatial=st.lists(st.integers(1, 9), max_size=3),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(["as_is", "as_is", "blocked8", "blocked16"]),
    strides=st.tuples(*[st.sampled_from(sorted(RESTRIDE.keys() - {"expanded"}))] * 3),
    engine=st.sampled_from(["auto", "simd", "onednn"]),
    activation=st.sampled_from(list(ACTIVATIONS)),
    residual=st.booleans(),
    training=st.booleans(),
    absent=st.sets(st.sampled_from(["weight", "bias"])),
)
def test_random_cases(
    batch, channels, spatial, dtype, layout, strides, engine, activation, residual, training, absent
):
    shape = (batch, channels, *spatial)
    # With a handful of values the true input gradient is near zero, and no relative error is small.
    assume(not training or torch.Size(shape).numel() >= 8 * channels)
    torch.manual_seed(0)
    if engine == "onednn":
        dtype, activation, residual = torch.float32, None, False
    options = {"layout": layout, "training": training, **dict.fromkeys(absent)}
    case = make_case(shape, dtype=dtype, residual=residual, **options)
    names = ["input", "grad", "residual"][: 2 + residual]
    changed = {n: RESTRIDE[s](getattr(case, n)) for n, s in zip(names, strides, strict=False)}
    check(away_from_kinks(replace(case, activation=activation, **changed)), engine)
