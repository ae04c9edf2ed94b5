"""What other code does to a layer or a converted model still has its effect."""

import abc
import copy
import gc
import pickle
import sys
import warnings
import weakref
from contextlib import ExitStack, nullcontext
from unittest import mock

import pytest
import torch
from helpers import (
    assert_close,
    assert_same_step,
    assert_state_is,
    both,
    fused_activations,
    images,
    load_module,
    randomised,
    state_of,
    step_results,
)
from models import Block, small_net
from processes import run_forked
from torch import nn
from torch.fx.experimental import optimization
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import mkldnn_bn
from mkldnn_bn._core.settings import recording
from mkldnn_bn._fusion.rewrite import edits
from mkldnn_bn.conversion import fusion


def relu_net():
    return nn.Sequential(nn.BatchNorm2d(3), nn.ReLU())


def test_graph_traced_before_dispatch_has_the_layers_ops():
    ours, stock = both(relu_net(), training=False)
    graph = make_fx(ours, pre_dispatch=True)(images())
    assert_close(graph(x := images()), stock(x), "model")


@pytest.mark.parametrize("mode", ["eager", "dispatch_mode", "compiled"])
def test_absent_gradient_stays_absent(mode):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: None)

    model, _ = both(relu_net())
    graphs = []
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    with FlopCounterMode(display=False) if mode == "dispatch_mode" else nullcontext():
        Stop.apply((compiled if mode == "compiled" else model)(images())).sum().backward()
    assert [parameter.grad for parameter in model.parameters()] == [None, None]
    assert ["mkldnn_bn" in graph.code for graph in graphs] == [True] * (mode == "compiled")


def test_gradients_are_those_of_the_forward_that_ran():
    def call(model, x):
        y = model(x)
        model[0].bias.data.add_(1)
        return y

    x = images()
    results = [step_results(m, x, lambda x, m=m: call(m, x))[1] for m in both(relu_net())]
    assert_close(*results, "model")


def test_weight_from_inference_mode_raises_before_anything_changes():
    layer = mkldnn_bn.BatchNorm2d(3).double()
    with torch.inference_mode():
        weight = torch.ones(3).double()
    layer.weight, before = nn.Parameter(weight, requires_grad=False), state_of(layer)
    with pytest.raises(RuntimeError, match="Inference tensors"):
        layer(images().requires_grad_())
    assert_state_is(layer, before)


def test_subclass_sees_the_call_and_gets_our_kernels():
    seen = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    ours, stock = both(nn.Sequential(Block(3, 4), nn.BatchNorm2d(4, momentum=None)))
    x = images().as_subclass(Logged)
    assert type(copy.deepcopy(ours)(x)) is Logged
    assert (seen.count(F.batch_norm), seen.count(F.relu)) == (4, 2)
    with recording() as records:
        assert_same_step(ours, stock, x)
    assert [record.engine for record in records] == ["simd"] * 8


def test_function_mode_sees_the_activation():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (
                func(*args, **(kwargs or {})) * 2
                if func is F.relu
                else func(*args, **(kwargs or {}))
            )

    with Doubling():
        assert_same_step(*both(small_net()), images())


def test_compiled_inference_has_only_ops_that_can_be_folded():
    graphs = []
    ours, stock = both(small_net(), training=False)
    compiled = torch.compile(
        ours, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    with torch.no_grad():
        assert_close(compiled(x := images()), stock(x), "model")
    assert graphs[0].code.count("functional.batch_norm(") == 4


MODEL = """
import torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = torch.nn.BatchNorm2d(3)
    def forward(self, x):
        return self.bn(x).relu() * {}
"""


def test_code_swapped_by_autoreload_runs(tmp_path):
    (path := tmp_path / "edited.py").write_text(MODEL.format(1))
    cls, x = load_module(path).Model, images().float()
    model = mkldnn_bn.convert(nn.Sequential(cls(), nn.ReLU()))
    before = model(x)
    path.write_text(MODEL.format(100))
    cls.forward.__code__ = load_module(path).Model.forward.__code__
    fresh = mkldnn_bn.convert(cls())
    for each in (model, model[0], fresh):
        assert_close(each(x), before * 100, "simd")
    assert mkldnn_bn.explain(fresh, x).fused_share == 1


def test_freeze_refuses_a_layer_whose_forward_is_wrapped():
    layer = nn.BatchNorm2d(3)
    layer.forward = lambda *args, forward=layer.forward: forward(*args)
    with pytest.raises(TypeError, match="forward of its own"):
        mkldnn_bn.freeze(layer)
    assert type(layer) is nn.BatchNorm2d


@pytest.mark.parametrize(
    "hooked",
    [
        lambda m: m[3].relu.register_forward_hook,
        lambda _: nn.modules.module.register_module_forward_hook,
    ],
)
def test_hook_that_is_gone_by_the_recomputation(hooked):
    def call(model, x):
        with hooked(model)(lambda *_: None):
            return checkpoint(model, x, use_reentrant=False)

    x = images()
    results = [step_results(m, x, lambda x, m=m: call(m, x))[1] for m in both(small_net())]
    assert_close(*results, "model")


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.other = nn.BatchNorm2d(3), nn.BatchNorm2d(3)

    def forward(self, x):
        return F.relu(self.bn(x) + x) * self.other(x).relu()


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize(
    "place", [(F, "relu"), (torch, "relu"), (torch.Tensor, "relu"), (torch.Tensor, "__add__")]
)
def test_replaced_function_runs(place, before, monkeypatch):
    def replace():
        original = getattr(*place)
        monkeypatch.setattr(*place, lambda *args, **kwargs: original(*args, **kwargs) - 1)

    replace() if before else None
    models = both(nn.Sequential(Functional(), relu_net()))
    None if before else replace()
    assert_same_step(*models, images())


def test_statistics_read_through_a_list_are_current():
    class Gate(nn.Module):
        def forward(self, x):
            return x * self.layers[0].running_mean.sum()

    class Model(Block):
        def forward(self, x):
            return F.relu(self.bn1(self.conv1(x)) + self.gate(x))

    model = Model(3, 3)
    model.gate = Gate()
    model.gate.layers = [model.bn1]
    ours, stock = both(model)
    assert_same_step(ours, stock, images())
    assert mkldnn_bn.explain(ours, images()).rows[0].residual


def test_variable_assigned_after_conversion():
    class Model(Functional):
        def forward(self, x):
            return late(F.relu(self.bn(x)))

    ours, stock = both(Model())
    late = torch.sin
    assert_same_step(ours, stock, images())
    assert fused_activations(ours, images()) == ["relu", None]


def test_annotation_that_cannot_be_evaluated(tmp_path):
    deferred = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
    (path := tmp_path / "typed.py").write_text(
        deferred + MODEL.format(1).replace("x):", "x: Absent):")
    )
    assert fused_activations(mkldnn_bn.convert(load_module(path).Model()), images().float()) == [
        "relu"
    ]


def test_failed_analysis_leaves_the_model_unfused(monkeypatch):
    monkeypatch.setattr(fusion, "obstacles", None)
    with pytest.warns(UserWarning, match="could not follow"):
        ours, stock = both(small_net())
    assert_same_step(ours, stock, images())


def test_class_attribute_lands_on_the_users_class():
    class Model(Block):
        @classmethod
        def configure(cls, value):
            cls.setting = value

    model = mkldnn_bn.convert(Model())
    assert type(model) is not Model
    model.configure(3)
    assert Model.setting == 3
    Model.setting = 4
    assert mkldnn_bn.convert(Model()).setting == model.setting == 4


def test_local_classes_are_freed():
    def make():
        captured = torch.ones(())

        class Model(Functional):
            def forward(self, x):
                return F.relu(self.bn(x)) * captured

        model = copy.deepcopy(mkldnn_bn.convert(Model()))
        assert mkldnn_bn.explain(model, images().float()).rows[0].activation == "relu"
        return weakref.ref(Model), weakref.ref(captured)

    references = [*make(), *make()]
    gc.collect(), gc.collect()
    assert [reference() for reference in references] == [None] * 4


@pytest.mark.parametrize(
    "call",
    [
        "F.leaky_relu(self.bn(x), slope=0.2)",
        "torch.relu(self.bn(x), True)",
        "F.gelu(self.bn(x), 'tanh')",
    ],
)
def test_wrong_arguments_raise(call, tmp_path):
    text = MODEL.replace("self.bn(x).relu() * {}", call).replace("F.", "torch.nn.functional.")
    (path := tmp_path / "wrong.py").write_text(text)
    with pytest.raises(TypeError):
        mkldnn_bn.convert(load_module(path).Model())(images().float())


def test_inner_module_that_is_compiled_runs_compiled():
    graphs = []
    ours, stock = both(
        nn.Sequential(nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)), nn.ReLU())
    )
    ours[0].compile(backend=lambda graph, _: graphs.append(graph) or graph)
    assert_same_step(ours, stock, images())
    assert graphs


def test_copying_does_not_analyse_again(monkeypatch):
    model = mkldnn_bn.convert(randomised(small_net()))
    monkeypatch.setattr(edits, "rewrite", None)
    assert type(copy.deepcopy(model)[3]) is type(model[3]) is not Block


def test_tools_that_go_by_exact_type_name_revert():
    model = mkldnn_bn.convert(small_net().eval())
    with pytest.warns(UserWarning, match="revert"):
        optimization.fuse(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.fx.symbolic_trace(model)


def test_torchscript_freezing_folds_converted_layers():
    model = mkldnn_bn.convert(small_net().eval())
    x = images().float()
    for scripted in (torch.jit.script(model), torch.jit.trace(model, x)):
        frozen = torch.jit.freeze(scripted)
        assert "batch_norm" not in str(frozen.graph)
        assert_close(frozen(x), model(x), "stock")


def test_explain_undoes_a_buffer_that_forward_fills():
    class Model(Functional):
        def forward(self, x):
            self.cache = x
            self.register_buffer("extra", x)
            return self.bn(x)

    model = Model()
    model.register_buffer("cache", None)
    names = list(model.state_dict())
    mkldnn_bn.explain(model, x=images().float())
    assert (model.cache, list(model.state_dict())) == (None, names)


@pytest.mark.parametrize("cls", [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d])
def test_synchronised_layer_is_still_of_its_class(cls):
    layer = mkldnn_bn.convert(cls(3), sync=True)
    assert isinstance(layer, cls)
    assert isinstance(layer, mkldnn_bn.SyncBatchNorm)


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("torch._C._autograd._top_saved_tensors_default_hooks", "simd"),
        ("torch._C._len_torch_dispatch_stack", "standard"),
        ("torch._C._functorch.is_legacy_batchedtensor", "standard"),
    ],
)
def test_missing_private_name_costs_a_feature_at_most(name, engine):
    owner, attribute = name.rsplit(".", 1)
    code = f"""
        import torch
        kept = {name}
        del {name}
        from helpers import *
        from models import small_net
        {owner}.{attribute} = kept  # torch itself still needs it
        ours, stock = both(small_net(), save_memory=True)
        with mkldnn_bn.enable(), recording() as records:
            assert_same_step(ours, stock, images())
        print(*{{record.engine for record in records if not record.is_convolution}})
    """
    assert run_forked(code).stdout.split() == [engine]


@pytest.mark.parametrize("name", ["forward", "extra_repr"])
@pytest.mark.parametrize("tool", ["mock", "monkeypatch"])
def test_patch_on_a_converted_models_class_is_undone(name, tool):
    class Model(Block):
        def forward(self, x):
            return self.relu(self.bn1(self.conv1(x)))

        def extra_repr(self):
            return "own"

    (ours, stock), before = both(Model()), dict(vars(Model))
    with ExitStack() as stack:
        for value in ("first", "second"):
            if tool == "mock":
                stack.enter_context(mock.patch.object(type(ours), name, lambda *_, v=value: v))
            else:
                patches = stack.enter_context(pytest.MonkeyPatch.context())
                patches.setattr(type(ours), name, lambda *_, v=value: v)
            assert getattr(ours, name)(None) == value
    assert vars(Model)[name] is before[name]
    assert_same_step(ours, stock, images())
    assert fused_activations(ours, images())[0] == "relu"


def test_bound_forward_of_a_sequential_pickles():
    ours, stock = both(small_net())
    assert_close(pickle.loads(pickle.dumps(ours.forward))(x := images()), stock(x), "model")


def test_class_that_watches_its_subclasses_fuses_and_sees_none():
    seen = []

    class Registry(type):
        def __new__(cls, name, *rest):
            seen.append(name)
            return super().__new__(cls, name, *rest)

    class Mixin(metaclass=Registry):
        def __init_subclass__(cls):
            seen.append(cls)

        def __new__(cls, *args):
            seen.append(args)
            return super().__new__(cls)

    class Model(Block, Mixin):
        pass

    model = randomised(Model(3, 4))
    stock, before = copy.deepcopy(model), len(seen)
    ours = copy.deepcopy(mkldnn_bn.convert(model))
    assert len(seen) == before
    assert fused_activations(ours, images())[:2] == ["relu", "relu"]
    assert_same_step(ours, stock, images())


def test_class_of_a_fused_module_can_be_mixed_with_an_abstract_one():
    ours, stock = both(Block())

    class Patched(type(ours), abc.ABC):
        pass

    ours.__class__ = Patched
    assert_same_step(ours, stock, images())


@pytest.mark.parametrize("trained", [True, False])
def test_layer_is_trained_or_not_as_it_was_when_it_was_called(trained):
    class Model(Block):
        def forward(self, x):
            self.bn1.requires_grad_(trained)
            y = self.bn1(self.conv1(x))
            self.bn1.requires_grad_(not trained)
            return F.relu(y)

    for model in both(Model()):
        loss = model(images()).sum()
        assert model.bn1.weight.requires_grad != trained
        model.requires_grad_()
        loss.backward()
        assert (model.bn1.weight.grad is not None) == trained


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(
    "path", ["bn1.weight", "bn1.bias", "bn1.running_mean", "bn1.running_var", "conv2.weight"]
)
def test_plain_attribute_hides_a_parameter_or_a_buffer(path):
    (ours, stock), (owner, name) = both(Block().eval()), path.split(".")
    ours, x = ours.float(), images()
    for module in (getattr(ours, owner), getattr(stock, owner)):
        vars(module)[name] = 2 * getattr(module, name).detach()
    with recording() as records:
        assert_close(ours(x.float()), stock(x), "simd")
    assert any(record.is_stage for record in records)


def test_plain_attribute_hides_the_counter():
    for layer in both(nn.BatchNorm2d(3)):
        counter = vars(layer)["num_batches_tracked"] = torch.tensor(5)
        layer(images())
        assert counter == 6


def test_detect_anomaly_shows_the_line_of_the_op_that_made_nan():
    class Three(nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = nn.ModuleList(nn.Conv2d(32, 32, 3) for _ in range(3))
            self.norm = nn.BatchNorm2d(32).eval()

        def forward(self, x):
            x = self.norm(self.convs[0](x))
            x = self.convs[1](x)
            return self.convs[2](x)

    model = mkldnn_bn.convert(Three())
    with torch.autograd.set_detect_anomaly(True):
        output = model(torch.randn(4, 32, 24, 24))
        model.convs[1].weight.data[0, 0, 0, 0] = torch.nan
        shown = pytest.warns(UserWarning, match=r"x = self.convs\[1\]\(x\)")
        with shown, pytest.raises(RuntimeError, match="returned nan"):
            output.sum().backward()
