"""Higher derivatives and function transforms, against finite differences or the formula."""

import copy
import itertools

import pytest
import torch
from helpers import (
    ACTIVATIONS,
    assert_close,
    assert_same_step,
    assert_state_is,
    both,
    formula,
    randomised,
    state_of,
    to_layout,
)
from models import small_net
from torch import func, nn
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.autograd.functional import hessian, jacobian
from torch.utils.checkpoint import checkpoint

import mkldnn_bn
from mkldnn_bn._core.settings import recording

FUSIONS = [(None, False), ("relu", True), ("silu", True), ("hardswish", False)]
modes = pytest.mark.parametrize("training", [True, False])
layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last", "blocked8"])


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64)


def pair(training, layout, activation=None, with_residual=False):
    """Ours and the formula, as functions of (input, weight, bias)."""
    running = (None, None) if training else (doubles(2), doubles(2).abs() + 0.5)

    def ours(x, weight=None, bias=None):
        residual = to_layout(x.sin(), layout) if with_residual else None
        options = {"activation": activation, "residual": residual}
        y = mkldnn_bn.batch_norm(to_layout(x, layout), *running, weight, bias, training, **options)
        return mkldnn_bn.to_dense(y) if layout.startswith("blocked") else y

    def expected(x, weight=None, bias=None):
        z = formula(x, *running, weight, bias, training)
        z = z + x.sin() if with_residual else z
        composites = {"silu": z * z.sigmoid(), "hardswish": z * (z + 3).clamp(0, 6) / 6}
        return (
            composites[activation] if activation in composites else ACTIVATIONS[activation](z) * 1
        )

    return ours, expected


def check_all_derivatives(function, inputs):
    inputs = [t if t is None else t.requires_grad_() for t in inputs]
    batched = {"check_batched_grad": True}
    assert gradcheck(
        function, inputs, check_forward_ad=True, check_batched_forward_grad=True, **batched
    )
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, **batched)


@modes
@layouts
@pytest.mark.parametrize(("weight", "bias"), list(itertools.product([True, False], repeat=2)))
def test_gradcheck(training, layout, weight, bias):
    inputs = [doubles(3, 2, 2, 1), doubles(2) if weight else None, doubles(2) if bias else None]
    check_all_derivatives(pair(training, layout)[0], inputs)


@modes
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradcheck_fused(training, activation, residual):
    # So each activation meets every pair of a mode, a residual and a layout.
    is_odd = (list(ACTIVATIONS).index(activation) + training + residual) % 2
    layout = "blocked8" if is_odd else "contiguous"
    function = pair(training, layout, activation, residual)[0]
    check_all_derivatives(function, [doubles(4, 2), doubles(2), doubles(2)])


def third_derivative(f, x):
    x = x.clone().requires_grad_()
    value = f(x)
    for _ in range(3):
        (value,) = torch.autograd.grad((value + x.detach()).sin().sum(), x, create_graph=True)
    return value


def dual_tangent(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


def jvp(f):
    return lambda x: func.jvp(f, (x,), (x.cos(),))[1]


def scalar(f):
    return lambda x: f(x).sin().sum()


def modified_in_place(f):
    def function(x):
        x = x * 1
        x[0].cos_()
        y = f(x)
        y[0].cos_()
        return y

    return function


def batched_gradients(f, x):
    x = x.clone().requires_grad_()
    grads = torch.linspace(-1, 1, 3 * x.numel(), dtype=x.dtype).sin().view(3, *x.shape)
    return torch.autograd.grad(modified_in_place(f)(x), x, grads, is_grads_batched=True)[0]


def transformed_backward(f, x):
    """The forward runs natively, and only the backward meets the transform."""
    x = x.clone().requires_grad_()
    y = f(x)
    vjp = lambda v: torch.autograd.grad(y, x, v, retain_graph=True)[0]  # noqa: E731
    return func.vmap(vjp)(torch.stack([x, x.cos()]).detach()) + dual_tangent(vjp, x.detach())


TRANSFORMS = {
    "third_derivative": third_derivative,
    "forward_ad": dual_tangent,
    "jvp": lambda f, x: jvp(f)(x),
    "jvp_of_jvp": lambda f, x: jvp(jvp(f))(x),
    "jvp_of_vjp": lambda f, x: jvp(lambda x: func.vjp(f, x)[1](x.sin())[0])(x),
    "hessian": lambda f, x: func.hessian(scalar(f))(x),
    "grad": lambda f, x: func.grad(scalar(f))(x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "vmap": lambda f, x: func.vmap(f)(torch.stack([x, x.exp()])),
    "batched_gradients": batched_gradients,
    "vectorized_jacobian": lambda f, x: jacobian(modified_in_place(f), x, vectorize=True),
    "vectorized_hessian": lambda f, x: hessian(scalar(modified_in_place(f)), x, vectorize=True),
    "transformed_backward": transformed_backward,
}


@modes
@layouts
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transform_matches_the_formula(transform, layout, training):
    x, weight, bias = doubles(3, 2, 2, 2), doubles(2), doubles(2)
    for fusion, parameters in itertools.product(FUSIONS, [(), (weight, bias)]):
        results = [
            TRANSFORMS[transform](lambda x, f=f, p=parameters: f(x, *p), x)
            for f in pair(training, layout, *fusion)
        ]
        assert_close(*results, "float64", str(fusion))


def test_gradient_penalty_trains_like_stock():
    ours, stock = both(small_net())
    x = doubles(4, 3, 4, 4).requires_grad_()
    for model in (ours, stock):
        optimizer, penalties = torch.optim.SGD(model.parameters(), lr=1e-3), []
        for _ in range(5):
            (dx,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            penalties.append(dx.square().mean())
            optimizer.zero_grad()
            penalties[-1].backward()
            optimizer.step()
        assert penalties[-1] < penalties[0]
    assert_same_step(ours, stock, x)


@modes
def test_per_sample_gradients(training):
    stock = randomised(small_net()).train(training)
    if training:
        func.replace_all_batch_norm_modules_(stock)
    x, results = doubles(3, 3, 4, 4), []
    for model in (mkldnn_bn.convert(copy.deepcopy(stock)), stock):

        def loss(parameters, sample, model=model):
            return func.functional_call(model, parameters, sample[None]).square().sum()

        gradients = func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), x)
        results.append(torch.cat([g.flatten() for g in gradients.values()]))
    assert_close(*results, "model")


@pytest.mark.parametrize("transform", ["vmap", "grad", "jvp"])
def test_transform_that_cannot_update_statistics_names_the_way_out(transform):
    layer, x = mkldnn_bn.BatchNorm1d(2).double(), doubles(4, 2)
    before = state_of(layer)
    with pytest.raises(RuntimeError, match="track_running_stats=False"):
        TRANSFORMS[transform](layer, x)
    with mkldnn_bn.no_stats_update():
        assert TRANSFORMS[transform](layer, x).isfinite().all()
    assert_state_is(layer, before)


@pytest.mark.parametrize("transform", ["grad", "jvp", "jacfwd", "forward_ad", "hessian"])
def test_transform_updates_statistics_once_where_stock_does(transform):
    x, results = doubles(4, 2), []
    for batch_norm in (mkldnn_bn.batch_norm, nn.functional.batch_norm):
        running = (torch.zeros(2).double(), torch.ones(2).double())
        TRANSFORMS[transform](lambda x, f=batch_norm, r=running: f(x, *r, training=True), x)
        results.append(torch.stack(running))
    assert_close(*results, "float64")


def test_ensemble_updates_its_stacked_statistics():
    layers, x = [mkldnn_bn.BatchNorm1d(2, momentum=None) for _ in range(3)], torch.randn(3, 8, 2)
    state = func.stack_module_state(layers)
    func.vmap(lambda s, x: func.functional_call(layers[0], s, x))(state, x)
    assert_close(state[1]["running_var"], x.var(1), "simd")
    assert state[1]["num_batches_tracked"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    ours, stock = both(small_net())
    x = doubles(4, 3, 4, 4)
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    checkpoint(ours, inputs[0], use_reentrant=reentrant).square().sum().backward()
    stock(inputs[1]).square().sum().backward()
    assert_close(inputs[0].grad, inputs[1].grad, "model")


def test_saved_tensor_hooks_may_change_the_strides():
    ours, stock = both(small_net().to(memory_format=torch.channels_last))
    x = doubles(4, 3, 4, 4)

    def call(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t):
            return ours(x)

    with recording() as records:
        assert_same_step(ours, stock, x, call=call)
    assert [record.engine for record in records] == ["simd"] * 8


@pytest.mark.parametrize("unpack", [lambda t: t[:1], lambda t: t.half(), lambda t: t.to("meta")])
def test_saved_tensor_hooks_that_return_something_else_raise(unpack):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, unpack):
        y = mkldnn_bn.BatchNorm1d(3)(torch.randn(8, 3, requires_grad=True))
    with pytest.raises(RuntimeError, match="must have"):
        y.sum().backward()


@layouts
def test_modifying_the_input_before_backward_raises(layout):
    x = to_layout(torch.randn(4, 3, 2, 2, requires_grad=True) * 1, layout)
    y = mkldnn_bn.to_dense(mkldnn_bn.BatchNorm2d(3)(x))
    (x if isinstance(x, torch.Tensor) else x.data).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@modes
@pytest.mark.parametrize("activation", [None, "silu"])
def test_raw_ops_have_every_derivative(training, activation):
    running = (None, None) if training else (doubles(2), doubles(2).abs())
    options = (training, 1e-5, activation, 0.01, "auto")

    def forward(*operands):
        return torch.ops.mkldnn_bn.batch_norm(*operands, *running, *options)

    def backward(*tensors):
        statistics = forward(*tensors[:4])[1]
        return torch.ops.mkldnn_bn.batch_norm_backward(*tensors, statistics, [True] * 4, *options)

    operands = [doubles(4, 2), doubles(2), doubles(2), doubles(4, 2)]
    check_all_derivatives(lambda *operands: forward(*operands)[0], operands)
    assert gradcheck(backward, [*operands, doubles(4, 2).requires_grad_()], check_forward_ad=True)
    x = doubles(3, 4, 2)
    rows = torch.stack([forward(row, None, None, None)[0] for row in x])
    assert_close(func.vmap(lambda row: forward(row, None, None, None)[0])(x), rows, "float64")


@pytest.mark.parametrize("asked", list(itertools.product([False, True], repeat=2)))
def test_eval_mode_sums_only_for_the_parameters_that_are_asked_for(asked):
    ours, stock = (randomised(cls(3)).eval() for cls in (mkldnn_bn.BatchNorm2d, nn.BatchNorm2d))
    stock.load_state_dict(ours.state_dict())
    x, made = torch.randn(4, 3, 5, 5, dtype=torch.float64, requires_grad=True), []

    def gradients(layer):
        y, leaves = layer(x), [x, *itertools.compress(layer.parameters(), asked)]
        owners = [getattr(node, "variable", None) for node, _ in y.grad_fn.next_functions]
        y.grad_fn.register_hook(lambda found, _: made.append(dict(zip(owners, found, strict=True))))
        return torch.autograd.grad(y.sin().sum(), leaves)

    for actual, expected in zip(gradients(ours), gradients(stock), strict=True):
        assert_close(actual, expected, "float64")
    assert tuple(made[0][each] is not None for each in ours.parameters()) == asked


@pytest.mark.parametrize(("scale", "mean"), [(1, 1000), (1e19, 0), (0, 12345670)])
@pytest.mark.parametrize("route", ["create_graph", "func"])
def test_float32_reference_route_keeps_its_accuracy(route, scale, mean):
    x, dy = torch.randn(8, 3, 20, 20) * scale + mean, torch.randn(8, 3, 20, 20)

    def ours(x):
        return mkldnn_bn.batch_norm(x, None, None, training=True)

    if route == "func":
        y, pull_back = func.vjp(ours, x)
        (dx,) = pull_back(dy)
    else:
        y = ours(x.requires_grad_())
        (dx,) = torch.autograd.grad(y, x, dy, create_graph=True)
    expected, pull_back = func.vjp(lambda x: formula(x, None, None, training=True), x.double())
    assert_close(y + 1, expected + 1, "simd")
    assert_close(dx, *pull_back(dy.double()), "simd")
