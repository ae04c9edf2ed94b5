"""Consecutive calls of the kernels share one node, and nothing can tell but the clock."""

import copy
import math
import re
from functools import partial
from itertools import accumulate, chain

import pytest
import torch
from chains import pair, step
from helpers import assert_close
from models import Block
from torch import nn

import mkldnn_bn
from mkldnn_bn import _compat, _runs
from mkldnn_bn._fusion.grouping import Flow, run_ends

pytestmark = pytest.mark.usefixtures("any_size")
SHAPE = (3, 8, 9, 9)


def units(count):
    return nn.Sequential(
        *(
            nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.SiLU())
            for _ in range(count)
        )
    )


def nodes_of(tensor):
    found, todo = [], [tensor.grad_fn]
    while todo:
        if (node := todo.pop()) is not None and node not in found:
            found.append(node)
            todo += [each for each, _ in node.next_functions]
    return [node for node in found if not hasattr(node, "variable")]


def warmed(model):
    """A layer's first call is checked in Python, which ends a run."""
    ours, stock, x = pair(model, SHAPE)
    copy.deepcopy(ours)(x)
    return ours, stock, x


@pytest.mark.parametrize(
    ("make", "lengths"),
    [
        (lambda: units(3), [4]),
        (lambda: units(19), [8, 8, 4]),
        (lambda: nn.Sequential(Block(8, 8), Block(8, 8)), [5]),
        (lambda: nn.Sequential(Block(8, 12)), [5]),
    ],
)
def test_a_run_has_up_to_eight_calls_and_the_bits_of_separate_ones(make, lengths):
    ours, stock, x = warmed(make())
    apart = copy.deepcopy(ours)
    assert [len(node.graph.calls) for node in nodes_of(copy.deepcopy(ours)(x))][::-1] == lengths
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        assert len(nodes_of(copy.deepcopy(ours)(x))) == sum(lengths)
        separate = step(apart, x)
    together, expected = step(ours, x), step(stock, x.double())
    for name in expected:
        assert torch.equal(together[name], separate[name]), name
        assert_close(together[name], expected[name], "float32_block", name)


def test_large_weights_end_a_run_so_that_their_gradients_do_not_pile_up():
    pairs = ((nn.Conv2d(384, 384, 3, padding=1), nn.BatchNorm2d(384)) for _ in range(4))
    ours, _, x = pair(nn.Sequential(*chain.from_iterable(pairs)), (2, 384, 4, 4))
    ours(x)
    assert [len(node.graph.calls) for node in nodes_of(ours(x))][::-1] == [2, 2, 1]


def test_second_derivatives_pass_through_a_run():
    ours, stock, x = warmed(units(3))

    def penalised(model):
        return lambda x: torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)[0]

    actual = step(ours, x, penalised(ours))
    for name, expected in step(stock, x.double(), penalised(stock)).items():
        assert_close(actual[name], expected, "float32_block", name)


class Tapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = units(2), units(2)

    def forward(self, x):
        features = self.body(x)
        return features, self.head(features)


def test_value_that_the_code_gets_ends_a_run():
    """So its loss can go backward after the head's weights have been updated."""
    ours, stock, x = warmed(Tapped())
    for model, x_ in ((ours, x), (stock, x.double())):
        features, output = model(x_)
        features.retain_grad()
        output.square().sum().backward(retain_graph=True)
        model.tapped = features.grad.clone()
        with torch.no_grad():
            model.head[0][0].weight.mul_(2)
        features.square().sum().backward()
    assert_close(ours.tapped, stock.tapped, "float32_block")
    assert_close(ours.body[0][0].weight.grad, stock.body[0][0].weight.grad, "float32_block")


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("changed", ["input", "0.0.weight", "0.1.weight", "1.0.weight"])
def test_later_calls_go_backward_after_what_an_earlier_one_saved_has_changed(changed, create_graph):
    *models, x = warmed(units(4))
    found = []
    for model, input in zip(models, (x, x.double()), strict=True):
        leaves = {"input": input.requires_grad_(), **dict(model.named_parameters())}
        gradient = partial(torch.autograd.grad, model(input).sin().sum(), retain_graph=True)
        leaves[changed].detach().mul_(2)
        for later in ("3.0.weight", "2.0.weight", "3.1.bias"):
            (result,) = gradient(leaves[later], create_graph=create_graph)
            found.append(result)
            if create_graph:
                found += torch.autograd.grad(result.square().sum(), leaves[later], None, True)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                gradient(leaves[changed])
    for actual, expected in zip(found, found[len(found) // 2 :], strict=False):
        assert_close(actual, expected, "float32_block")


@pytest.mark.parametrize("momentum", [0.1, None])
def test_layer_that_comes_twice_in_a_run_counts_both_batches(momentum):
    model = units(3)
    model[1][1] = model[2][1] = model[0][1]
    model[0][1].momentum = momentum
    ours, stock, x = warmed(model)
    actual = step(ours, x)
    for name, expected in step(stock, x.double()).items():
        assert_close(actual[name], expected, "float32_block", name)


def events_of(call):
    """A letter for each kernel, and for each allocation and release of a tensor of `SHAPE`."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    letters = {4 * math.prod(SHAPE): "a", -4 * math.prod(SHAPE): "r"}
    return "".join(
        "k" if event.name().startswith("mkldnn_bn::") else letters.get(event.nbytes(), "")
        for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    )


@pytest.mark.parametrize(
    ("make", "name", "kernels"),
    [
        (lambda: units(4), "0.0.weight", 5),
        (lambda: units(4), "2.0.weight", 3),
        (lambda: units(4), "2.1.bias", 2),
        (lambda: units(4), "3.1.weight", 1),
        (lambda: nn.Sequential(Block(8, 12)), "0.conv2.weight", 2),
    ],
)
def test_backward_runs_only_the_calls_that_lead_to_what_is_asked_for(make, name, kernels):
    def gradient(model, x):
        loss = model(x.requires_grad_()).sin().sum()
        return partial(torch.autograd.grad, loss, model.get_parameter(name))

    ours, stock, x = warmed(make())
    assert_close(*gradient(ours, x)(), *gradient(stock, x.double())(), "float32_block")
    assert events_of(gradient(ours, x)).count("k") == kernels


@pytest.mark.parametrize(
    ("least_room", "expected"),
    [(0, "aakr akrr akrr akrr krr"), (_runs.LEAST_ROOM, "aaaaa kkkkk rrrrrrrrr")],
)
def test_backward_frees_each_calls_tensors_unless_they_are_small(least_room, expected, monkeypatch):
    monkeypatch.setattr(_runs, "LEAST_ROOM", least_room)
    ours, _, x = warmed(units(4))
    # The profiler reports a release only if it saw the allocation.
    with torch.autograd.profiler.profile(profile_memory=True):
        output = ours(x)
    assert events_of(partial(output.backward, torch.ones(SHAPE))) == expected.replace(" ", "")
    with pytest.raises(RuntimeError, match="second time"):
        output.sum().backward()


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: units(19), [39]),
        (lambda: nn.Sequential(*(Block(8, 8) for _ in range(12))), [33, 16]),
    ],
)
def test_forward_queues_all_calls_but_only_eight_residuals(make, expected):
    ours, _, x = warmed(make())
    events = events_of(partial(ours, x)).replace("r", "")
    assert [len(kernels) for kernels in re.findall("k+", events)] == expected


class FrozenResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.norm = nn.BatchNorm2d(8).eval().requires_grad_(False)

    def forward(self, x):
        return torch.relu(self.norm(self.conv(x)) + x)


def test_queue_does_not_keep_what_a_frozen_layer_leaves_unsaved(monkeypatch):
    ours, _, x = warmed(nn.Sequential(*(FrozenResidual() for _ in range(16))))

    def peak():
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            ours(x)
        return max(accumulate(_compat.memory_changes(profile)))

    class Flushing(_runs.Run):
        def end(self):
            self.flush()
            super().end()

    as_shipped = peak()
    monkeypatch.setattr(_runs, "Run", Flushing)
    assert as_shipped == peak()


@pytest.mark.parametrize(
    ("retain_graph", "expected"), [(False, [1, 1, 1, 1, 2, 3, 3, 6, 2]), (True, [1] * 20)]
)
def test_backward_queues_calls_within_half_of_what_it_has_freed(
    retain_graph, expected, monkeypatch
):
    monkeypatch.setattr(_runs, "LEAST_ROOM", 0)
    ours, _, x = warmed(units(19))
    for _ in range(2):  # one pass leaves no room to the next
        loss = ours(x).square().sum()
        events = events_of(partial(loss.backward, retain_graph=retain_graph))
        assert [len(kernels) for kernels in re.findall("k+", events)] == expected


@pytest.mark.parametrize(
    ("reads", "kept", "ends"),
    [
        ([[9], [0], [1]], [2], {2}),
        ([[9], [0], [1]], [1, 2], {1, 2}),
        ([[9], [9], [0, 1]], [2], {2}),
        ([[9], [9], [1]], [0, 2], {0, 2}),
        ([[9], [0], [0]], [1, 2], {0, 1, 2}),
    ],
)
def test_only_the_last_steps_results_leave_a_run(reads, kept, ends):
    assert run_ends([Flow(i, True, each, [i]) for i, each in enumerate(reads)], kept) == ends


def test_inference_mode_makes_no_graph_even_with_gradients_on():
    ours, stock, x = warmed(units(3))
    with torch.inference_mode(), torch.enable_grad():
        assert_close(ours(x), stock(x.double()), "float32_block")


def test_inference_tensor_is_refused_before_any_statistics_change():
    ours, _, x = warmed(units(3))
    with torch.inference_mode():
        x = x.clone()
    with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
        ours(x)
    assert [unit[1].num_batches_tracked for unit in ours] == [0] * 3


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("last", ["norm", "convolution", "blocked"])
def test_gradient_may_be_a_view_of_zeros_that_have_no_memory(last, memory_format, dim, any_size):
    """`sgn` makes them. The view's address is its offset, and so is not null."""
    layers = [nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 1)]
    model = mkldnn_bn.convert(nn.Sequential(*layers[: 4 if last == "convolution" else 2]))
    x = torch.randn(2, 16, 8, 8).contiguous(memory_format=memory_format).requires_grad_()
    y = model(x)
    if last == "blocked":
        y = mkldnn_bn.to_dense(mkldnn_bn.to_blocked(y), memory_format)
    loss = torch.cat([x.detach(), y], dim).sgn().sum()
    assert not any(each.any() for each in torch.autograd.grad(loss, [x, *model.parameters()]))


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("path", ["", "0", "0.1", "1"])
def test_hook_on_a_modules_last_node_finds_its_gradients_where_stock_has_them(path):
    def hook(module, of_inputs, of_outputs):
        is_norm = isinstance(module, nn.BatchNorm2d)
        seen.append([of_outputs[0], *(of_inputs if is_norm else ())])
        return (2 * of_inputs[0], *of_inputs[1:]) if is_norm else None

    *models, x = warmed(nn.Sequential(units(2), Block(8, 8)))
    seen, results = [], []
    for model, input in zip(models, (x, x.double()), strict=True):
        model.get_submodule(path).register_backward_hook(hook)
        results.append(step(model, input))
    for actual, expected in zip(*seen, strict=True):
        assert_close(actual, expected, "simd")
    assert_close(results[0]["input"], results[1]["input"], "simd")


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_gradient_of_an_input_that_is_also_the_residual_lies_as_in_stock(layout, create_graph):
    class Added(nn.Sequential):
        def forward(self, x):
            return self[0](x) + x

    *models, x = pair(Added(nn.BatchNorm2d(8)), SHAPE, layout)
    other = torch.channels_last if layout == "contiguous" else torch.contiguous_format
    dy, strides = torch.randn(SHAPE).contiguous(memory_format=other), []
    for model in models:
        output = model.float()(x.requires_grad_())
        (dx,) = torch.autograd.grad(output, x, dy, create_graph=create_graph)
        strides.append(dx.stride())
    assert strides[0] == strides[1]
