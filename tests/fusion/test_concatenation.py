"""A concatenation that only norm layers read is never built."""

import pytest
import torch
from chains import LAYOUTS, Concatenating, pair, stages_in, step
from helpers import assert_close
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F

import mkldnn_bn
from mkldnn_bn._core.settings import recording
from mkldnn_bn._fusion.concatenation import Concatenation

pytestmark = pytest.mark.usefixtures("any_size")
SHAPE = (4, 16, 6, 7)


class DenseLayer(nn.Module):
    def __init__(self, channels, norm):
        super().__init__()
        self.norm, self.conv = norm(channels), nn.Conv2d(channels, 16, 1, bias=False)

    def forward(self, features):
        return self.conv(F.silu(self.norm(torch.cat(features, dim=1))))


class DenseBlock(nn.ModuleDict):
    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__({str(i): DenseLayer(16 * (i + 1), norm) for i in range(3)})

    def forward(self, x):
        features = [x * 2]
        for _, layer in self.items():
            features.append(layer(features))
        return features[-1]


def run(ours, stock, x):
    """How many parts were copied, and how many each reader read."""
    with recording() as records:
        actual = step(ours, x)
    for name, expected in step(stock, x.double()).items():
        assert_close(actual[name], expected, "simd", name)
    read = [r.parts for r in records if r.parts and r.direction == "forward"]
    return stages_in(records).count(("copy", "forward")), read


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, lambda c: nn.GroupNorm(2, c)])
def test_each_part_is_measured_once_and_the_whole_never_read(norm, layout, monkeypatch):
    stand_in = Concatenation.stand_in

    def poisoned(self):
        whole = stand_in(self)
        whole.data.fill_(torch.nan)
        return whole

    ours, stock, x = pair(DenseBlock(norm), SHAPE, layout, mean=100)
    with monkeypatch.context() as patches:
        patches.setattr(Concatenation, "stand_in", poisoned)
        patches.setattr(Concatenation, "build", None)
        for _ in range(2):  # the second step takes the short way
            assert run(ours, stock, x) == (3, [1, 2, 3])
    assert all(row.concatenation for row in mkldnn_bn.explain(ours, x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [True, False])
def test_without_gradients(mode, training):
    ours, stock, x = pair(DenseBlock().train(training), SHAPE)
    with mode(), recording() as records:
        assert_close(ours(x), stock(x.double()), "simd")
    assert [r.parts for r in records if r.parts] == [1, 2, 3]


def in_place(part):
    part.mul_(1.5).add_(1)


def through_data(part):
    part.data.add_(1)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("change", "copies"), [(in_place, 5), (through_data, 5), (id, 3)])
def test_part_may_change_between_readers(change, copies, training):
    class Changing(DenseBlock):
        def forward(self, x):
            features = [x * 2]
            for layer in self.values():
                features.append(layer(features))
                self.change(features[0])
            return features[-1]

    model = Changing().train(training)
    model.change = change
    assert run(*pair(model, SHAPE)) == (copies * training, [1, 2, 3])


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.conv = nn.BatchNorm2d(32), nn.Conv2d(32, 32, 1, bias=False)


class ChangedBeforeTheNorm(Pair):
    def forward(self, x):
        part = x * 2
        whole = torch.cat([part, x], 1)
        part.add_(1)
        return self.conv(self.norm(whole))


class ChangedAfterTheNorm(Pair):
    def forward(self, x):
        part = x * 2
        y = self.norm(torch.cat((part, x), 1))
        part.add_(1)
        return self.conv(y)


class ListChanged(Pair):
    def forward(self, x):
        parts = [x, x.sin()]
        whole = torch.concat(parts, 1)
        parts.append(x)
        return self.conv(self.norm(whole))


class ReadTwice(Pair):
    def forward(self, x):
        whole = torch.cat([x, x.sin()], 1)
        return self.conv(self.norm(whole)) + whole


class NoStageFollows(Pair):
    def forward(self, x):
        return self.conv(self.norm(torch.cat([x, x.sin()], 1)).tanh())


class NoNormFollows(Pair):
    def forward(self, x):
        return self.norm(self.conv(torch.cat([x, x.sin()], 1)))


class AlongTheBatch(Pair):
    def forward(self, x):
        x = x.repeat(1, 2, 1, 1)
        return self.conv(self.norm(torch.cat([x, x.sin()], 0)))


class NarrowParts(Pair):
    def forward(self, x):
        return self.conv(self.norm(torch.cat([x[:, :4] * 2, x, x[:, 4:].sin()], 1)))


class MixedLayouts(Pair):
    def forward(self, x):
        return self.conv(self.norm(torch.cat([x, x.sin().contiguous()], 1)))


@pytest.mark.parametrize(
    "cls",
    [
        ChangedBeforeTheNorm,
        ChangedAfterTheNorm,
        ReadTwice,
        NoStageFollows,
        NoNormFollows,
        AlongTheBatch,
        NarrowParts,
        MixedLayouts,
    ],
)
def test_any_other_use_gets_the_real_tensor(cls):
    assert run(*pair(cls(), SHAPE)) == (0, [])


@pytest.mark.parametrize("options", [{}, {"out": torch.empty(0)}])
def test_joining_running_statistics_sees_their_update(options):
    class Joining(Pair):
        def forward(self, x):
            statistics = [self.norm.running_mean, self.norm.running_var]
            y = self.norm(x)
            joined = torch.cat(statistics, 0, **options)
            return self.conv(y), joined.clone()

    ours, stock, x = pair(Joining(), (4, 32, 6, 7))
    for actual, expected in zip(ours(x), stock.float()(x), strict=True):
        assert_close(actual, expected.double(), "simd")


def test_joining_into_the_input_of_a_waiting_norm_changes_no_result():
    class Overwriting(Pair):
        def forward(self, x):
            source = x.clone()
            y = self.norm(source)
            torch.cat([x.sin()], 0, out=source)
            return self.conv(y)

    ours, stock, x = pair(Overwriting(), (4, 32, 6, 7))
    with torch.no_grad():
        assert_close(ours(x), stock(x.double()), "simd")


def test_list_may_change_after_the_call():
    assert run(*pair(ListChanged(), SHAPE)) == (2, [2])


@pytest.mark.parametrize("options", [{"ghost_batch_size": 2}, {"track_running_stats": False}])
def test_layer_that_measures_in_its_own_way_gets_the_real_tensor(options):
    block = DenseBlock(lambda c: mkldnn_bn.BatchNorm2d(c, **options))
    assert run(*pair(block.train("ghost_batch_size" in options), SHAPE)) == (0, [])


@pytest.mark.parametrize("leaf", [True, False])
def test_readers_have_backward_passes_of_their_own(leaf):
    class Heads(DenseBlock):
        def forward(self, x):
            return self["0"]([x]), self["1"]([x, x])

    ours, stock, x = pair(Heads(), SHAPE)
    found = []
    with recording() as records:
        for model, input in ((ours, x), (stock, x.double())):
            input = input.requires_grad_() if leaf else input.requires_grad_().sin()
            found.append([torch.autograd.grad(y.sin().sum(), input)[0] for y in model(input)])
    assert stages_in(records).count(("copy", "forward")) == 1
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected, "simd")


def test_no_copy_outlives_the_backward_pass():
    ours, _, x = pair(DenseBlock(), SHAPE)
    copies = []

    def note(tensor):
        copies.extend([StorageWeakRef(tensor.untyped_storage())] * (tensor.shape == SHAPE))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = ours(x).sum()
    loss.backward()
    assert len(copies) == 6
    assert all(each.expired() for each in copies)


def test_small_parts_are_joined_by_torch(monkeypatch):
    monkeypatch.undo()
    assert run(*pair(DenseBlock(), SHAPE)) == (0, [])
    assert run(*pair(DenseBlock(), (4, 16, 30, 30))) == (3, [1, 2, 3])


@pytest.mark.parametrize("dtypes", [[torch.bfloat16] * 2, [torch.float32, torch.bfloat16]])
def test_parts_in_bfloat16_are_read_unless_their_dtypes_differ(dtypes):
    ours, stock, x = pair(DenseLayer(32, nn.BatchNorm2d), SHAPE)
    parts = [x.to(dtype) for dtype in dtypes]
    with torch.autocast("cpu"), recording() as records:
        actual, expected = ours(parts), stock.float()(parts)
    assert any(record.parts for record in records) == (dtypes[0] == dtypes[1])
    torch.testing.assert_close(actual, expected, rtol=2**-6, atol=2**-6)


def test_volumes():
    inner = nn.Sequential(nn.BatchNorm3d(56), nn.SiLU(), nn.Conv3d(56, 8, 3, padding=1))
    assert run(*pair(Concatenating(inner), (2, 56, 3, 6, 7))) == (3, [3])


def test_wrong_parts_raise_what_stock_raises():
    layer = mkldnn_bn.convert(DenseLayer(32, nn.BatchNorm2d))
    with pytest.raises(RuntimeError, match="must match"):
        layer([torch.randn(SHAPE), torch.randn(4, 16, 6, 6)])
    with pytest.raises(RuntimeError, match="32"):
        layer([torch.randn(SHAPE)] * 3)
    assert layer.norm.num_batches_tracked == 0


def test_it_compiles_whole():
    ours, stock, x = pair(DenseBlock(), SHAPE)
    assert_close(torch.compile(ours, fullgraph=True, backend="eager")(x), stock(x.double()), "simd")
