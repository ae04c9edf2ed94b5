"""`explain` changes nothing, and says only what is true of the model."""

from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from models import Block
from torch import nn

import mkldnn_bn
from mkldnn_bn._compat import profiling
from mkldnn_bn._stages import routing


def explained(model, shape=(4, 3, 6, 6), memory_format=torch.contiguous_format):
    model = mkldnn_bn.convert(model.to(memory_format=memory_format))
    return mkldnn_bn.explain(model, torch.randn(shape).to(memory_format=memory_format))


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.steps, self.array, self.recent = torch.zeros(()), numpy.zeros(1), deque()
        self.log, self.sizes = {"totals": [self.steps], "means": []}, set()

    def forward(self, x):
        self.steps += 1
        self.array += 1
        assert self.log["totals"][0] == 1
        self.log["means"].append(x.mean()), self.recent.append(x), self.sizes.add(len(x))
        return super().forward(x)


def test_plain_attributes_stay_as_they_were():
    model = Counting()
    steps, log = model.steps, model.log
    explained(model)
    assert (model.steps, model.array[0], model.recent, model.sizes) == (0, 0, deque(), set())
    assert model.steps is steps is log["totals"][0]
    assert model.log is log
    assert not log["means"]


def test_converted_model_of_instance_norms_is_not_told_to_convert():
    text = str(explained(nn.Sequential(nn.Conv2d(3, 4, 1), nn.InstanceNorm2d(4), nn.ReLU())))
    assert "batch-norm" not in text
    assert "convert(model)" not in text


@pytest.mark.parametrize(
    ("memory_format", "advised"), [(torch.contiguous_format, True), (torch.channels_last, False)]
)
def test_channels_last_is_advised_only_where_it_is_not_used(memory_format, advised):
    model = nn.Sequential(Block(), nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(4))
    assert ("channels-last" in str(explained(model, memory_format=memory_format))) == advised


class Parts(Block):
    def forward(self, x):
        return torch.cat([self.bn1(part) for part in self.conv1(x).chunk(2)])


def test_output_that_goes_to_a_list():
    assert "goes to a list" in explained(Parts()).rows[0].reason


class Sum(Block):
    def forward(self, x):
        return self.term(x) + self.bn1(self.conv1(x))


@pytest.mark.parametrize(
    ("term", "word"),
    [
        (lambda x: torch.ones(4, 1, 1), "shape"),
        (lambda x: torch.ones(4, 4, 6, 6).double(), "dtype"),
        (lambda x: torch.ones(4, 6, 6, 4).movedim(3, 1), "layout"),
    ],
)
def test_add_that_does_not_fit_names_the_difference(term, word):
    model = Sum()
    model.term = term
    assert f"has another {word};" in explained(model).rows[0].reason


def stem_and_block():
    stem, block = nn.Conv2d(3, 16, 5, 2, 1, padding_mode="reflect"), nn.Conv2d(16, 16, 3)
    return nn.Sequential(stem, nn.BatchNorm2d(16), nn.ReLU(), block)


def test_time_shares_name_who_runs_each_kind_of_op():
    model, x = stem_and_block(), torch.randn(4, 3, 40, 40)
    before = mkldnn_bn.explain(model, x).time_shares
    report = mkldnn_bn.explain(mkldnn_bn.convert(model), x)
    assert before["torch's norms"] > 0
    assert not any(kind.startswith("our") for kind in before)
    after = report.time_shares
    assert min(after["torch's convolutions"], after["our Winograd convolutions"]) > 0
    assert "torch's norms" not in after
    assert sum(after.values()) == pytest.approx(1)
    assert list(after.values()) == sorted(after.values(), reverse=True)
    assert next(iter(after)) in str(report)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_time_shares_take_backward_only_with_gradients():
    model, x, seen = stem_and_block(), torch.randn(4, 3, 40, 40), []
    model[0].weight.register_hook(lambda _: seen.append(1))
    with torch.no_grad():
        assert mkldnn_bn.explain(model, x).time_shares
    assert not seen
    mkldnn_bn.explain(model, x)
    assert seen


def test_time_shares_are_left_out_where_they_cannot_be_measured():
    model, x = stem_and_block(), torch.randn(4, 3, 40, 40)
    with torch.profiler.profile():
        assert mkldnn_bn.explain(model, x).time_shares == {}
    model[0].weight.register_hook(lambda _: 1 / 0)
    assert mkldnn_bn.explain(model, x).time_shares == {}


@pytest.mark.parametrize(
    ("conv", "shape", "memory_format"),
    [
        (nn.Conv2d(3, 8, 1, 2), (4, 3, 40, 40), torch.channels_last),
        (nn.Conv2d(16, 16, (31, 3), 2, (15, 1)), (2, 16, 31, 20), torch.contiguous_format),
        (nn.Conv2d(16, 16, (11, 3), padding="same"), (2, 16, 8, 20), torch.contiguous_format),
        (nn.Conv3d(16, 16, (7, 3, 3), 2, (3, 1, 1)), (2, 16, 5, 8, 8), torch.contiguous_format),
    ],
)
def test_no_backward_runs_on_torch_where_that_can_crash(conv, shape, memory_format):
    x = torch.randn(shape).contiguous(memory_format=memory_format)
    report = mkldnn_bn.explain(conv, x)
    assert report.time_shares == {}
    assert "torch can crash or be wrong on it" in report.convolutions[0].reason
    with torch.no_grad():
        assert mkldnn_bn.explain(conv, x).time_shares
    with mkldnn_bn.enable():
        assert mkldnn_bn.explain(conv, x).our_share > 0


def on_another_thread(conv, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(conv, x).result()


@pytest.mark.parametrize(
    "use",
    [
        lambda conv, x: conv(x.contiguous()) + conv(x),
        lambda conv, x: torch.conv2d(x, conv.weight, stride=2),
        lambda conv, x: torch.conv2d(x[:, :, :8], conv.weight.repeat(1, 1, 11, 3), padding=(5, 1)),
        lambda conv, x: torch.conv2d(x[:, :, :8], conv.weight.repeat(1, 1, 33, 33), padding=16),
        lambda conv, x: conv(x) if torch.is_grad_enabled() else x,
        on_another_thread,
    ],
    ids=["second call", "function", "tall", "too large for us", "only with gradients", "thread"],
)
def test_no_backward_runs_on_torch_where_any_call_can_crash(use):
    x = torch.randn(4, 3, 40, 40).contiguous(memory_format=torch.channels_last)
    assert mkldnn_bn.explain(UsesConvolution(use), x).time_shares == {}


def test_backward_reaches_an_input_that_requires_a_gradient():
    """Without it, torch's channels-last group norm crashes before 2.14."""
    x = torch.randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert mkldnn_bn.explain(nn.GroupNorm(2, 4), x).time_shares
    assert x.grad is None


def test_backward_is_timed_where_no_call_can_crash():
    """The input comes in channels-last, where this weight could crash torch."""
    x = torch.randn(4, 3, 40, 40).contiguous(memory_format=torch.channels_last)
    assert mkldnn_bn.explain(UsesConvolution(lambda conv, x: conv(x.contiguous())), x).time_shares


class UsesConvolution(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.conv, self.use = nn.Conv2d(3, 8, 1, 2), use

    def forward(self, x):
        return self.use(self.conv, x)


def wide_net():
    convolutions = (nn.Conv2d(32, 32, 3), nn.ConvTranspose2d(32, 32, 4, 2))
    return nn.Sequential(
        *(m for conv in convolutions for m in (conv, nn.BatchNorm2d(32), nn.ReLU()))
    )


WIDE = (8, 32, 32, 32)


def test_every_convolution_has_a_row_with_its_time():
    report = explained(wide_net(), WIDE)
    assert [(row.name, row.route) for row in report.convolutions] == [
        ("0", "fused"),
        ("3", "fused"),
    ]
    ours = sum(share for kind, share in report.time_shares.items() if "convolutions" in kind)
    assert all(row.share > 0 for row in report.convolutions)
    assert sum(row.share for row in report.convolutions) >= ours * 0.99
    assert str(report).startswith(f"{report.our_share:.0%} of the step's time runs on our kernels")


def test_hooked_convolutions_are_torchs_until_enable_runs_them():
    model = wide_net()
    for conv in model[::3]:
        conv.register_forward_hook(lambda *_: None)
    before = explained(model, WIDE)
    assert [row.route for row in before.convolutions] == ["torch"] * 2
    assert all(row.reason.endswith("enable() would run it") for row in before.convolutions)
    assert sum(row.share for row in before.convolutions) == pytest.approx(
        before.time_shares["torch's convolutions"], abs=0.05
    )
    assert before.enabled_share == 0
    with mkldnn_bn.enable():
        after = explained(model, WIDE)
    assert [(row.route, row.engine) for row in after.convolutions] == [("enable", "winograd")] * 2
    assert 0 < after.enabled_share <= after.our_share
    assert "through enable(): winograd" in str(after)


def test_printed_report_fits_one_screen_for_any_model():
    def unit(index):
        odd = type(f"VeryLongNameOfAnActivation{index}" * 3, (nn.Tanh,), {})
        conv = type(f"Convolution{index}", (nn.Conv2d,), {})
        return nn.Sequential(
            OrderedDict({"long_name" * 9: conv(3, 3, 1), "norm": nn.BatchNorm2d(3), "odd": odd()})
        )

    model = nn.Sequential(*map(unit, range(40)), nn.InstanceNorm2d(3))
    for report in (mkldnn_bn.explain(model, torch.randn(4, 3, 6, 6)), explained(model)):
        lines = str(report).splitlines()
        assert len(lines) <= 40
        assert max(map(len, lines)) <= 100
        assert len(report) == len(report.convolutions) + 1 == 41


class Tagged(torch.Tensor):
    pass


def test_tensor_subclass_and_global_hook_are_named_as_the_reason():
    model, x = mkldnn_bn.convert(Block()), torch.randn(4, 3, 6, 6)
    assert "its input is a Tagged" in mkldnn_bn.explain(model, x.as_subclass(Tagged)).rows[0].reason
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert "global hook" in mkldnn_bn.explain(model, x).rows[0].reason
    assert mkldnn_bn.explain(model, x).rows[0].activation == "relu"


def test_removing_a_hook_is_enough():
    model, x = mkldnn_bn.convert(Block()), torch.randn(4, 3, 6, 6)
    with model.bn1.register_forward_hook(lambda *_: None):
        assert mkldnn_bn.explain(model, x).rows[0].reason.endswith("; remove it")
    assert mkldnn_bn.explain(model, x).rows[0].activation == "relu"


def test_torchs_own_class_is_not_sent_to_register_activation():
    assert "register" not in explained(nn.Sequential(nn.BatchNorm2d(3), nn.Tanh())).rows[0].reason


def test_generator_in_an_attribute_is_not_advanced():
    class Noisy(Block):
        def forward(self, x):
            return super().forward(x + torch.randn(x.shape, generator=self.generator))

    model = Noisy()
    model.generator = torch.Generator()
    before = model.generator.get_state()
    explained(model)
    assert torch.equal(model.generator.get_state(), before)


def test_report_shows_a_functional_convolution_and_what_stopped_a_partly_fused_layer():
    class Functional(nn.Module):
        def __init__(self):
            super().__init__()
            self.unit, self.weight = wide_net()[:2], nn.Parameter(torch.randn(256, 32, 3, 3))

        def forward(self, x):
            return torch.conv2d(self.unit(x).tanh(), self.weight)

    text = " ".join(str(explained(Functional(), WIDE)).split())
    assert "calls outside a convolution module" in text
    assert "Fused: winograd before. No more, since its output goes to `.tanh`" in text


@pytest.mark.usefixtures("alone")
def test_convolutions_that_are_ours_take_no_time_as_torchs():
    model, x = nn.Sequential(*(nn.Conv1d(32, 32, 9) for _ in range(2))), torch.randn(2, 32, 300)
    with mkldnn_bn.enable():
        report = mkldnn_bn.explain(model, x.requires_grad_())
    assert [row.route for row in report.convolutions] == ["enable"] * 2
    assert "torch's convolutions" not in report.time_shares
    assert "outside a convolution module" not in str(report)
    assert 0 < report.serial_share < 1 - report.our_share + 1e-9
    assert f"{report.serial_share:.0%} lies between ops" in str(report)


def test_report_says_that_it_left_the_compiler_out():
    model, x = stem_and_block(), torch.randn(4, 3, 40, 40)
    assert "torch.compile" not in str(mkldnn_bn.explain(model, x))
    assert "without torch.compile" in str(mkldnn_bn.explain(torch.compile(model), x))
    model[3].compile()
    assert "without torch.compile" in str(mkldnn_bn.explain(model, x))


def test_profile_leaves_out_the_groups_of_a_convolution_that_torch_runs(monkeypatch):
    counts, events_of = [], profiling.events_of
    monkeypatch.setattr(
        profiling, "events_of", lambda run: counts.append(len(found := events_of(run))) or found
    )
    model, x = nn.Conv2d(256, 256, 3, groups=256).double(), torch.randn(2, 256, 5, 5).double()
    report = mkldnn_bn.explain(nn.Sequential(model), x)
    assert report.time_shares["torch's convolutions"] > 0
    assert 0 < max(counts) < 256
    with profiling.profile() as run:  # the user's own profiler sees them all
        model(x)
    assert len(events_of(run)) > 256


def test_model_that_enable_would_leave_alone_is_advised_only_channels_last():
    model = nn.Sequential(nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5)).double()
    (advice,) = mkldnn_bn.explain(model, torch.randn(8, 1, 28, 28).double()).suggestions
    assert "channels-last" in advice


@pytest.mark.parametrize(
    ("surprises", "words"), [((-3, 3, 3), "but ours"), ((3, -3, -3), "but torch's")]
)
def test_convolution_whose_passes_are_routed_apart_keeps_its_name_and_its_time(
    surprises, words, monkeypatch, fresh_plans
):
    guesses = [routing.Guess(each, each) for each in surprises]
    monkeypatch.setattr(routing, "surprises_near", lambda *_: guesses)
    model, x = nn.Sequential(nn.Conv2d(32, 32, 3)), torch.randn(WIDE)
    with mkldnn_bn.enable():
        text = str(mkldnn_bn.explain(model, x))
        with mkldnn_bn.verify() as found:
            model(x).sum().backward()
    assert f"({words} in backward)" in text
    assert "outside a convolution module" not in text
    assert [row.name for row in found] == ["0"]


@pytest.mark.parametrize(
    ("after", "words"), [(nn.BatchNorm2d(8), "call convert(model)"), (nn.ReLU(), "no norm layer")]
)
@pytest.mark.usefixtures("torch_is_as_fast")
def test_convolution_of_a_stock_model_is_told_what_it_lacks(after, words):
    report = mkldnn_bn.explain(nn.Sequential(nn.Conv2d(3, 8, 3), after), torch.randn(2, 3, 8, 8))
    assert words in report.convolutions[0].reason
