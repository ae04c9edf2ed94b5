"""Fused code keeps for backward no more than stock lets it, and keeps that whole."""

import copy
import threading

import pytest
import torch
from chains import Concatenating, around, chain, check, pair, stages_in, step
from helpers import assert_close, error
from models import Fixed
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import mkldnn_bn
from mkldnn_bn._core.settings import recording

pytestmark = [
    pytest.mark.usefixtures("any_size"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]


class Model(nn.Module):
    def __init__(self, op, norm=None):
        super().__init__()
        self.op, self.norm = op, norm or nn.BatchNorm2d(16)


class ChangedAfterTheActivation(Model):
    def forward(self, x):
        y = F.silu(self.norm(x))
        y.relu_()
        return self.op(y)


def test_save_memory_keeps_an_output_that_was_changed_in_place():
    conv = nn.Conv2d(16, 4, 3, stride=9)  # which stays torch's
    check(*pair(ChangedAfterTheActivation(conv), (3, 16, 20, 20), save_memory=True))


class AddedToItsInput(Model):
    def forward(self, x):
        y = x * 2
        y += self.norm(self.op(y))
        return y


@pytest.mark.parametrize(
    ("make", "stages"),
    [
        (lambda: nn.AdaptiveAvgPool2d(1), []),
        (lambda: nn.Conv2d(16, 16, 2, padding="same", bias=False), ["winograd"]),
    ],
)
def test_input_that_stock_does_not_save_may_be_changed(make, stages):
    ours, stock, x = pair(AddedToItsInput(make()), (8, 16, 9, 9))
    check(ours, stock, x + torch.randn(8, 16, 1, 1), *stages)


@pytest.mark.parametrize("kind", ["instance norm", "depthwise under autocast"])
def test_weight_of_which_stock_saves_a_copy_may_be_changed(kind):
    model = chain("depthwise", 16, after=False)
    model[0], index = nn.InstanceNorm2d(16, affine=True), 2 * (kind != "instance norm")
    ours, _, x = pair(model, (3, 16, 20, 20))
    x, gradients = (x.bfloat16() if index else x).requires_grad_(), []
    for change in (0, 1):
        with torch.autocast("cpu", enabled=bool(index)), recording() as records:
            loss = ours(x).sin().sum()
        assert stages_in(records)
        with torch.no_grad():
            ours[index].weight.add_(1) if change else None
        gradients += torch.autograd.grad(loss, x)
    assert torch.equal(*gradients)


def test_hooks_that_pack_to_float16_cost_what_they_cost_in_stock():
    ours, wide, x = pair(chain("winograd", 16), (16, 16, 64, 64))
    expected = step(copy.deepcopy(wide), x.double())
    hooks = (lambda t: (t.half(), t.dtype), lambda packed: packed[0].to(packed[1]))
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        actual, theirs = (step(model, x) for model in (ours, wide.float()))
    for name in ("input", "2.weight"):
        assert error(actual[name], expected[name]) < 2 * error(theirs[name], expected[name])


def test_gradient_of_the_input_alone_skips_the_weights():
    ours, _, x = pair(chain("winograd", 16), (2, 16, 9, 9))
    y, asked, shape = ours(x.requires_grad_()), [], ours[2].weight.shape
    before_last_norm, _ = y.grad_fn.next_functions[0]
    before_last_norm.register_hook(
        lambda made, _: asked.append(any(each is not None and each.shape == shape for each in made))
    )
    loss = y.sin().sum()
    for leaves in (x, ours[2].weight):
        torch.autograd.grad(loss, leaves, retain_graph=True)
    loss.backward()
    assert asked == [False, True, True]


def gradients_in_threads(model, x, leaf):
    """Whether three threads on one retained graph each get their own gradient, every time."""
    y, agree = model(x.requires_grad_()), []

    def work(dy):
        for _ in range(60):
            (actual,) = torch.autograd.grad(y, leaf, dy, retain_graph=True)
            agree.append(torch.equal(actual, expected[dy]))

    weights = [torch.randn_like(y) for _ in range(3)]
    expected = {dy: torch.autograd.grad(y, leaf, dy, retain_graph=True)[0] for dy in weights}
    threads = [threading.Thread(target=work, args=[dy]) for dy in weights]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    return agree == [True] * 180


def test_threads_share_a_retained_graph_through_a_concatenation():
    ours, _, x = pair(Concatenating(chain("pointwise", 64)), (4, 64, 16, 16))
    assert gradients_in_threads(ours, x, x)


def test_threads_share_a_retained_graph_through_a_prelu():
    ours, _, x = pair(nn.Sequential(nn.BatchNorm2d(16), nn.PReLU(16)), (8, 16, 32, 32))
    assert gradients_in_threads(ours, x, ours[1].weight)


class TeacherAndStudent(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher, self.student = (around(nn.Conv2d(32, 8, 1), after=False) for _ in range(2))

    def forward(self, x):
        parts = [(x * 2).detach(), (x * 3).detach()]
        with torch.inference_mode():
            target = self.teacher(torch.cat(parts, 1))
        return self.student(torch.cat(parts, 1)) - target


def test_concatenation_is_read_under_inference_mode_and_then_for_training():
    ours, stock, x = pair(TeacherAndStudent(), (3, 16, 9, 9))
    for model, input in ((ours, x), (stock, x.double())):
        model(input).sin().sum().backward()
    assert_close(ours.student[2].weight.grad, stock.student[2].weight.grad, "simd")


class Joined(Model):
    def forward(self, x):
        return self.op(self.norm(torch.cat([x, x * 2], 1)))


def test_checkpoint_whose_inputs_come_back_in_another_layout():
    class Block(Model):
        def forward(self, x, y):
            return self.op(self.norm(torch.cat([x, y.sin().contiguous(memory_format=last)], 1)))

    def call(model, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t):
            return checkpoint(model, x, x * 2, use_reentrant=False)

    last = torch.channels_last
    ours, stock, x = pair(Block(nn.Conv2d(32, 8, 1), nn.BatchNorm2d(32)), (3, 16, 9, 9))
    with recording() as records:
        actual = step(ours, x, lambda x: call(ours, x))
    assert any(record.parts for record in records)
    for name, expected in step(stock, x.double(), lambda x: call(stock, x)).items():
        assert_close(actual[name], expected, "simd", name)


def test_concatenation_under_compiled_autograd():
    ours, stock, x = pair(Concatenating(chain("pointwise", 64)), (4, 64, 9, 9))
    torch.compiler.reset()
    for model, input in ((ours, x), (stock, x.double())):
        loss = model(input).sin().sum()
        with torch._dynamo.config.patch(compiled_autograd=model is ours):
            torch.compile(lambda loss: loss.backward(), backend="eager")(loss)
    for actual, expected in zip(ours.parameters(), stock.parameters(), strict=True):
        assert_close(actual.grad, expected.grad, "simd")


def test_frozen_layer_promotes_a_concatenation():
    mkldnn_bn.register_frozen(Fixed)
    stock, x = Joined(nn.Conv2d(32, 8, 1), Fixed(32)).double(), torch.randn(3, 16, 9, 9)
    assert_close(mkldnn_bn.convert(copy.deepcopy(stock))(x), stock(x), "model")


class DetachedMean(Model):
    def forward(self, x):
        y = self.norm(x)
        mean = y.mean((2, 3), keepdim=True)
        return y * mean.detach_()


def test_mean_is_no_view():
    ours, stock, x = pair(DetachedMean(None), (3, 16, 9, 9))
    assert_close(ours(x), stock(x.double()), "simd")


def test_group_norm_of_one_transposed_sample_has_stocks_strides():
    ours, stock, _ = pair(nn.Sequential(nn.GroupNorm(4, 16), nn.SiLU()), (1, 16, 32, 32))
    x = torch.randn(1, 1024, 16).transpose(1, 2).reshape(1, 16, 32, 32)
    assert ours(x).is_contiguous() == stock.float()(x).is_contiguous()


def test_convolution_with_a_method_of_its_own_runs_as_written():
    ours, stock, x = pair(chain("winograd", 8, after=False), (3, 8, 9, 9))
    for model in (ours, stock):
        model[2]._conv_forward = lambda *arguments: F.conv2d(*arguments).flip(3)
    check(ours, stock, x)
