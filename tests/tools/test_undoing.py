"""`explain` and `compare` run the user's own model and inputs, and must leave no trace on them."""

import random
import threading
import weakref
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from processes import run_forked
from torch import nn
from torch.fx.immutable_collections import immutable_list
from torch.utils.data import DataLoader, TensorDataset

import mkldnn_bn

X = torch.linspace(-1, 2, 96).view(2, 3, 4, 4).sin()
TOOLS = {
    "explain": mkldnn_bn.explain,
    "compare": lambda *arguments: mkldnn_bn.compare(*arguments, seconds=0),
}


class Stateful(nn.Module):
    """`change(self)` runs in each forward, and may return a factor."""

    def __init__(self, change=lambda _: None, **attributes):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)
        vars(self).update(attributes, change=change)

    def forward(self, x):
        factor = self.change(self)
        return self.norm(self.conv(x)) * (1 if factor is None else factor)


def assert_leaves_no_trace(make, tool="explain"):
    def two_steps(use):
        torch.manual_seed(0)
        use(model := make())
        found = []
        for _ in range(2):
            found.append(output := model(X.clone().requires_grad_()))
            output.sin().sum().backward()
        return found, [each.grad for each in model.parameters()], model.state_dict()

    untouched = two_steps(lambda _: None)
    found = two_steps(lambda model: TOOLS[tool](model, X.clone().requires_grad_()))
    torch.testing.assert_close(found, untouched, rtol=0, atol=0)


def halve_gradient(parameter):
    parameter.grad /= 2


# What a model may do to a layer in its first forward.
SET_UPS = {
    "hook": lambda norm: norm.register_forward_hook(lambda _, x, y: 2 * y),
    "pre-hook": lambda norm: norm.register_forward_pre_hook(
        lambda _, x, named: ((x[0].sin(),), named), with_kwargs=True
    ),
    "backward hook": lambda norm: norm.register_full_backward_pre_hook(lambda _, dy: (2 * dy[0],)),
    "parameter's hook": lambda norm: norm.weight.register_hook(lambda gradient: 2 * gradient),
    "late hook": lambda norm: norm.weight.register_post_accumulate_grad_hook(halve_gradient),
    "freezing": lambda norm: norm.bias.requires_grad_(not norm.bias.requires_grad),
}


@pytest.mark.parametrize("flag_on", ["module", "helper", "parameter"])
@pytest.mark.parametrize("set_up", SET_UPS)
def test_set_up_in_the_first_forward(set_up, flag_on):
    def once(model):
        owner = {"module": model, "helper": model.helper, "parameter": model.conv.bias}[flag_on]
        if not hasattr(owner, "is_ready"):
            owner.is_ready = True
            SET_UPS[set_up](model.norm)

    assert_leaves_no_trace(lambda: Stateful(once, helper=SimpleNamespace()))


def test_hook_that_removes_itself_is_still_to_come():
    def make():
        model = Stateful()
        handle = model.register_forward_hook(lambda _, x, y: handle.remove() or 2 * y)
        return model

    assert_leaves_no_trace(make)


class WithoutUpdate(OrderedDict):
    """Like transformers' outputs."""

    update = None


# A state, and how a forward draws a factor from it.
STATES = {
    "named tuple": (lambda: namedtuple("State", "t")(torch.ones(1)), lambda s: s.t.add_(1).item()),
    "dict": (lambda: WithoutUpdate(t=torch.ones(1)), lambda s: s["t"].add_(1).item()),
    "set": (set, lambda s: s.add(len(s)) or len(s)),
    "immutable list": (lambda: immutable_list([[]]), lambda s: s[0].append(0) or len(s[0])),
    "numpy's generator": (lambda: np.random.default_rng(0), lambda s: s.random()),
    "Python's generator": (lambda: random.Random(0), lambda s: s.random()),
    "unregistered module": (
        lambda: [nn.BatchNorm2d(3)],
        lambda s: s[0](X).mean().item() + s[0].num_batches_tracked.item(),
    ),
    "leaf": (
        lambda: torch.ones((), requires_grad=True),
        lambda s: torch.enable_grad()(lambda: torch.autograd.grad(s.exp(), s)[0])(),
    ),
}


@pytest.mark.parametrize("name", STATES)
def test_state_in_an_attribute(name):
    make, draw = STATES[name]
    assert_leaves_no_trace(lambda: Stateful(lambda model: draw(model.state), state=make()))


def test_list_that_a_hook_fills_through_its_closure():
    def make():
        model = Stateful(
            lambda model: model.conv(X).sum() * 0 + model.seen.pop(), seen=(seen := [])
        )
        model.conv.register_forward_hook(lambda *_: seen.append(len(seen) + 1))
        return model

    assert_leaves_no_trace(make)


def test_weak_reference_to_a_parent():
    def make():
        model = Stateful()
        vars(model.norm)["parent"] = weakref.proxy(model)
        return model

    assert_leaves_no_trace(make)


def test_object_that_other_threads_may_use_is_left_to_them():
    event = threading.Event()
    mkldnn_bn.explain(Stateful(lambda model: model.event.set(), event=event), X)
    assert event.is_set()


@pytest.mark.parametrize("workers", [0, 1])
def test_data_loaders_iterator_goes_on(workers):
    loader = DataLoader(range(99), None, num_workers=workers, timeout=20 * workers)
    taken = []
    model = Stateful(lambda model: taken.append(next(model.batches)), batches=iter(loader))
    mkldnn_bn.explain(model, X)
    assert next(model.batches) == len(taken) > 0


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


class Slotted:
    __slots__ = ()

    def __getattr__(self, name):
        raise KeyError(name)


def test_values_that_forward_never_touches_are_neither_copied_nor_in_the_way():
    data, seen = TensorDataset(X), []
    odd = [Pair(X, X), Slotted(), weakref.proxy(nn.ReLU()), np.array([threading.Lock()])]
    model = Stateful(lambda model: seen.append(model.data.tensors[0]), data=data, odd=odd)
    model.chain = nn.ModuleList(nn.Identity() for _ in range(400))
    for module, successor in pairwise(model.chain):
        module.successors = [successor]
    mkldnn_bn.explain(model, X)
    assert {id(each) for each in seen} == {id(X)}


def test_gradient_that_no_longer_fits_its_parameter_is_kept():
    model = Stateful()
    model.unused = nn.Parameter(torch.ones(2))
    model.unused.grad = gradient = torch.ones(2)
    model.unused.data = torch.ones(3)
    mkldnn_bn.explain(model, X)
    assert model.unused.grad is gradient


@pytest.mark.parametrize("tool", TOOLS)
def test_backward_inside_forward(tool):
    @torch.enable_grad()
    def attack(model):
        model.conv.zero_grad()
        model.norm(X).sin().sum().backward()

    def make():
        model = Stateful(attack)
        model(X).sin().sum().backward()
        return model

    assert_leaves_no_trace(make, tool)


@pytest.mark.parametrize("tool", TOOLS)
def test_weight_that_changes_when_it_is_read(tool):
    def make():
        model = Stateful()
        nn.utils.parametrizations.spectral_norm(model.conv)
        nn.utils.parametrize.register_parametrization(model.conv, "weight", nn.Dropout(0.1))
        return model

    assert_leaves_no_trace(make, tool)


@dataclass
class Cache:
    layers: list


class Consuming(Stateful):
    def forward(self, batch, cache):
        batch["x"] = batch["x"] / 2
        cache.layers[0].keys.append(batch["x"])
        return super().forward(sum(cache.layers[0].keys))


@pytest.mark.parametrize("tool", TOOLS)
def test_objects_among_the_inputs(tool):
    batch, cache = UserDict(x=X.clone()), Cache([SimpleNamespace(keys=[])])
    rows = TOOLS[tool](Consuming(), batch, cache)
    assert torch.equal(batch["x"], X)
    assert cache.layers[0].keys == []
    assert not any(getattr(row, "problem", "") for row in rows)


class Guided(Stateful):
    def forward(self, array, generator, teacher):
        x = torch.from_numpy(array).div_(2) + torch.rand(X.shape, generator=generator)
        return teacher(super().forward(x))


@pytest.mark.parametrize("tool", TOOLS)
def test_array_generator_and_module_among_the_inputs(tool):
    array, generator, teacher = X.numpy().copy(), torch.Generator(), Stateful()
    rows = TOOLS[tool](Guided(), array, generator, teacher)
    assert np.array_equal(array, X.numpy())
    assert torch.equal(generator.get_state(), torch.Generator().get_state())
    assert (teacher.norm.num_batches_tracked, teacher.conv.weight.grad) == (0, None)
    assert not any(getattr(row, "problem", "") for row in rows)


def test_lazy_module_among_the_inputs_is_left_to_set_itself_up():
    teacher = nn.LazyConv2d(2, 1)
    assert len(mkldnn_bn.explain(Guided(), X.numpy(), torch.Generator(), teacher)) == 1
    assert teacher.weight.shape == (2, 3, 1, 1)


def test_sharded_model_is_refused_and_still_trains():
    code = """
        import os, pytest, torch, mkldnn_bn
        from torch.distributed import HashStore, init_process_group
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
        model, x = torch.nn.Sequential(torch.nn.Linear(4, 4)), torch.ones(2, 4)
        fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
        for tool in (mkldnn_bn.explain, mkldnn_bn.compare):
            with pytest.raises(ValueError, match="before sharding"):
                tool(model, x)
        model(x).sum().backward()
        print(model[0].bias.grad.to_local().tolist())
    """
    assert run_forked(code).stdout.splitlines()[-1] == "[2.0, 2.0, 2.0, 2.0]"
