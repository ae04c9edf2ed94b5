"""`verify` finds a fault and names its layer, raises no false alarm, and changes nothing."""

import copy
import math

import pytest
import torch
from chains import Concatenating, Gated, step
from graphs import Network
from helpers import ACTIVATIONS, load_module, randomised, to_layout
from models import Block
from torch import nn
from torch.utils.checkpoint import checkpoint

import mkldnn_bn
from mkldnn_bn._core.settings import recording
from mkldnn_bn.verification import Verifier

SHAPE = (4, 32, 24, 24)


def network():
    """Each layer has a number of channels of its own, by which a fault finds it."""
    units = [
        nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU())
        for a, b in ((32, 40), (40, 48), (48, 56))
    ]
    return nn.Sequential(*units)


def verified(model, x, call=None):
    with mkldnn_bn.verify() as found:
        results = step(model, x, call)
    assert len(found) > 0
    return found, results


def spoil(tensor, factor=1.01):
    tensor.data[(0,) * tensor.dim()] += tensor.data.abs().max() * (factor - 1)


def plant(monkeypatch, method, fault):
    """Lets `fault` change a call's results in place, between the kernels and the verifier."""
    sound = getattr(Verifier, method)
    place = {"stage_forward": 4, "norm_forward": 3}.get(method, -1)

    def faulty(verifier, *arguments):
        fault(arguments[0], arguments[place])
        sound(verifier, *arguments)

    monkeypatch.setattr(Verifier, method, faulty)


def wrong_rows(found):
    assert not found.ok
    return {(row.name, row.direction, row.switch) for row in found if not row.ok}


@pytest.mark.parametrize(("fused", "switch"), [(False, "enable("), (True, "convert(model, ")])
@pytest.mark.parametrize(
    ("direction", "result"), [("forward", 0), ("backward", 0), ("backward", 4), ("backward", 5)]
)
def test_it_names_the_convolution_with_a_fault(fused, switch, direction, result, monkeypatch):
    def fault(plan, results):
        if plan.op.output.shape[1] == 48:
            # The bias's gradient before a norm is only rounding, so a share of it would not show.
            results[result].data.add_(1) if result == 5 else spoil(results[result])

    model = network()
    plant(monkeypatch, f"stage_{direction}", fault)
    mkldnn_bn.convert(model) if fused else mkldnn_bn.enable()
    found, _ = verified(model, torch.randn(SHAPE))
    assert wrong_rows(found) == {("1.0", direction, f"{switch}winograd=False)")}
    first = str(found).splitlines()[4]
    assert all(part in first for part in ("1.0", direction, "WRONG", "winograd=False"))


@pytest.mark.parametrize("route", ["enable", "converted", "fused"])
@pytest.mark.parametrize(
    ("direction", "result"), [("forward", 0), ("backward", 0), ("backward", 1), ("backward", 2)]
)
@pytest.mark.parametrize("factor", [1.01, math.nan])
def test_it_names_the_norm_with_a_fault(route, direction, result, factor, monkeypatch):
    def fault(_, results):
        results = results if direction == "backward" else [results]
        if results[0].shape[1] == 56:
            spoil(results[result], factor)

    model = network()
    plant(monkeypatch, f"norm_{direction}", fault)
    mkldnn_bn.enable() if route == "enable" else mkldnn_bn.convert(model, fuse=route == "fused")
    switch = "enable(norms=False)" if route == "enable" else "revert(model)"
    assert wrong_rows(verified(model, torch.randn(SHAPE))[0]) == {("2.1", direction, switch)}


@pytest.mark.parametrize("result", [1, 2, 3])
def test_it_finds_a_fault_in_the_norm_that_a_stage_applies(result, monkeypatch):
    def fault(plan, results):
        if plan.op.output.shape[1] == 48:
            results[result].data[1:] *= 1.01

    plant(monkeypatch, "stage_backward", fault)
    found, _ = verified(mkldnn_bn.convert(network()), torch.randn(SHAPE))
    assert {row[:2] for row in wrong_rows(found)} == {("1.0", "backward")}


@pytest.mark.parametrize("method", ["norm_forward", "norm_backward", "stage_forward"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_one_value_that_is_not_finite_excuses_no_other(method, value, monkeypatch, alone):
    def fault(_, results):
        (results if method == "norm_forward" else results[0]).data[-1, -1] = math.nan

    model = nn.BatchNorm2d(32) if "norm" in method else nn.Conv2d(32, 32, 3, padding=1)
    x = torch.randn(SHAPE)
    x[0, 0, 0, 0] = value
    mkldnn_bn.enable()
    assert verified(model, x)[0].ok
    plant(monkeypatch, method, fault)
    assert not verified(model, x)[0].ok


@pytest.mark.parametrize(("batch", "limit"), [(8, 1e-5), (9, 1e-4)])
def test_onednn_has_a_wider_limit_only_for_long_sums(batch, limit):
    with mkldnn_bn.engine("onednn"):
        found, _ = verified(mkldnn_bn.BatchNorm2d(16), torch.randn(batch, 16, 16, 16))
    assert {(row.engine, row.limit, row.ok) for row in found} == {("onednn", limit, True)}


@pytest.mark.usefixtures("any_size")
def test_saved_tensors_that_a_hook_has_rounded_raise_no_alarm():
    model = mkldnn_bn.convert(network())
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: saved.bfloat16().to(saved.dtype), lambda saved: saved
    ):
        found, _ = verified(model, torch.randn(SHAPE))
    assert found.ok, found


@pytest.mark.usefixtures("any_size")
def test_subnormal_gradients_raise_no_alarm():
    """The input is narrow, so that the norm magnifies their rounding."""
    model = mkldnn_bn.convert(nn.Sequential(nn.BatchNorm2d(32), *network()).half())
    with mkldnn_bn.verify() as found:
        output = model((torch.randn(SHAPE) / 100).half().requires_grad_())
        output.backward(torch.randn_like(output) * 1e-6)
    assert found.ok, found


MODELS = {
    "residual": lambda: nn.Sequential(Block(32, 32), Block(32, 40), Block(40, 40)),
    "gated": lambda: nn.Sequential(nn.BatchNorm2d(32), nn.SiLU(), Gated(32), nn.Conv2d(32, 8, 1)),
    "pooled": lambda: nn.Sequential(nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
    "joined": lambda: Concatenating(nn.Sequential(nn.BatchNorm2d(32), nn.Conv2d(32, 32, 3))),
    "group": lambda: nn.Sequential(nn.GroupNorm(4, 32), nn.PReLU(), nn.InstanceNorm2d(32)),
}


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_it_changes_no_result_no_state_and_no_route(name, converted, autocast):
    def observed(model):
        torch.manual_seed(1)
        with recording() as records:
            results = step(model, x, torch.autocast("cpu", enabled=autocast)(model))
        return [*results.values(), torch.get_rng_state()], [record[:6] for record in records]

    mkldnn_bn.enable()
    model = randomised(MODELS[name]()).float()
    model = mkldnn_bn.convert(model, save_memory=True) if converted else model
    x = torch.randn(SHAPE, dtype=torch.bfloat16 if autocast else torch.float32)
    expected, route = observed(copy.deepcopy(model))
    with mkldnn_bn.verify() as found:
        actual, same_route = observed(model)
    assert found.ok, found
    assert {row.direction for row in found} == {"forward", "backward"}
    assert same_route == route
    assert all(map(torch.equal, actual, expected))


@pytest.mark.usefixtures("any_size")
def test_random_networks_raise_no_alarm(tmp_path):
    mkldnn_bn.enable()
    for seed in range(40):
        graph = Network(seed)
        (path := tmp_path / f"graph_{seed}.py").write_text(graph.source)
        model = mkldnn_bn.convert(randomised(getattr(load_module(path), graph.name)()).float())
        with mkldnn_bn.verify() as found:
            sum(each.sin().sum() for each in model(torch.randn(graph.shape))).backward()
        assert found.ok, f"seed {seed}: {found}"


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("layout", ["channels_last", "blocked8", "mkldnn"])
def test_layer_on_its_own_raises_no_alarm(activation, layout):
    def call(x):
        y = layer(to_layout(x, layout), residual=to_layout(x.cos(), layout))
        return mkldnn_bn.to_dense(y)

    layer = mkldnn_bn.BatchNorm2d(5, activation=activation)
    found, _ = verified(layer, torch.randn(6, 5, 7, 7) + 100, call)
    assert [(row.direction, row.ok) for row in found] == [("forward", True), ("backward", True)]


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("after", [nn.Identity, lambda: nn.MaxPool2d(2)])
def test_values_on_a_kink_or_in_a_near_tie_raise_no_alarm(after):
    """The bias takes each value to within a rounding of zero, or its neighbours' differences."""
    model = nn.Sequential(nn.BatchNorm2d(16), nn.ReLU(), after()).eval()
    model[0].running_mean.fill_(-10)
    model[0].bias.data.fill_(-10.3 / (1 + 1e-5) ** 0.5 if after is nn.Identity else 0)
    x = 0.3 + 3e-8 * torch.randint(-60, 61, (8, 16, 32, 32))
    found, results = verified(mkldnn_bn.convert(copy.deepcopy(model)), x)
    assert found.ok, found
    exact = step(model.double(), x.double())["input"]
    assert ((results["input"] == 0) != (exact == 0)).any()


@pytest.mark.parametrize("use", ["compiled", "checkpoint"])
def test_it_sees_the_calls_of_other_modes(use):
    model = mkldnn_bn.convert(network())
    calls = {
        "compiled": torch.compile(model, backend="aot_eager"),
        "checkpoint": lambda x: checkpoint(model, x, use_reentrant=False),
    }
    found, _ = verified(model, torch.randn(SHAPE), calls[use])
    assert found.ok, found
    assert {row.direction for row in found} == {"forward", "backward"}


def test_report_fits_a_screen_and_says_when_nothing_ran():
    with mkldnn_bn.verify() as found:
        network()(torch.randn(SHAPE))
    assert (found.ok, list(found)) == (True, [])
    assert "nothing to check" in str(found)
    deep = mkldnn_bn.convert(nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(50))))
    assert len(str(verified(deep, torch.randn(8, 3))[0]).splitlines()) < 24
