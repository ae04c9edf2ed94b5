"""Real models from torchvision, timm and transformers. `make test-ecosystem` runs these."""

import copy
import pickle

import pytest
import timm
import torch
import torchvision
import transformers
import transformers.activations
from helpers import (
    assert_close,
    assert_same_step,
    both,
    check_stored_models,
    error,
    fused_activations,
    randomised,
    step_results,
)
from huggingface_hub import PyTorchModelHubMixin
from models import Block
from processes import run_python
from timm.layers import BatchNormAct2d
from torch import nn
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import mkldnn_bn
from mkldnn_bn._core.settings import recording
from mkldnn_bn._fusion.ops import _WRAPPERS


class Features(nn.Module):
    def __init__(self, name, **options):
        super().__init__()
        config = getattr(transformers, f"{name}Config")(**options)
        self.model = getattr(transformers, f"{name}Model")(config)

    def forward(self, x):
        return self.model(x).last_hidden_state


def build(name):
    library, _, model = name.partition("/")
    if library == "torchvision":
        return torchvision.models.get_model(model, num_classes=10)
    if library == "timm":
        return timm.create_model(model, num_classes=10)
    small = {"depths": [1, 2], "hidden_sizes": [32, 64]} if model in ("ResNet", "RegNet") else {}
    return Features(model, **small, **({"groups_width": 16} if model == "RegNet" else {}))


# The layers with a fused activation, and those with a fused add.
MODELS = {
    "torchvision/resnet50": (49, 20),
    "torchvision/mobilenet_v2": (35, 10),
    "torchvision/efficientnet_b0": (33, 0),
    "torchvision/densenet121": (121, 0),
    "torchvision/mobilenet_v3_small": (23, 6),
    "torchvision/regnet_y_400mf": (49, 20),
    "torchvision/shufflenet_v2_x0_5": (37, 0),
    "timm/efficientnet_b0": (33, 9),
    "timm/resnet18": (17, 11),
    "timm/mobilenetv3_small_050": (23, 7),
    "timm/repvgg_a0": (22, 61),
    "timm/regnety_004": (49, 20),
    "timm/mobilenetv3_large_100": (31, 10),
    "timm/xception41": (32, 16),
    "timm/repvit_m0_9": (27, 49),
    "timm/ghostnet_100": (34, 0),
    "timm/dla34": (33, 12),
    "transformers/ResNet": (10, 5),
    "transformers/RegNet": (10, 5),
    "transformers/MobileNetV2": (35, 10),
}


def counts(records):
    forward = [record for record in records if record.direction == "forward"]
    return sum(bool(r.activation) for r in forward), sum(r.residual for r in forward)


@pytest.mark.parametrize("name", MODELS)
def test_model_computes_the_same(name):
    ours, stock = both(build(name))
    x = torch.randn(4, 3, 64, 64, dtype=torch.float64)
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert all(isinstance(a, type(b)) for a, b in zip(ours.modules(), stock.modules(), strict=True))

    ours = pickle.loads(pickle.dumps(ours))
    with recording() as records:
        assert_same_step(ours, stock, x)
    assert counts(records) == MODELS[name]
    assert {record.engine for record in records} == {"simd"}

    assert_same_step(ours.eval(), stock.eval(), x.contiguous(memory_format=torch.channels_last))
    assert b"mkldnn_bn" not in pickle.dumps(mkldnn_bn.revert(ours))


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "relu"),
        ({"act_layer": nn.GELU}, "gelu"),
        ({"act_layer": nn.Tanh}, None),
        ({"apply_act": False}, "leaky_relu"),
        ({"drop_layer": lambda: nn.Dropout(0.5)}, None),
    ],
)
def test_timm_layer_keeps_its_activation_and_drop(options, expected, sync):
    ours, stock = both(nn.Sequential(BatchNormAct2d(3, **options), nn.LeakyReLU()), sync=sync)
    x = torch.randn(4, 3, 5, 5).double()
    assert fused_activations(ours, x) == [expected]
    assert_same_step(copy.deepcopy(ours), copy.deepcopy(stock), x)
    for graph in (torch.jit.script(ours.eval()), torch.fx.symbolic_trace(ours)):
        assert_close(graph(x), stock.eval()(x), "model")
    assert type(mkldnn_bn.revert(ours)[0]) is BatchNormAct2d


@pytest.mark.parametrize("name", ["torchvision/resnet18", "timm/mobilenetv3_small_050"])
def test_converted_model_compiles_and_scripts(name):
    ours, stock = both(build(name))
    x = torch.randn(4, 3, 64, 64).double()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same_step(ours, stock, x, call=compiled)
    assert_same_step(torch.jit.script(ours), stock, x)


def test_compiled_norm_asks_nothing_of_a_batch_whose_size_depends_on_the_data():
    class Selecting(nn.Sequential):
        def forward(self, x, keep):
            x = x[keep]
            torch._check(x.shape[0] >= 1)
            return torch.relu(self[0](x))

    ours, stock = both(Selecting(nn.BatchNorm2d(8)).eval())
    x = torch.randn(4, 8, 3, 3).double().contiguous(memory_format=torch.channels_last)
    keep = torch.tensor([True, False, True, True])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        actual = torch.compile(ours, backend="aot_eager", fullgraph=True)(x, keep)
    assert_close(actual, stock(x, keep), "model")


def test_pretrained_model_fine_tunes_alike():
    stock = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=4).train()
    ours = mkldnn_bn.convert(copy.deepcopy(stock))
    x, labels, curves = torch.randn(8, 3, 96, 96), torch.arange(8) % 4, []
    for model in (ours, stock):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.003), []
        for _ in range(5):
            losses.append(nn.functional.cross_entropy(model(x), labels))
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses).detach())
    assert curves[0][-1] < curves[0][0]
    assert_close(curves[0][0], curves[1][0], "stock")
    assert_close(*curves, "fine_tuning")
    stock.load_state_dict(ours.state_dict())
    assert_close(ours.eval()(x), stock.eval()(x), "stock")


def test_timm_layers_pickled_by_release_0_1_load():
    assert len(check_stored_models("timm_models_0_1.pt")) == 3


def test_three_quarters_of_the_values_are_fused():
    names = "repvgg_a0 regnety_004 mobilenetv3_large_100 xception41 repvit_m0_9 ghostnet_100 dla34"
    models = [mkldnn_bn.convert(timm.create_model(name)) for name in names.split()]
    shares = [mkldnn_bn.explain(model, torch.randn(2, 3, 224, 224)).fused_share for model in models]
    assert sum(shares) / len(shares) >= 0.75


# The depthwise convolutions that are fused with the layer before them, and with the one after.
DEPTHWISE = {
    "torchvision/mobilenet_v2": (17, 17),
    "torchvision/mobilenet_v3_small": (10, 11),
    "torchvision/mnasnet0_5": (17, 17),
    "torchvision/efficientnet_b0": (15, 16),
    "timm/mobilenetv2_050": (17, 17),
    "timm/mobilenetv3_large_100": (14, 15),
    "timm/mnasnet_050": (17, 17),
    "timm/efficientnet_b0": (15, 16),
}


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", DEPTHWISE)
def test_depthwise_model_is_as_near_to_float64_as_stock(name, memory_format, any_size):
    wide = randomised(build(name))
    for module in list(wide.modules()):
        module.training = not isinstance(module, nn.Dropout) and "Stochastic" not in str(
            type(module)
        )
        for key, child in module.named_children():  # float32 and float64 would disagree about kinks
            if isinstance(child, (nn.ReLU, nn.ReLU6, nn.Hardswish)):
                setattr(module, key, nn.SiLU())
    stock = copy.deepcopy(wide).float().to(memory_format=memory_format)
    ours = mkldnn_bn.convert(copy.deepcopy(stock), save_memory=True)
    x = torch.randn(8, 3, 128, 128).contiguous(memory_format=memory_format)
    rows = mkldnn_bn.explain(ours, x).rows
    assert (
        sum(r.stage_after == "depthwise" for r in rows),
        sum(r.stage_before == "depthwise" for r in rows),
    ) == DEPTHWISE[name]
    actual, theirs, expected = (
        step_results(ours, x),
        step_results(stock, x),
        step_results(wide, x.double()),
    )
    for index in (0, 1):
        assert error(actual[index], expected[index]) <= 3 * error(theirs[index], expected[index])
        assert_close(actual[index], expected[index], "fine_tuning")


def detector(name):
    if name == "rt_detr":
        backbone = transformers.RTDetrResNetConfig(
            depths=[1, 1, 1, 1],
            hidden_sizes=[16, 32, 64, 128],
            embedding_size=16,
            out_indices=[2, 3, 4],
        )
        sizes = {"encoder_in_channels": [32, 64, 128], "decoder_layers": 1, "num_queries": 9}
        model = transformers.RTDetrModel(
            transformers.RTDetrConfig(backbone_config=backbone, **sizes)
        )
        return model, lambda model, x: model(x).last_hidden_state
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    model = torchvision.models.detection.FasterRCNN(backbone, 3, min_size=64, max_size=64)
    target = {"boxes": torch.tensor([[5.0, 5, 40, 50]]).double(), "labels": torch.tensor([1])}
    return model, lambda model, x: sum(model(list(x), [target] * len(x)).values())


@pytest.mark.parametrize(("name", "expected"), [("faster_rcnn", (17, 11)), ("rt_detr", (39, 19))])
def test_detector_with_frozen_layers_computes_the_same(name, expected):
    model, call = detector(name)
    for key, buffer in model.named_buffers():
        if key.endswith(("weight", "bias", "running_mean", "running_var")):
            buffer.uniform_(0.5, 1)
    ours, stock = both(model)
    assert list(ours.state_dict()) == list(stock.state_dict())
    ours, x = copy.deepcopy(ours), torch.rand(2, 3, 64, 64).double()
    with recording() as records:
        results = [step_results(m, x, lambda x, m=m: call(m, x)) for m in (ours, stock)]
    assert counts(records) == expected
    for pair in zip(*results, strict=True):
        assert_close(*pair, "model")
    assert [type(m) for m in mkldnn_bn.revert(ours).modules()] == [type(m) for m in stock.modules()]


@pytest.mark.parametrize("cls", [nn.BatchNorm2d, BatchNormAct2d])
def test_timm_freezes_and_we_fuse(cls):
    model = randomised(nn.Sequential(nn.Sequential(cls(3), nn.ReLU())))
    timm.utils.freeze(model)
    ours, stock = both(model)
    x = torch.randn(4, 3, 5, 5).double()
    assert mkldnn_bn.explain(ours, x).fused_share == 1
    assert_same_step(pickle.loads(pickle.dumps(ours)), stock, x)
    assert_close(torch.jit.script(ours)(x), stock(x), "model")

    synchronised = mkldnn_bn.convert(nn.Sequential(nn.Sequential(cls(3))), sync=True)
    timm.utils.freeze(synchronised)
    assert "Frozen" in type(synchronised[0][0]).__name__


@pytest.mark.filterwarnings("error")
def test_timms_synchronised_layer_is_converted():
    stock = timm.layers.convert_sync_batchnorm(randomised(nn.Sequential(BatchNormAct2d(3))))
    ours = copy.deepcopy(mkldnn_bn.convert(copy.deepcopy(stock), sync=True))
    assert isinstance(ours[0], mkldnn_bn.SyncBatchNorm)
    assert not isinstance(ours[0], nn.SyncBatchNorm)  # which DistributedDataParallel refuses on CPU
    assert fused_activations(ours, torch.randn(4, 3, 5, 5).double()) == ["relu"]
    assert_same_step(ours, stock, torch.randn(4, 3, 5, 5).double())
    assert type(mkldnn_bn.revert(ours)[0]) is timm.layers.SyncBatchNormAct


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (BatchNormAct2d, {}),
        (BatchNormAct2d, {"act_layer": nn.GELU}),
        (timm.layers.norm_act.FrozenBatchNormAct2d, {"act_layer": nn.GELU}),
        (torchvision.ops.FrozenBatchNorm2d, {"eps": 0.1}),
    ],
)
def test_class_of_a_converted_layer_builds_what_the_librarys_does(cls, options, sync):
    converted = mkldnn_bn.convert(cls(5), sync=sync)
    ours, stock = type(converted)(3, **options).double(), cls(3, **options).double()
    assert isinstance(ours, mkldnn_bn.SyncBatchNorm) == (sync and cls is BatchNormAct2d)
    for change in (copy.deepcopy, mkldnn_bn.convert, mkldnn_bn.revert):
        assert_same_step(ours := change(ours), stock, torch.randn(4, 3, 5, 5).double())
    assert vars(ours).keys() == vars(stock).keys()


def test_class_of_a_converted_timm_layer_can_be_extended():
    class Zeroed(type(mkldnn_bn.convert(BatchNormAct2d(5)))):
        def reset_parameters(self):
            nn.init.zeros_(self.weight)

    assert not Zeroed(3).weight.any()
    assert nn.utils.skip_init(Zeroed, 3).weight.shape == (3,)


def wrappers():
    from timm.layers import activations, activations_me

    homes = {"timm": (activations, activations_me), "transformers": (transformers.activations,)}
    for package, modules in homes.items():
        for name, meaning in _WRAPPERS[package].items():
            for module in modules:
                if hasattr(module, name) and meaning != "none":
                    yield getattr(module, name), meaning


@pytest.mark.parametrize(("cls", "name"), list(wrappers()))
def test_wrapper_counts_as_its_activation(cls, name):
    ours, stock = both(nn.Sequential(nn.BatchNorm2d(3), timm.layers.DropPath(0.0), cls()))
    assert fused_activations(ours, torch.randn(4, 3, 5, 5).double()) == [name]
    assert_same_step(ours, stock, torch.randn(4, 3, 5, 5).double())


def test_bench_takes_a_torchvision_model_and_compare_a_transformers_one():
    command = (
        "-m mkldnn_bn bench --model torchvision.models:mobilenet_v2 --input 4x3x64x64 --seconds 0"
    )
    output = run_python(None, *command.split()).stdout
    assert "+ save_memory" in output
    assert "failed" not in output
    assert "disagrees" not in output
    model = build("transformers/ResNet").model
    report = mkldnn_bn.compare(model, pixel_values=torch.randn(4, 3, 64, 64), seconds=0)
    assert [row.problem for row in report] == [""] * 7


@pytest.mark.parametrize(
    ("name", "count"),
    [("torchvision/resnet18", 17), ("timm/resnet18", 17), ("torchvision/densenet121", 59)],
)
def test_stem_and_every_3_x_3_convolution_run_by_winograd(name, count, any_size):
    report = mkldnn_bn.explain(mkldnn_bn.convert(build(name)), torch.randn(2, 3, 64, 64))
    assert sum(row.engine == "winograd" for row in report.convolutions) == count


class OnTheHub(Block, PyTorchModelHubMixin):
    def __init__(self, width=4):
        super().__init__(3, width)


def test_model_with_the_hub_mixin_fuses_and_saves(tmp_path):
    ours, stock = both(OnTheHub(width=5))
    x = torch.randn(4, 3, 5, 5).double()
    assert fused_activations(ours, x)[:2] == ["relu", "relu"]
    assert_same_step(ours, stock, x)
    ours.save_pretrained(tmp_path)
    assert OnTheHub.from_pretrained(tmp_path).bn1.num_features == 5
