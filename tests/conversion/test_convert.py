"""`convert` and `revert` keep everything about a model but its speed."""

import copy
import inspect
import io
import pickle
import random
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import (
    assert_close,
    assert_same_step,
    assert_state_is,
    both,
    fused_activations,
    images,
    randomised,
    state_of,
)
from models import Block, small_net
from processes import run_forked
from torch import nn

import mkldnn_bn
from mkldnn_bn._core.settings import recording
from mkldnn_bn.conversion import fusion


def fused_calls(model):
    with recording() as records, mkldnn_bn.no_stats_update():
        model(images())
    return [record.activation for record in records if record.activation]


def test_convert_keeps_objects_hooks_and_mode():
    model = randomised(small_net())
    model[1].eval()
    seen = []
    handle = model[1].register_forward_hook(lambda module, args, output: seen.append(module))
    modules, parameters = dict(model.named_modules()), list(model.parameters())
    state, random_state = state_of(model), torch.get_rng_state()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    assert mkldnn_bn.convert(model) is model
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_state_is(model, state)
    assert list(model.state_dict()) == list(state)
    assert dict(model.named_modules()) == modules
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert isinstance(model[1], mkldnn_bn.BatchNorm2d)
    assert not model[1].training
    assert isinstance(model[3], Block)

    model(images()).sum().backward()
    optimizer.step()
    assert not torch.equal(model[1].weight, state["1.weight"])
    handle.remove()
    model(images())
    assert seen == [model[1]]


def test_shared_layer_stays_shared_and_unfused():
    layer = nn.BatchNorm2d(3)
    ours, stock = both(nn.Sequential(layer, nn.ReLU(), nn.Sequential(layer, nn.SiLU())))
    assert ours[0] is ours[2][0]
    assert_same_step(ours, stock, images())


def test_only_exact_types_are_converted():
    class Custom(nn.BatchNorm2d):
        pass

    others = [Custom(3), nn.LazyBatchNorm2d(), nn.SyncBatchNorm(3), nn.InstanceNorm2d(3)]
    types = [type(layer) for layer in others]
    mkldnn_bn.convert(nn.Sequential(*others, nn.ReLU()))
    assert [type(layer) for layer in others] == types
    assert isinstance(mkldnn_bn.convert(nn.BatchNorm3d(3)), mkldnn_bn.BatchNorm3d)
    with pytest.warns(UserWarning, match="will not share"):
        mkldnn_bn.convert(Custom(3), sync=True)


def test_converting_twice_is_harmless():
    stock = randomised(small_net())
    ours = mkldnn_bn.convert(mkldnn_bn.convert(copy.deepcopy(stock)))
    assert fused_calls(ours) == ["silu", "relu", "relu"]
    assert_same_step(ours, stock, images())
    assert fused_calls(mkldnn_bn.convert(ours, fuse=False)) == []


def test_error_leaves_the_model_as_it_was(monkeypatch):
    def fail(owner):
        raise KeyboardInterrupt

    model = small_net()
    before = [(type(module), set(vars(module))) for module in model.modules()]
    monkeypatch.setattr(fusion, "_install", fail)
    with pytest.raises(KeyboardInterrupt):
        mkldnn_bn.convert(model)
    assert [(type(module), set(vars(module))) for module in model.modules()] == before


def test_bad_arguments_raise():
    for function in (mkldnn_bn.convert, mkldnn_bn.revert, mkldnn_bn.freeze, mkldnn_bn.explain):
        with pytest.raises(TypeError, match="model must be a torch.nn.Module, got dict"):
            function({})
    with pytest.raises(ValueError, match="process_group needs sync=True"):
        mkldnn_bn.convert(small_net(), process_group=object())


def saved_and_loaded(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("sync", [False, True])
def test_copies_stay_fused_and_independent(clone, sync):
    original, stock = both(small_net(), sync=sync)
    ours, state = clone(original), state_of(original)
    assert isinstance(ours[3], Block)
    assert fused_calls(ours) == ["silu", "relu", "relu"]
    assert_same_step(ours, stock, images())
    assert_state_is(original, state)
    assert fused_calls(ours.eval()) == ["silu", "relu", "relu"]


@pytest.mark.parametrize("sync", [False, True])
def test_reverted_model_pickles_without_the_package(sync):
    stock = randomised(nn.Sequential(small_net(), nn.SyncBatchNorm(4)))
    ours = mkldnn_bn.revert(mkldnn_bn.convert(copy.deepcopy(stock), sync=sync))
    assert b"mkldnn_bn" not in pickle.dumps(ours)
    for actual, expected in zip(ours.modules(), stock.modules(), strict=True):
        assert (type(actual), set(vars(actual))) == (type(expected), set(vars(expected)))
    assert_same_step(ours, stock, images())


def test_revert_refuses_to_drop_an_activation():
    model = mkldnn_bn.convert(
        nn.Sequential(small_net(), mkldnn_bn.BatchNorm2d(4, activation="relu"))
    )
    with pytest.raises(ValueError, match="Layer '1' was built with activation='relu'"):
        mkldnn_bn.revert(model)
    assert len(fused_calls(model.double())) == 4


def test_torchs_exact_type_tools_work_after_revert():
    model = mkldnn_bn.revert(mkldnn_bn.convert(Block().eval()))
    folded = torch.ao.quantization.fuse_modules(model, ["conv1", "bn1"])
    assert type(folded.bn1) is nn.Identity


def test_model_pickled_by_release_0_1_loads():
    code = """
        import sys, torch
        from helpers import *
        stored = torch.load(ROOT / "tests/data/model_0_1.pt", weights_only=False)
        with recording() as records:
            assert_close(stored["model"](stored["input"]), stored["output"], "model")
        assert [r.activation for r in records] == ["silu", "relu", None, "relu", "leaky_relu"]
        print(mkldnn_bn.unfreeze(stored["model"])[0][1].weight.requires_grad)
    """
    assert run_forked(code).stdout == "True\n"


def test_scripted_and_compiled_parts_are_no_obstacle():
    scripted = torch.jit.script(nn.BatchNorm2d(4))
    model = nn.Sequential(torch.compile(small_net(), backend="eager"), scripted)
    state = state_of(mkldnn_bn.convert(model))
    *rows, last = mkldnn_bn.explain(model, images().float())
    assert [row.engine for row in rows] == ["simd"] * 4
    assert "TorchScript" in last.reason
    assert_state_is(model, state)


@pytest.mark.parametrize("name", ["activation", "_activation", "_renorm", "_fusion"])
def test_layer_with_an_attribute_of_the_users_that_ours_has_too_is_left_alone(name):
    layer = nn.BatchNorm2d(3)
    setattr(layer, name, nn.Tanh())
    assert type(mkldnn_bn.convert(layer)) is nn.BatchNorm2d
    assert type(getattr(layer, name)) is nn.Tanh


@pytest.mark.parametrize("is_first", [True, False])
def test_users_own_frozen_flag_freezes_nothing(is_first):
    layer = nn.BatchNorm2d(3) if is_first else mkldnn_bn.convert(nn.BatchNorm2d(3))
    layer._frozen = True
    layer = copy.deepcopy(mkldnn_bn.convert(layer))
    layer(torch.randn(4, 3, 2, 2)).sum().backward()
    assert (layer.num_batches_tracked, layer.bias.grad.tolist()) == (1, [16] * 3)
    assert mkldnn_bn.revert(layer)._frozen


@pytest.mark.parametrize("value", [nn.Tanh(), torch.tanh, "relu"])
@pytest.mark.parametrize("sync", [False, True])
def test_converted_layer_has_no_activation_attribute_until_a_user_sets_one(value, sync):
    ours, stock = both(nn.BatchNorm2d(3), sync=sync)
    assert not hasattr(ours, "activation")
    ours.activation = value
    assert_same_step(ours, stock, images())
    assert ours.activation is value
    assert mkldnn_bn.revert(ours).activation is value


@pytest.mark.parametrize(
    "options",
    [{"activation": "relu"}, {"ghost_batch_size": 2}, {"renorm": (2, 1)}, {"skip_nonfinite": True}],
)
def test_torchs_conversion_to_sync_batch_norm_drops_no_option(options):
    model = nn.Sequential(mkldnn_bn.BatchNorm2d(3, **options))
    with pytest.raises(ValueError, match=f"would drop this layer's {next(iter(options))}"):
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is mkldnn_bn.BatchNorm2d
    plain = nn.SyncBatchNorm.convert_sync_batchnorm(mkldnn_bn.BatchNorm2d(3))
    assert type(plain) is nn.SyncBatchNorm


def test_layer_without_a_counter_runs_in_eval_mode():
    stock = randomised(nn.BatchNorm2d(3)).eval()
    del stock.num_batches_tracked
    assert_same_step(mkldnn_bn.convert(copy.deepcopy(stock)), stock, images())


def test_explain_undoes_changes_to_parameters_and_to_other_generators():
    def draw(*_):
        draws.append((random.random(), np.random.rand()))

    model, draws = nn.Sequential(nn.Embedding(5, 4, max_norm=0.1), nn.BatchNorm1d(4)), []
    model.register_forward_hook(draw)
    state, address = state_of(model), model[0].weight.data_ptr()
    mkldnn_bn.explain(model, torch.arange(5))
    draw()
    assert_state_is(model, state)
    assert (model[0].weight.data_ptr(), draws[0]) == (address, draws[1])


def test_explain_reports_each_layer_and_changes_nothing():
    class Custom(nn.BatchNorm2d):
        pass

    model = nn.Sequential(nn.ReLU(inplace=True), small_net(), Custom(4), nn.Dropout())
    model = mkldnn_bn.convert(randomised(model))
    x = images()
    state, original, random_state = state_of(model), x.clone(), torch.get_rng_state()
    report = mkldnn_bn.explain(model, x)
    assert_state_is(model, state)
    assert torch.equal(x, original)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not model[2]._forward_pre_hooks

    assert [(row.name, row.engine, row.activation, row.residual) for row in report] == [
        ("1.1", "simd", "silu", False),
        ("1.3.bn1", "simd", "relu", False),
        ("1.3.bn2", "simd", "relu", True),
        ("1.3.downsample.1", "simd", None, True),
        ("2", "torch", None, False),
    ]
    for text in ("(4, 4, 5, 5)", "residual + relu", "Custom is not converted", "channels_last"):
        assert text in str(report)
    assert "mkldnn_bn.enable()" in str(report)
    with mkldnn_bn.enable():
        channels_last = mkldnn_bn.explain(model, x.contiguous(memory_format=torch.channels_last))
    assert {row.layout for row in channels_last} == {"channels_last"}
    assert not channels_last.suggestions
    assert "mkldnn_bn.convert" in str(mkldnn_bn.explain(small_net(), x.float()))


@pytest.mark.parametrize("sync", [False, True])
def test_converted_layer_has_stocks_signature_and_a_built_one_keeps_its_own(sync):
    model = mkldnn_bn.convert(nn.Sequential(nn.BatchNorm2d(3), mkldnn_bn.BatchNorm2d(3)), sync=sync)
    names = [
        list(inspect.signature(layer.forward).parameters) for layer in mkldnn_bn.convert(model)
    ]
    assert names == [["input"], ["input", "residual", "mask"]]


@pytest.mark.parametrize(
    "target", ["torch.nn.BatchNorm2d.forward", "torch.nn.functional.batch_norm"]
)
def test_patch_on_torchs_batch_norm_takes_effect(target):
    ours, stock = both(small_net())
    with mock.patch(target, lambda *args: args[target.endswith("forward")].flip(2)):
        assert_close(ours(x := images()), stock(x), "model")
    assert fused_activations(ours, x)[0] == "silu"
