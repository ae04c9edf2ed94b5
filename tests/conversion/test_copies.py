"""Converting, copying or pickling a model changes no class, and every copy fuses."""

import copy
import io
import pickle

import cloudpickle
import pytest
from helpers import assert_same_step, both, images
from models import Block, small_net
from processes import run_forked
from torch import nn, package

import mkldnn_bn


def packaged(model):
    buffer = io.BytesIO()
    with package.PackageExporter(buffer) as exporter:
        exporter.intern("models")
        exporter.extern("**")
        exporter.save_pickle("model", "model.pkl", model)
    buffer.seek(0)
    return package.PackageImporter(buffer).load_pickle("model", "model.pkl")


COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "cloudpickle": lambda value: cloudpickle.loads(cloudpickle.dumps(value)),
    "package": packaged,
}


def members():
    classes = (nn.Module, nn.Sequential, nn.BatchNorm2d, Block)
    return [{k: v for k, v in vars(cls).items() if k != "__slotnames__"} for cls in classes]


def fused(model):
    return [row.describe() for row in mkldnn_bn.explain(model, images())]


@pytest.mark.parametrize("copier", COPIERS)
def test_copy_fuses_and_no_class_changes(copier):
    before = members()
    ours, stock = both(small_net())
    expected, twin = fused(ours), COPIERS[copier](ours)
    assert members() == before
    assert fused(twin) == fused(ours) == expected
    assert_same_step(twin, stock, images())


def test_converting_a_packaged_model():
    stock = small_net().double()
    ours = mkldnn_bn.convert(packaged(stock))
    assert_same_step(ours, stock, images())


def test_cloudpickling_a_fused_class_leaves_the_original():
    before = members()
    ours, stock = both(small_net())
    expected = fused(ours)
    for cls in {type(module) for module in ours.modules()}:
        own = dict(vars(cls))
        assert vars(COPIERS["cloudpickle"](cls)) == own
    assert members() == before
    assert fused(ours) == expected
    assert_same_step(ours, stock, images())


SCRIPT = """
import cloudpickle, subprocess, sys, torch, mkldnn_bn
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x):
        return torch.relu(self.norm(x))

def share(model):
    return mkldnn_bn.explain(model, torch.randn(4, 3)).fused_share

model = mkldnn_bn.convert(Net())
data = cloudpickle.dumps((model, share))
print(share(cloudpickle.loads(data)[0]), share(model), flush=True)
worker = "import gc, pickle, sys; gc.disable(); model, share = pickle.load(sys.stdin.buffer)"
worker += "; print(share(model))"
subprocess.run([sys.executable, "-c", worker], input=data, check=True)
open(__file__, "w").close()
subprocess.run([sys.executable, "-c", worker], input=data, check=True)
"""


def test_class_in_main_fuses_in_a_worker_or_warns(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    result = run_forked(script)
    assert result.stdout.split() == ["1.0", "1.0", "1.0", "0.0"]
    assert result.stderr.count("This copy of Net runs unfused") == 1


def test_sync_refuses_a_layer_whose_forward_is_wrapped():
    model = small_net()
    model[1].forward = lambda x, forward=model[1].forward: forward(x)
    with pytest.raises(TypeError, match="would not share its statistics"):
        mkldnn_bn.convert(model, sync=True)
    assert not any(isinstance(module, mkldnn_bn.SyncBatchNorm) for module in model.modules())
