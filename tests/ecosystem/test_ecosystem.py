"""Real models from torchvision, timm and transformers. `make test-ecosystem` runs these."""

import copy
import pickle

import pytest
import timm
import torch
import torchvision
import transformers
from helpers import assert_close, assert_same_step, both, check_stored_models
from timm.layers import BatchNormAct2d
from torch import nn

import mkldnn_bn
from mkldnn_bn._core.settings import recording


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


# Fused activations, and how many of them have a residual.
MODELS = {
    "torchvision/resnet50": (49, 16),
    "torchvision/mobilenet_v2": (35, 0),
    "torchvision/efficientnet_b0": (33, 0),
    "torchvision/densenet121": (121, 0),
    "torchvision/mobilenet_v3_small": (23, 0),
    "torchvision/regnet_y_400mf": (33, 0),
    "torchvision/shufflenet_v2_x0_5": (37, 0),
    "timm/efficientnet_b0": (33, 0),
    "timm/resnet18": (17, 8),
    "timm/mobilenetv3_small_050": (23, 0),
    "transformers/ResNet": (7, 0),
    "transformers/RegNet": (7, 0),
    "transformers/MobileNetV2": (35, 0),
}


@pytest.mark.parametrize("name", MODELS)
def test_model_computes_the_same(name):
    ours, stock = both(build(name))
    x = torch.randn(4, 3, 64, 64, dtype=torch.float64)
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert all(isinstance(a, type(b)) for a, b in zip(ours.modules(), stock.modules(), strict=True))

    ours = pickle.loads(pickle.dumps(ours))
    with recording() as records:
        assert_same_step(ours, stock, x)
    fused = [r for r in records if r.direction == "forward" and r.activation]
    assert (len(fused), sum(r.residual for r in fused)) == MODELS[name]
    assert {record.engine for record in records} == {"simd"}
    layers = [m for m in ours.modules() if isinstance(m, nn.BatchNorm2d)]
    assert sum(layer.activation is not None for layer in layers) == len(fused)

    assert_same_step(ours.eval(), stock.eval(), x.contiguous(memory_format=torch.channels_last))
    assert b"mkldnn_bn" not in pickle.dumps(mkldnn_bn.revert(ours))


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"act_layer": nn.GELU}, {"apply_act": False}, {"drop_layer": lambda: nn.Dropout(0.5)}],
)
def test_timm_layer_keeps_its_activation_and_drop(options, sync):
    ours, stock = both(nn.Sequential(BatchNormAct2d(3, **options), nn.LeakyReLU()), sync=sync)
    x = torch.randn(4, 3, 5, 5).double()
    assert ours[0].activation == (None if options else "relu")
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
