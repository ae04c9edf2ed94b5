"""`freeze`, `no_stats_update` and `skip_nonfinite`."""

import copy
from contextlib import nullcontext

import pytest
import torch
from helpers import (
    LAYOUTS,
    assert_close,
    assert_state_is,
    both,
    fused_activations,
    images,
    randomised,
    state_of,
    to_layout,
)
from models import small_net
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import mkldnn_bn


@pytest.mark.parametrize("converted", [True, False])
def test_frozen_layers_stay_fixed_through_train_and_unfreeze_restores(converted):
    stock = randomised(small_net())
    stock[3].bn1.bias.requires_grad_(False)
    model = mkldnn_bn.convert(copy.deepcopy(stock)) if converted else copy.deepcopy(stock)
    types = [type(module) for module in model.modules()]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    with mkldnn_bn.no_stats_update() if converted else nullcontext():
        model(images()).sum().backward()
    stock.load_state_dict(model.state_dict())

    assert mkldnn_bn.freeze(mkldnn_bn.freeze(model)).train() is model
    before, conv = state_of(model[1]), model[0].weight.clone()
    y = model(x := images())
    assert_close(y, stock.eval()(x), "model")
    y.sum().backward()
    optimizer.step()
    torch.optim.swa_utils.update_bn([x], model)
    assert_state_is(model[1], before)
    assert not torch.equal(model[0].weight, conv)

    mkldnn_bn.unfreeze(model)(x)
    assert [type(module) for module in model.modules()] == types
    assert model[1].num_batches_tracked == before["num_batches_tracked"] + 1
    assert [p.requires_grad for p in model.parameters()] == [
        p.requires_grad for p in stock.parameters()
    ]


def test_convert_while_frozen_survives_unfreeze_and_revert_keeps_the_values():
    model = mkldnn_bn.unfreeze(mkldnn_bn.convert(mkldnn_bn.freeze(randomised(small_net()))))
    assert fused_activations(model, images())[0] == "silu"
    y = mkldnn_bn.freeze(model)(x := images())
    assert_close(mkldnn_bn.revert(model)(x), y, "model")


def test_freeze_without_running_statistics_raises_and_changes_nothing():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.BatchNorm2d(3, track_running_stats=False))
    with pytest.raises(ValueError, match="Layer '1' must have running statistics"):
        mkldnn_bn.freeze(model)
    assert type(model[0]) is nn.BatchNorm2d
    assert model[0].weight.requires_grad


def parametrise(layer):
    scaling = nn.PReLU().requires_grad_(False)
    parametrize.register_parametrization(layer, "weight", nn.Sequential(scaling, nn.PReLU()))


@pytest.mark.parametrize("change", [lambda m: prune.identity(m, "weight"), parametrise])
def test_freeze_reaches_the_parameters_behind_a_computed_weight(change):
    layer = mkldnn_bn.BatchNorm2d(3)
    change(layer)
    layer(images().float()).sum().backward()
    trainable = [p.requires_grad for p in layer.parameters()]
    mkldnn_bn.freeze(layer)
    assert all(not p.requires_grad and p.grad is None for p in layer.parameters())
    assert [p.requires_grad for p in mkldnn_bn.unfreeze(layer).parameters()] == trainable


def test_unfreeze_restores_a_layer_made_in_inference_mode():
    with torch.inference_mode():
        layer = nn.BatchNorm2d(3)
    mkldnn_bn.unfreeze(mkldnn_bn.freeze(layer))
    assert (type(layer), layer.weight.requires_grad) == (nn.BatchNorm2d, True)


def test_unfreeze_finds_a_weight_that_was_pruned_meanwhile():
    layer = prune.identity(mkldnn_bn.freeze(nn.BatchNorm2d(3)), "weight")
    assert mkldnn_bn.unfreeze(layer).weight_orig.requires_grad


@pytest.mark.parametrize("build", [torch.jit.script, lambda m: torch.jit.trace(m, images())])
def test_torchscript_layers_are_not_passed_over_in_silence(build):
    model = nn.Sequential(nn.BatchNorm2d(3), build(nn.Sequential(nn.BatchNorm2d(3)).double()))
    with pytest.raises(TypeError, match=r"Layer '1\.0'"):
        mkldnn_bn.freeze(model)
    with pytest.warns(UserWarning, match=r"Layer '1\.0'.*will not share"):
        mkldnn_bn.convert(model, sync=True)


def test_no_stats_update_uses_batch_statistics():
    layer, x = randomised(mkldnn_bn.BatchNorm2d(3, momentum=None)), images()
    before = state_of(layer)
    with mkldnn_bn.no_stats_update():
        y = layer(x)
        mkldnn_bn.batch_norm(x, layer.running_mean, layer.running_var, training=True)
    assert_state_is(layer, before)
    assert torch.equal(y, layer(x))
    assert layer.num_batches_tracked == 1


def test_no_stats_update_stops_checkpointing_from_updating_twice():
    ours, stock = both(small_net())
    x = images()
    contexts = lambda: (nullcontext(), mkldnn_bn.no_stats_update())  # noqa: E731
    loss = checkpoint(ours, x, use_reentrant=False, context_fn=contexts).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    stock(x).square().sum().backward()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    assert_close(ours[1].weight.grad, 2 * stock[1].weight.grad, "model")


def test_compiled_checkpointing_updates_once_without_a_context():
    ours, stock = both(small_net())
    x = images()
    step = torch.compile(lambda x: checkpoint(ours, x, use_reentrant=False), backend="aot_eager")
    step(x).square().sum().backward()
    stock(x)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e30])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_skip_nonfinite_ignores_a_bad_batch(momentum, value, layout):
    layer = mkldnn_bn.BatchNorm2d(3, momentum=momentum, skip_nonfinite=True)
    default, stock = mkldnn_bn.BatchNorm2d(3), nn.BatchNorm2d(3, momentum=momentum)
    good, bad = images().float(), images().float()
    bad[1, 2, 3, 4] = value
    for x in (good, bad, good + 1):
        layer(to_layout(x, layout))
        default(x)
    stock(good)
    stock(good + 1)
    torch.testing.assert_close(layer.state_dict(), stock.state_dict())
    assert not default.running_var.isfinite().all()
