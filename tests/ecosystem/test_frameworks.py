"""A few real steps with each framework, beside stock."""

import copy

import pytest
import torch
from accelerate import Accelerator
from helpers import ROOT, assert_close, both, randomised, torchrun
from models import small_net
from monai.data import MetaTensor
from monai.networks.nets import UNet

import mkldnn_bn
from mkldnn_bn._core.settings import recording


def train(model, batches, prepare=lambda *parts: parts, backward=torch.Tensor.backward):
    """The state after some steps, and the last output."""
    model, optimizer = prepare(model, torch.optim.SGD(model.parameters(), lr=0.05))
    for batch in batches:
        optimizer.zero_grad()
        backward((output := model(batch)).sin().mean())
        optimizer.step()
    return torch.cat([tensor.flatten() for tensor in model.state_dict().values()]), output


def test_lightning_shares_statistics_and_resumes(tmp_path):
    output = torchrun(2, ROOT / "tests/ecosystem/lightning_worker.py", tmp_path / "last.ckpt")
    assert output.count("agrees") == 2


def test_accelerate_trains_a_converted_model():
    ours, stock = both(small_net())
    accelerator, batches = Accelerator(cpu=True), torch.randn(3, 4, 3, 8, 8).double()
    with mkldnn_bn.enable(), recording() as records:
        state, _ = train(ours, batches, accelerator.prepare, accelerator.backward)
    assert sum(record.activation is not None for record in records) == 3 * 2 * 3
    assert_close(state, train(stock, batches)[0], "model")


@pytest.mark.parametrize(
    ("norm", "converted"), [("batch", True), ("batch", False), ("instance", False)]
)
def test_monai_unet_runs_our_kernels_on_meta_tensors(norm, converted):
    stock = randomised(
        UNet(3, 1, 2, channels=(4, 8, 16), strides=(2, 2), num_res_units=1, norm=norm)
    )
    ours = mkldnn_bn.convert(copy.deepcopy(stock)) if converted else copy.deepcopy(stock)
    affine = torch.eye(4).double() * 2
    batches = [MetaTensor(x, affine=affine) for x in torch.randn(3, 2, 1, 8, 8, 8).double()]
    with (mkldnn_bn.disable if converted else mkldnn_bn.enable)(), recording() as records:
        state, output = train(ours, batches)
    layers = sum("Norm" in type(module).__name__ for module in stock.modules())
    assert [record.engine for record in records] == ["simd"] * layers * 2 * 3
    assert type(output) is MetaTensor
    assert torch.equal(output.affine, affine)
    assert_close(state, train(stock, batches)[0], "model")
