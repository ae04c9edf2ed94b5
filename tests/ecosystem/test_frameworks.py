"""A few real steps with each framework, beside stock."""

import copy
import re

import pytest
import torch
from accelerate import Accelerator
from helpers import ROOT, assert_close, assert_same_step, both, randomised, step_results
from models import small_net
from monai.data import MetaTensor
from monai.networks.nets import DynUNet, SegResNet, UNet
from processes import run_python, torchrun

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
    assert [r.engine for r in records if not r.is_convolution] == ["simd"] * layers * 2 * 3
    assert type(output) is MetaTensor
    assert torch.equal(output.affine, affine)
    assert_close(state, train(stock, batches)[0], "model")


@pytest.mark.parametrize("framework", ["monai", "ultralytics"])
def test_unchanged_script_runs_our_kernels_and_has_stocks_losses(framework, tmp_path):
    script, runs = ROOT / f"tests/ecosystem/{framework}_script.py", []
    for name, start in (("stock", []), ("ours", ["-m", "mkldnn_bn", "run", "--verbose"])):
        (tmp_path / name).mkdir()
        runs.append(run_python(None, *start, script, cwd=tmp_path / name))
    theirs, ours = (
        torch.tensor(list(map(float, re.findall(r"loss (\S+)", run.stdout)))) for run in runs
    )
    assert len(theirs) == 3
    assert_close(ours, theirs, "fine_tuning")
    ran, left = map(
        int, re.search(r"ran (\d+) convolutions, and left (\d+)", runs[1].stderr).groups()
    )
    assert 4 * ran > left  # forward passes on small images, in which torch is the faster
    for kernels in ("winograd forward", "winograd backward", "simd norm backward"):
        assert kernels in runs[1].stderr


MONAI = {
    "DynUNet": lambda: DynUNet(3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], [16, 32, 48], res_block=True),
    "SegResNet": lambda: SegResNet(init_filters=16, blocks_down=(1, 2), blocks_up=(1,)),
}


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d])
@pytest.mark.parametrize("name", MONAI)
def test_monai_model_fuses_its_norms_with_winograd(name, memory_format):
    wide, x = MONAI[name]().double(), torch.randn(2, 1, 16, 16, 16)
    stock = copy.deepcopy(wide).float().to(memory_format=memory_format)
    ours = mkldnn_bn.convert(copy.deepcopy(stock))
    report = mkldnn_bn.explain(ours, x)
    assert all(row.activation or row.name.endswith("norm3") for row in report)
    assert sum(row.engine == "winograd" for row in report.convolutions) >= 7
    actual, expected = step_results(ours, x), step_results(wide, x.double())
    assert_close(actual[0], expected[0], "float32_model")
    # In the mean, since float32 and float64 disagree about a few kinks.
    assert (actual[1] - expected[1]).norm() < 1e-2 * expected[1].norm()
    assert actual[0].stride() == stock(x).stride()
    assert_same_step(ours.double().to(memory_format=torch.contiguous_format), wide, x.double())


def test_explain_and_compare_print_nothing_of_the_profilers():
    """The CUDA build of torch, which these tests have, announces each profile."""
    code = """
        import torch, mkldnn_bn
        model, x = torch.nn.Sequential(torch.nn.BatchNorm2d(3)), torch.randn(4, 3, 8, 8)
        assert mkldnn_bn.explain(model, x).time_shares
        mkldnn_bn.compare(model, x, seconds=0)
    """
    stderr = run_python(code).stderr
    assert "USDT" not in stderr
    assert "ERROR" not in stderr
