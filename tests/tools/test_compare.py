"""`compare`, and `bench --model`. Nothing here depends on how long anything takes."""

import dataclasses
import json
import os
import random

import pytest
import torch
import torch.nn.utils.prune
from helpers import assert_state_is, state_of
from models import small_net
from torch import nn

import mkldnn_bn
from mkldnn_bn import process
from mkldnn_bn._core.settings import recording
from mkldnn_bn.bench.comparison import Comparison, Row
from mkldnn_bn.bench.timing import Timing

NAMES = ["stock", "enable()", "+ convert", "+ channels-last", "+ save_memory"]
NAMES += ["stock, channels-last", "enable(), channels-last"]
OPTIONS = ("", ", save_memory=True")


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    others: dict


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(small_net(), nn.Dropout(0.2))

    def forward(self, images, *, scale):
        y = self.body(images.mul_(scale + random.random()))
        return Output(y.mean(1), {"maps": (y, None), "index": y.argmax(), "name": "y"})


@pytest.mark.parametrize("enabled", [False, True])
def test_every_variant_is_timed_and_nothing_changes(enabled, capsys):
    model, x = Nested(), torch.randn(4, 3, 16, 16)
    if enabled:
        mkldnn_bn.enable(), mkldnn_bn.convert(model)
    model(x.clone(), scale=1).logits.sum().backward()
    state, original, gradients = (
        state_of(model),
        x.clone(),
        [p.grad.clone() for p in model.parameters()],
    )
    types, seeds = list(map(type, model.modules())), (torch.get_rng_state(), random.getstate())

    report = mkldnn_bn.compare(model, x, scale=2, seconds=0)
    assert [(row.name, row.problem) for row in report] == [(name, "") for name in NAMES]
    assert all(row.timing.samples >= 3 and row.peak_bytes > x.nbytes for row in report)
    assert 0 < max(row.gradient_difference for row in report) < 1e-4
    assert "allocator: default" in str(report) or "LD_PRELOAD" in str(report)
    assert "checking + convert" in capsys.readouterr().err

    assert_state_is(model, state)
    assert torch.equal(x, original)
    assert all(
        torch.equal(p.grad, old) for p, old in zip(model.parameters(), gradients, strict=True)
    )
    assert (list(map(type, model.modules())), process.is_enabled()) == (types, enabled)
    assert torch.equal(torch.get_rng_state(), seeds[0])
    assert random.getstate() == seeds[1]


def test_it_follows_autocast_and_the_mode():
    seen = set()
    model = small_net().eval()
    model[0].register_forward_hook(lambda module, _, y: seen.add((module.training, y.dtype)))
    with torch.autocast("cpu"), torch.no_grad():
        report = mkldnn_bn.compare(model, torch.randn(4, 3, 8, 8), seconds=0)
    assert seen == {(False, torch.bfloat16)}
    assert [row.problem for row in report] == [""] * 7


def test_variant_that_fails_or_disagrees_is_a_row_with_its_reason():
    class Model(nn.Sequential):
        def forward(self, x):
            return super().forward(x).view(len(x), -1) * (1 + process.is_enabled())

    report = mkldnn_bn.compare(Model(small_net()), torch.randn(4, 3, 8, 8), seconds=0)
    problems = {row.name: row.problem for row in report}
    for name in (each for each in NAMES if "channels-last" in each):
        assert "failed with RuntimeError: view size" in problems.pop(name)
    assert [name for name in problems if "disagrees" in problems[name]] == list(problems)[1:]
    assert report.best().name == "stock"
    assert "view size" in str(report)


def test_model_that_cannot_run_has_no_verdict():
    assert "stock did not run" in str(mkldnn_bn.compare(small_net(), torch.randn(4, 5), seconds=0))
    with pytest.raises(ValueError, match="seconds"):
        mkldnn_bn.compare(small_net(), seconds=-1)


class Calling(nn.Module):
    def __init__(self, call):
        super().__init__()
        layers = nn.Conv2d(3, 3, 1), mkldnn_bn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 3, 1)
        self.layers, self.call = nn.Sequential(*layers), call

    def forward(self, x):
        return self.call(self.layers, x)


def input_gradient(layers, x):
    """It depends on the norm's bias only through ReLU's kink."""
    return torch.autograd.grad(layers(x.requires_grad_()).sum(), x, create_graph=True)[0]


@pytest.mark.parametrize(
    "call",
    [
        lambda layers, x: layers[1](x, residual=x),
        lambda layers, x: layers[1](x, mask=x[:, 0] > 0),
        input_gradient,
        lambda layers, x: layers[1](input_gradient(layers, x), residual=x),
    ],
)
def test_every_variant_agrees_however_the_model_calls_a_layer(call):
    report = mkldnn_bn.compare(Calling(call), torch.randn(4, 3, 8, 8), seconds=0)
    assert [(row.name, row.problem) for row in report] == [(name, "") for name in NAMES]


def test_model_that_refuses_winograd_is_timed_and_advised_so(alone):
    model = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16))
    mkldnn_bn.convert(model, winograd=False)
    with recording() as records:
        report = mkldnn_bn.compare(model, torch.randn(4, 16, 12, 12), seconds=0)
    assert {each.engine for each in records if each.is_convolution} == {"direct"}
    assert all("winograd=False" in "".join(row.lines) for row in report if "stock" not in row.name)


def test_model_without_batch_norm_is_told_so():
    report = mkldnn_bn.compare(nn.Linear(4, 4), torch.randn(2, 4), seconds=0)
    assert "nothing to fuse" in report.verdict


@pytest.mark.parametrize(
    ("times", "spread", "words"),
    [
        ([1, 0.5, 0.3], 0.05, "3.33x as fast as stock's with:\n\n    import mkldnn_bn\n    third"),
        (
            [1, 0.5, 0.49],
            0.05,
            "2.00x as fast as stock's with:\n\n    import mkldnn_bn\n    second",
        ),
        ([1, 0.9, 0.85], 0.3, "No variant is faster than stock by more than the noise"),
        ([1, 1.2, 1.1], 0.0, "No variant is faster"),
    ],
)
def test_verdict_takes_the_simplest_of_the_fastest(times, spread, words):
    names = ("first", "second", "third")
    rows = [
        Row(name, [name], Timing(time, spread, 5)) for name, time in zip(names, times, strict=True)
    ]
    verdict = Comparison({}, rows, 1).verdict
    assert words in verdict
    assert ("'third' was faster, but by no more than the noise" in verdict) == (times[2] == 0.49)


def test_command_stores_loads_and_draws(command, tmp_path):
    results, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    options = (
        f"--model models:small_net --input 4x3x8x8 --seconds 0 --json {results} --chart {chart}"
    )
    output = command("bench", *options.split(), "--dtypes", "bfloat16", "--mode", "frozen")
    assert [row["name"] for row in json.loads(results.read_text())["rows"]] == NAMES
    assert "peak tensor memory" in chart.read_text()
    assert command("bench", "--load", results) == output


def test_command_compares_on_each_thread_count(command, tmp_path):
    results, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    options = "--model models:small_net --input 4x3x8x8 --seconds 0 --threads 1,3 2"
    output = command("bench", *options.split(), "--json", results, "--chart", chart)
    stored = json.loads(results.read_text())
    assert stored["format_version"] == 3
    assert [each["environment"]["threads"] for each in stored["comparisons"]] == ["1", "3", "2"]
    table = output.rpartition("| threads")[2].splitlines()[2:5]
    assert [line.split()[1] for line in table] == ["1", "3", "2"]
    assert "steps per second" in chart.read_text()
    assert command("bench", "--load", results) == output


def wrapped():
    model = small_net()
    model.forward = lambda x, forward=model.forward: forward(x)
    return model


def normed():
    model = small_net()
    torch.nn.utils.prune.l1_unstructured(model[0], "weight", 0.3)
    return model


class Distribution(nn.Sequential):
    def forward(self, x):
        return torch.distributions.Normal(super().forward(x), 1.0)


UNUSUAL = {
    "closure": (wrapped, "calls the original"),
    "scripted": (lambda: torch.jit.script(small_net()), ""),
    "pruned": (normed, ""),
    "distribution": (lambda: Distribution(small_net()), ""),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_model_is_compared_or_refused_and_left_alone(name):
    build, problem = UNUSUAL[name]
    model, x = build(), torch.randn(4, 3, 8, 8)
    state = state_of(model)
    with torch.inference_mode():
        first, *others = mkldnn_bn.compare(model, x, seconds=0)
    assert problem in first.problem
    assert problem or 0 < others[0].gradient_difference < 1e-4
    assert_state_is(model, state)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_variant_that_crashes_is_a_row_with_its_reason():
    class Model(nn.Sequential):
        def forward(self, x):
            if not x.is_contiguous():
                os.abort()
            return super().forward(x)

    report = mkldnn_bn.compare(Model(small_net()), torch.randn(4, 3, 8, 8), seconds=0)
    assert [bool(row.timing) for row in report] == ["channels-last" not in name for name in NAMES]
    assert "+ channels-last: it crashed with SIGABRT" in str(report)


def test_neither_tool_advises_a_layout_in_which_torch_crashes():
    model = nn.Sequential(nn.Conv2d(3, 48, 1, 2), nn.BatchNorm2d(48))
    x = torch.randn(8, 3, 64, 64)
    report = mkldnn_bn.compare(model, x, seconds=0)
    assert "not tried: torch can crash" in report.rows[3].problem
    assert "memory_format" not in "".join(line for row in report for line in row.lines)
    assert "memory_format" not in str(mkldnn_bn.explain(model, x))


def test_float64_settles_a_disagreement(tmp_path):
    """Stock's float32 variance overflows."""
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1))
    report = mkldnn_bn.compare(model, torch.randn(4, 3, 8, 8) * 1e19, seconds=0)
    ours = [row for row in report if not row.name.startswith("stock")]
    assert [row.problem for row in ours] == [""] * 5
    assert all("where stock is off by" in row.note for row in ours)
    report.save(tmp_path / "report.json")
    assert str(Comparison.load(tmp_path / "report.json")) == str(report)


def test_instance_norm_of_one_image_in_channels_last_is_not_warned_against():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8), nn.Conv2d(8, 8, 3))
    x = torch.randn(1, 3, 16, 16).contiguous(memory_format=torch.channels_last)
    report = mkldnn_bn.compare(model.to(memory_format=torch.channels_last), x, seconds=0)
    assert [row.problem for row in report] == [""] * 7
    assert [row.name for row in report][3:] == [
        "+ NCHW",
        "+ save_memory",
        "stock, NCHW",
        "enable(), NCHW",
    ]


@pytest.mark.parametrize(("last", "line"), [(60, "convert(model)"), (40, "save_memory=True)")])
def test_saving_of_memory_is_credited_to_the_line_that_makes_it(last, line):
    lines = [[], ["enable()"], *(["enable()", f"convert(model{option})"] for option in OPTIONS)]
    variants = zip(lines, (2, 1, 1, 1), (100, 100, 60, last), strict=True)
    rows = [Row("", each, Timing(seconds, 0, 3), peak) for each, seconds, peak in variants]
    assert f"{line} takes {100 - last}% off" in Comparison({}, rows, 1).verdict


def rows_of(*variants):
    return [Row("", lines, Timing(seconds, 0, 3), peak) for lines, seconds, peak in variants]


LAST = "model.to(memory_format=torch.channels_last)"


def test_verdict_may_be_to_do_without_this_package():
    rows = rows_of(
        ([], 2, 9), (["enable()"], 1.5, 9), (["enable()", LAST], 0.99, 9), ([LAST], 1, 9)
    )
    verdict = Comparison({}, rows, 1).verdict
    assert verdict.endswith(f"2.00x as fast as stock's with:\n\n    {LAST}")
    assert "needs nothing of this package" in verdict


def test_verdict_does_not_advise_a_line_that_it_already_has():
    converted = ["enable()", "convert(model)"]
    rows = rows_of(([], 3, 100), (converted, 2, 50), (["enable()", LAST, converted[1]], 1, 100))
    assert Comparison({}, rows, 1).verdict.count("convert(model)") == 1


def test_results_that_are_not_finite_do_not_count_as_agreement():
    model = small_net()
    model[0].weight.data[0, 0, 0, 0] = torch.nan
    text = str(mkldnn_bn.compare(model, torch.randn(4, 3, 8, 8), seconds=0))
    assert "stock: its outputs or gradients are not finite" in text
    assert "All variants agree" not in text


class Mistaken(nn.Module):
    def forward(self, x):
        return x.tanh()


class WrongWhenEnabled(nn.Module):
    def __init__(self, direction):
        super().__init__()
        self.weight, self.direction = nn.Parameter(torch.ones(())), direction

    def forward(self, x):
        y = x * self.weight
        change = y if self.direction == "forward" else y - y.detach()
        return y + change.sin() * process.is_enabled()


@pytest.mark.parametrize("fault", ["fused", "forward", "backward"])
def test_it_names_the_first_layer_that_disagrees(fault):
    def unit(last):
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), last)

    mkldnn_bn.register_activation(Mistaken, "silu")
    wrong = Mistaken() if fault == "fused" else WrongWhenEnabled(fault)
    model = nn.Sequential(unit(nn.ReLU()), unit(wrong), unit(nn.SiLU()), nn.Linear(8, 2))
    report = mkldnn_bn.compare(model, torch.randn(16, 8), seconds=0)
    assert bool(report.rows[1].problem) == (fault != "fused")
    assert report.rows[2].problem.endswith(f"differs is '1.2', a {type(wrong).__name__}")


def test_the_users_loss_starts_backward():
    def loss_of(output):
        output.register_hook(lambda gradient: seen.append(gradient.unique().tolist()))
        return 3 * output.sum()

    seen = []
    report = mkldnn_bn.compare(nn.Linear(4, 4), torch.randn(2, 4), seconds=0, loss_of=loss_of)
    assert all(row.timing and not row.problem for row in report)
    assert len(seen) > len(report.rows)
    assert all(each == [3] for each in seen)


def test_model_keeps_its_own_keyword_of_that_name():
    class Model(nn.Linear):
        def forward(self, x, loss_of):
            return loss_of(super().forward(x))

    report = mkldnn_bn.compare(Model(4, 4), torch.randn(2, 4), seconds=0, loss_of=torch.sin)
    assert all(row.timing and not row.problem for row in report)


def test_loss_that_needs_a_target_is_refused_with_the_way_out():
    with pytest.raises(TypeError, match="lambda output"):
        mkldnn_bn.compare(nn.Linear(4, 4), torch.randn(2, 4), loss_of=nn.CrossEntropyLoss())
