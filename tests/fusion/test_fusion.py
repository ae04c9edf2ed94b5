"""`convert` fuses code as people write it, and never changes what it computes."""

import copy
import pickle
import traceback
from contextlib import suppress
from functools import wraps

import pytest
import torch
from helpers import (
    assert_close,
    assert_same_step,
    assert_same_step_in_float32,
    both,
    fused_activations,
    images,
    load_module,
    randomised,
)
from models import Block, small_net
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

import mkldnn_bn
from mkldnn_bn._core.settings import recording


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 1)
        self.other = nn.Conv2d(3, 3, 1)
        self.bn = nn.BatchNorm2d(3)
        self.bn2 = nn.BatchNorm2d(3)
        self.relu = nn.ReLU(inplace=True)
        self.copying_relu = nn.ReLU()
        self.leaky = nn.LeakyReLU(0.3)
        self.skip = nn.Identity()
        self.option = None
        self.flag = True
        self.branch = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(2))
        self.bns = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(2))

    def helper(self, x):
        return F.silu(self.bn(x))

    @property
    def drift(self):
        return self.bn.running_mean.sum()


CASES = {}


def fuses(*expected):
    """Registers a forward, with the fusions that it should run, in order."""

    def register(forward):
        CASES[forward.__name__] = (type(forward.__name__, (Base,), {"forward": forward}), expected)

    return register


@fuses("relu", "relu")
def shared_relu(self, x):
    return self.relu(self.bn2(self.other(self.relu(self.bn(self.conv(x))))))


@fuses("relu6", "leaky_relu")
def functional(self, x):
    y = F.relu6(self.bn(x), inplace=True)
    return F.leaky_relu(self.bn2(y), negative_slope=0.2)


@fuses("relu", "leaky_relu")
def methods_and_slope(self, x):
    return self.bn(x).relu_() + F.leaky_relu(self.bn2(x), 0.4, True)


@fuses("relu", "relu")
def in_place_statements(self, x):
    y = self.bn(x)
    y.relu_()
    y = self.bn2(y)
    self.relu(y)
    return y


@fuses("+relu")
def in_place_add_statement(self, x):
    y = self.bn(x)
    y.add_(x)
    F.relu(y, inplace=True)
    return y


@fuses("leaky_relu")
def identity_between(self, x):
    y = self.bn(x)
    y = self.skip(y)
    z = self.leaky(y)
    return z * 2


@fuses("+relu", "+relu")
def written_out_adds(self, x):
    y = torch.relu(x + self.bn(x))
    return F.relu(torch.add(self.bn2(y), y))


@fuses("+", "+relu")
def shortcut_after_the_layer(self, x):
    out = self.bn(self.conv(x))
    out += self.bn2(self.other(x))
    return self.relu(out)


@fuses("+relu")
def layer_ends_a_sequential(self, x):
    return F.relu(self.branch(x) + self.other(x))


@fuses("+relu")
def product_after_the_layer(self, x):
    return F.relu(self.bn(x) + x * self.conv.bias[:, None, None])


@fuses("+relu")
def product_before_the_use(self, x):
    y = self.bn(x)
    return F.relu(x * self.conv.bias[:, None, None] + y)


@fuses("+", "+relu")
def shortcut_in_either_branch(self, x):
    y = self.bn(self.conv(x))
    if self.option is not None:  # noqa: SIM108
        shortcut = self.option(x)
    else:
        shortcut = self.bn2(self.other(x))
    return F.relu(y + shortcut)


@fuses("+relu")
def absent_option(self, x):
    y = self.bn(x)
    if self.option is not None:
        y = self.option(y)
    y += x
    return self.relu(y)


@fuses("relu")
def present_options(self, x):
    if self.bn is not None:
        x = self.bn(x)
    if self.relu is not None:
        x = self.relu(x)
    return x


@fuses("relu", "relu")
def zipped_lists(self, x):
    for conv, bn in zip(self.convs, self.bns, strict=True):
        x = F.relu(bn(conv(x)))
    return x


@fuses("hardswish", "hardswish")
def indexed_list(self, x):
    for i in range(2):
        x = self.bns[i](x)
        x = F.hardswish(x)
    return x


@fuses("silu")
def helper_method_and_data_dependent_code(self, x, *, scale=2.0):
    if x.sum() > 1e9:
        raise ValueError
    return self.helper(x) * scale


@fuses()
def broadcast_residual(self, x):
    return F.relu(self.bn(x) + x.mean(0))


@fuses()
def residual_of_another_shape(self, x):
    return F.relu(self.bn(x) + torch.stack([x, -x]))


@fuses()
def used_elsewhere(self, x):
    y = self.bn(x)
    z = self.copying_relu(y)
    return y + z


@fuses()
def used_twice_in_one_statement(self, x):
    y = self.bn(x)
    return F.relu(y) * y


@fuses("+")
def sum_used_elsewhere(self, x):
    y = self.bn(x) + x
    return torch.cat([F.relu(y), y])


@fuses()
def stored_on_self(self, x):
    self.features = self.bn(x)
    return F.relu(self.features) + self.features


@fuses()
def captured_by_a_closure(self, x):
    def peek():
        return y

    y = self.bn(x)
    z = F.relu(y)
    return z + peek()


@fuses("relu")  # only in the last, whose `y` is never read
def read_in_the_next_iteration(self, x):
    y = x
    for i in range(2):
        x = x + y
        y = self.bns[i](x)
        x = F.relu(y)
    return x


@fuses("relu", "relu")
def called_twice(self, x):
    return F.relu(self.bn(F.relu(self.bn(x))))


@fuses("relu", "relu")
def called_in_a_loop(self, x):
    for _ in range(2):
        x = F.relu(self.bn(x))
    return x


@fuses("relu")
def behind_a_flag(self, x):
    y = self.bn(x)
    if self.flag:
        y = F.relu(y)
    z = self.bn2(y)
    return z if self.training else x


@fuses()
def result_discarded(self, x):
    y = self.bn(x)
    self.copying_relu(y)
    z = self.bn2(y)
    F.relu(z, inplace=False)
    return z


@fuses("relu")
def mode_changes_in_between(self, x):
    y = self.bn(self.conv(x))
    _ = self.bn.train(not self.bn.training)
    return F.relu(y)


@fuses()
def added_to_the_other_tensor(self, x):
    total = x * 1
    alias = total
    total += self.bn(x)
    return F.relu(total) + alias


@fuses("+silu")
def residual_before_silu(self, x):
    residual = x * 1
    y = F.silu(self.bn(x) + residual)
    return y + residual.mul_(2)


@fuses()
def scaled_add(self, x):
    return F.relu(torch.add(self.bn(x), x, alpha=2))


@fuses("relu")
def statistics_read_in_between(self, x):
    y = self.bn(self.conv(x))
    drift = self.bn.running_mean**2
    return self.relu(y) + drift.sum()


@fuses("relu", "relu")
def statistics_read_through_an_alias(self, x):
    for conv, bn in zip(self.convs, self.bns, strict=True):
        var = bn.running_var
        y = bn(conv(x))
        gate = torch.rsqrt(var)
        x = F.relu(y) * gate[:, None, None]
    return x


@fuses()
def statistics_read_through_a_property(self, x):
    return F.relu(self.bn(x) + x * self.drift)


@fuses("relu")
def statistics_read_afterwards(self, x):
    return F.relu(self.bn(x)) + self.bn.running_mean.sum()


@fuses()
def sum_takes_the_strides_of_a_transposed_residual(self, x):
    x = x.transpose(2, 3)
    return F.relu(x + self.bn(x)).transpose(2, 3).view(4, -1)


@fuses("+relu")
def producer_chosen_by_the_variable_that_it_replaces(self, x):
    skip, x = x, x[None]
    x = self.convs[x.ndim - 4 if x.ndim == 5 else 9](x[0])
    x = self.bn(x)
    skip = skip.sin()
    return F.relu(x + skip)


@fuses()
def grad_mode_switched_in_between(self, x):
    torch.set_grad_enabled(False)
    y = self.bn(self.conv(x))
    torch.set_grad_enabled(True)
    return F.relu(y + x)


@fuses("relu", "relu")
def starred_range(self, x):
    for i in range(*(0, 2)):
        x = self.bns[i](x).relu()
    return x


@fuses()
def exception_swallowed_before_the_variable_changes(self, x):
    with suppress(KeyError):
        y = self.bn(x)
        z = self.copying_relu(y)
        z = z * {}["absent"]
        y = z
    return y


@fuses("relu")
def inside_a_context(self, x):
    with suppress(KeyError):
        x = self.bn(x)
        x = self.relu(x)
    return x


@fuses("relu")
def statistics_read_by_a_known_module(self, x):
    mean = self.bn.running_mean.view(1, 3, 1, 1)
    y = self.bn(self.conv(x))
    gate = self.skip(self.leaky(mean))
    return F.relu(y) * gate


@fuses("relu", "relu")
def list_comprehension(self, x):
    return torch.cat([F.relu(bn(x)) for bn in self.bns])


@fuses("+", "+")
def sum_that_starts_with_zero(self, x):
    total = 0
    for bn in self.bns:
        total += bn(x)
    return total


@fuses()
def saved_value_added_to_zero(self, x):
    total = 0
    for conv in self.convs:
        total += F.relu(conv(x))
    return self.bn(total)


def described(call):
    return "+" * call.residual + (call.activation or "")


def fusions(model, x):
    with recording() as records:
        copy.deepcopy(model)(x)
    return tuple(filter(None, map(described, records)))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_forward_is_fused_as_expected_and_computes_the_same(name, training):
    cls, expected = CASES[name]
    ours, stock = both(cls(), training)
    assert fusions(ours, images()) == expected
    assert_same_step(ours, stock, images())
    assert isinstance(ours, cls)
    rows = mkldnn_bn.explain(ours, images()).rows
    assert set(filter(None, map(described, rows))) == set(expected)
    assert not any("cannot be read" in row.reason for row in rows)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_forward_computes_the_same_between_stages(name, training, any_size):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.SiLU(), CASES[name][0]())
    assert "pointwise" in assert_same_step_in_float32(*both(model, training), images())


@pytest.mark.parametrize(
    "name",
    ["written_out_adds", "zipped_lists", "sum_takes_the_strides_of_a_transposed_residual"],
)
def test_fused_code_compiles_whole(name):
    ours, stock = both(CASES[name][0]())
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_step(ours, stock, images(), call=compiled)


@pytest.mark.parametrize("name", ["in_place_statements", "in_place_add_statement", "zipped_lists"])
def test_fused_code_can_be_traced_as_a_part(name):
    ours, stock = both(nn.Sequential(CASES[name][0]()))
    assert_same_step(ours, stock, images(), call=torch.fx.symbolic_trace(ours))


def order_of_backward(model):
    """The order in which the parameters' owners get their gradients."""
    order = []
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda _, n=name: order.append(n.split(".")[:-1])
        )
    model(images().requires_grad_()).sum().backward()
    return order


@pytest.mark.parametrize("name", CASES)
def test_synchronised_layers_run_in_the_order_that_they_were_written(name):
    """A rank with a hook runs unfused, and its collectives must still meet the other ranks'."""
    ours, stock = both(CASES[name][0](), sync=True)
    assert order_of_backward(ours) == order_of_backward(stock)


def test_synchronised_layer_leaves_the_add_to_a_shortcut_that_runs_after_it():
    model = mkldnn_bn.convert(randomised(nn.Sequential(Block(3, 4), Block(4, 4))), sync=True)
    rows = mkldnn_bn.explain(model, images()).rows
    assert [row.residual for row in rows] == [False, False, True, False, True]
    assert "shares statistics" in rows[1].reason
    assert mkldnn_bn.explain(model.eval(), images()).fused_share == 1


def test_input_modified_before_the_activation_is_not_fused():
    class Model(Base):
        def forward(self, x):
            x = x * 1
            y = self.bn(x)
            y += self.relu(x)
            return F.relu(y)

    ours, stock = both(Model())
    with torch.no_grad():
        assert_close(ours(x := images()), stock(x), "model")


def test_sequential_fuses_through_identity_and_nesting():
    inner = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
    layers = [nn.BatchNorm2d(3), nn.Identity(), nn.ReLU6(), inner, nn.LeakyReLU(0.2)]
    ours, stock = both(nn.Sequential(*layers, nn.BatchNorm2d(3), nn.Tanh()))
    assert fusions(ours, images()) == ("relu6", "leaky_relu")
    assert not any(hasattr(module, "activation") for module in ours.modules())
    assert_same_step(ours, stock, images())


def test_parts_called_on_their_own_compute_what_they_did():
    ours, stock = both(small_net())
    for part in (lambda m: m[1], lambda m: m[:2], lambda m: m[1:3], lambda m: m[2:]):
        assert_same_step(part(ours), part(stock), images())


def double(module, args, output):
    return output * 2 - 1


def relu1():
    module = nn.ReLU6()
    module.max_val = 1.0
    return module


CHANGES = {
    "activation_replaced": lambda m: setattr(m[3], "relu", nn.GELU()),
    "activation_removed": lambda m: setattr(m[3], "relu", nn.Identity()),
    "other_activation": lambda m: setattr(m[3], "relu", nn.LeakyReLU(0.5)),
    "relu6_with_other_bounds": lambda m: m.__setitem__(2, relu1()),
    "sequential_item_replaced": lambda m: m.__setitem__(2, nn.Tanh()),
    "sequential_item_inserted": lambda m: m.insert(2, nn.Tanh()),
    "layer_replaced": lambda m: setattr(m[3], "bn2", nn.Identity()),
    "shortcut_replaced": lambda m: setattr(m[3], "downsample", nn.ZeroPad3d((0, 0, 0, 0, 0, 1))),
    "hook_on_layer": lambda m: m[1].register_forward_hook(double),
    "hook_on_residual_layer": lambda m: m[3].bn2.register_forward_hook(double),
    "hook_on_activation": lambda m: m[3].relu.register_forward_pre_hook(lambda _, a: a[0] - 1),
    "backward_hook": lambda m: m[2].register_full_backward_hook(lambda _, g, __: (g[0] * 3,)),
    "forward_patched": lambda m: setattr(m[2], "forward", torch.tanh),
}


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_changes_before_or_after_conversion_take_effect(change, before, any_size):
    stock = randomised(small_net())
    ours = copy.deepcopy(stock)
    if not before:
        mkldnn_bn.convert(ours)
    for model in (ours, stock):
        CHANGES[change](model)
    if before:
        mkldnn_bn.convert(ours)
    assert_same_step(ours, stock, images())
    assert "winograd" in assert_same_step_in_float32(ours, stock, images())


def test_option_set_after_conversion_takes_effect():
    ours, stock = both(CASES["absent_option"][0]())
    ours.option = stock.option = nn.Tanhshrink()
    assert_same_step(ours, stock, images())


@pytest.mark.parametrize("name", ["bn", "relu"])
def test_option_removed_after_conversion_takes_effect(name):
    ours, stock = both(CASES["present_options"][0]())
    for model in (ours, stock):
        setattr(model, name, None)
    assert_close(ours(x := images()), stock(x), "model")


def test_global_hook_sees_unfused_values():
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, a, y: seen.append(y.clone())):
        for model in both(small_net()):
            torch.manual_seed(0)
            model(images())
    half = len(seen) // 2
    torch.testing.assert_close(seen[:half], seen[half:])


def test_hook_is_given_as_the_reason():
    model = Block()
    model.relu.register_forward_hook(double)
    report = mkldnn_bn.explain(mkldnn_bn.convert(model), images().float())
    assert report.rows[0].reason.startswith("a hook or a patch would see other values")


def test_super_private_names_and_closures_survive():
    offset = 3

    class Child(Block):
        def __init__(self):
            super().__init__(3, 3)
            self.bn = nn.BatchNorm2d(3)
            self.__gain = 2

        def forward(self, x):
            return F.relu(self.bn(super().forward(x))) * self.__gain + offset

    ours, stock = both(Child())
    offset = 4
    assert fusions(ours, images()) == ("relu",)
    assert_same_step(ours, stock, images())


def test_classes_do_not_notice_their_subclass():
    registry = []

    class Registered(Block):
        def __init_subclass__(cls):
            registry.append(cls)

    class ByType(Block):
        def forward(self, x):
            return F.relu(self.bn2(super(type(self), self).forward(x)))

    for cls in (Registered, ByType):
        ours, stock = both(cls())
        assert (type(ours) is cls) == (cls is ByType)
        assert_same_step(ours, stock, images())
    assert not registry


def count_by_type(self, x):
    type(self).calls += 1
    return F.relu(self.bn(x))


def count_through_a_variable(self, x):
    cls = self.__class__
    cls.calls += 1
    return F.relu(self.bn(x))


def count_in_a_class_method(self, x):
    self.count()
    return F.relu(self.bn(x))


@pytest.mark.parametrize(
    "forward", [count_by_type, count_through_a_variable, count_in_a_class_method]
)
def test_state_kept_on_the_class_stays_there(forward):
    count = classmethod(lambda cls: setattr(cls, "calls", cls.calls + 1))
    cls = type("Counting", (Base,), {"forward": forward, "calls": 0, "count": count})
    mkldnn_bn.convert(cls())(images().float())
    assert cls.calls == 1


def test_class_whose_exact_type_is_tested_stays_unfused():
    class Parent(nn.Sequential):
        def forward(self, x):
            for child in self:
                x = -child(x) if type(child) is Block else child(x)
            return x

    ours, stock = both(Parent(Block(), nn.Tanh()))
    assert_same_step(ours, stock, images())
    assert "exact type" in mkldnn_bn.explain(ours, images()).rows[0].reason


@pytest.mark.parametrize("cls", [nn.ReLU, nn.Identity, nn.Sequential, nn.BatchNorm2d])
def test_forward_patched_on_a_torch_class_still_runs(cls, monkeypatch):
    original = cls.forward
    monkeypatch.setattr(cls, "forward", wraps(original)(lambda m, x: original(m, x) - 1))
    chain = nn.Sequential(nn.BatchNorm2d(3), nn.Identity(), nn.ReLU())
    for model in (chain, Block(), CASES["layer_ends_a_sequential"][0]()):
        assert_same_step(*both(model), images())


@pytest.mark.parametrize("then", [mkldnn_bn.convert, mkldnn_bn.revert])
def test_wrapped_forward_outlives_its_fusion(then):
    ours, stock = both(Block())
    ours.forward = torch.enable_grad()(ours.forward)
    assert_same_step(then(ours), stock, images())


@pytest.mark.parametrize(("part", "name"), [("", "gain"), ("bn1", "weight")])
def test_revert_refuses_what_was_parametrised_after_conversion(part, name):
    model = mkldnn_bn.convert(Block())
    model.gain = nn.Parameter(torch.ones(()))
    parametrize.register_parametrization(model.get_submodule(part), name, nn.Tanh())
    with pytest.raises(ValueError, match="Remove its parametrisations"):
        mkldnn_bn.revert(model)
    assert fused_activations(model, images().float())[1] == "relu"
    parametrize.remove_parametrizations(model.get_submodule(part), name)
    assert b"mkldnn_bn" not in pickle.dumps(mkldnn_bn.revert(model))


def test_traceback_shows_the_users_line():
    with pytest.raises(RuntimeError) as raised:
        mkldnn_bn.convert(Block())(torch.randn(2, 7, 4, 4))
    assert "out = self.conv1(x)" in "".join(traceback.format_tb(raised.tb))


def test_missing_or_stale_source_stays_unfused(tmp_path):
    text = (
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return self.bn(x).relu() * 2\n"
    )
    path, namespace = tmp_path / "stale.py", {}
    path.write_text(text)
    stale = load_module(path)
    path.write_text(text.replace("2", "3"))
    exec(text, namespace)
    for model in (stale.Model(), namespace["Model"]()):
        model.bn = nn.BatchNorm2d(3)
        ours, stock = both(model)
        assert_same_step(ours, stock, images())
        assert "cannot be read" in mkldnn_bn.explain(ours, images()).rows[0].reason


def test_graph_module_and_parametrised_layers_compute_the_same():
    model = small_net()
    nn.utils.parametrizations.weight_norm(model[3].conv2)
    for ours, stock in (both(model), both(torch.fx.symbolic_trace(small_net()))):
        assert_same_step(ours, stock, images())
