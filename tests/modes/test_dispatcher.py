"""Our kernels under torch's ops are native, and get along with other threads and libraries."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import ROOT, assert_close
from processes import run_forked
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

import mkldnn_bn
from mkldnn_bn._core.settings import recording

PACKAGE = str(Path(mkldnn_bn.__file__).parent)


def network():
    body = (nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.GroupNorm(4, 32), nn.Dropout())
    return nn.Sequential(*body), torch.randn(4, 32, 34, 34)


@pytest.mark.parametrize(
    ("dtype", "engine"), [(torch.float32, "winograd"), (torch.float64, "torch")]
)
def test_no_python_of_ours_runs_after_the_first_call(dtype, engine):
    def note(frame, event, _):
        if frame.f_code.co_filename.startswith(PACKAGE):
            called.append(frame.f_code.co_name)

    (model, x), called = (each.to(dtype) for each in network()), []
    with mkldnn_bn.enable():
        with recording() as records:
            model(x).sum().backward()
        model[1].momentum, model[3].p = 0.3, 0.2  # as a schedule would change them
        with torch.profiler.profile() as profile:
            sys.setprofile(note)
            model(x).sum().backward()
            sys.setprofile(None)
    assert called == []
    assert [record.engine for record in records[:4]] == [engine, "simd", "simd", "bernoulli"]
    names = [event.name for event in profile.events() if event.name.startswith("mkldnn_bn::")]
    assert len(names) == sum(record.engine != "torch" for record in records)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_step_runs_while_another_thread_holds_the_gil(dtype, tmp_path):
    """`torch.jit.wait` holds it until the task has ended."""
    (script := tmp_path / "tasks.py").write_text(f"""
import torch, mkldnn_bn
from torch.nn import functional as F
def task(x, weight):
    for _ in range(30):
        x = F.dropout(F.batch_norm(F.conv2d(x, weight, padding=1), None, None, training=True))
    return x
@torch.jit.script
def start(x, weight):
    return torch.jit.fork(task, x * 1, weight * 1)
weight = torch.randn(32, 32, 3, 3).to(torch.{dtype})
known, new = (torch.randn(batch, 32, 24, 24).to(torch.{dtype}) for batch in (4, 5))
def seeded(run):
    torch.manual_seed(0)
    return run()
mkldnn_bn.enable()
expected = seeded(lambda: task(known, weight))
print(torch.equal(seeded(lambda: torch.jit.wait(start(known, weight))), expected))
print(len(torch.jit.wait(start(new, weight))))
future = start(known, weight)
mkldnn_bn.disable()
print(len(torch.jit.wait(future)))
""")
    assert run_forked(script, timeout=120).stdout.split() == ["True", "5", "4"]


def test_other_libraries_kernels_may_come_and_go():
    code = """
        import warnings, torch, mkldnn_bn
        from mkldnn_bn._core.settings import recording
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        conv, x = torch.nn.Conv2d(32, 32, 3), torch.randn(4, 32, 24, 24)
        wide, norm, seen = torch.nn.Conv2d(32, 32, 3).double(), torch.nn.BatchNorm2d(32), []
        expected = wide(x.double())

        def override():
            library = torch.library.Library("aten", "IMPL")
            for op in ("convolution", "native_batch_norm"):
                saved = torch.library.get_kernel(f"aten::{op}", "CPU")
                def kernel(keys, *arguments, op=op, saved=saved):
                    seen.append(op)
                    return saved.call_boxed(keys, *arguments)
                library.impl(op, kernel, "CPU", with_keyset=True)
            return library

        def calls():
            seen.clear()
            with recording() as records:
                conv(x), norm(x), torch.native_batch_norm(x, *[None] * 4, True, 0.1, 0.0)
                assert torch.equal(wide(x.double()), expected)
            return len(seen), [record.engine for record in records]

        OURS = ["winograd", "simd", "torch"]
        first = override()
        mkldnn_bn.enable()
        assert calls() == (2, OURS), "it gets what we pass on"
        first._destroy()
        assert calls() == (0, OURS), "torch's kernel is beneath ours again"
        later = override()
        assert calls() == (4, OURS), "it lies over ours"
        mkldnn_bn.disable()
        assert calls() == (4, []), "its saved kernel still works"
        mkldnn_bn.enable()
        assert calls() == (2, OURS), "ours is on top again, and sees each call once"
        later._destroy()
        assert calls() == (0, OURS)
    """
    run_forked(code)


@pytest.mark.parametrize(
    ("spoil", "ops", "left"),
    [
        ("gates.TORCH_LIBRARY = 'libm.so.6'", "has no symbol", []),
        ("probe._SCALARS = (0.25, -3, 1.5, (5,), (False, True))", "in another way", []),
        (
            "gates.bernoulli_route = lambda *a, f=gates.bernoulli_route: f(*a[:3], 1)",
            "masks",
            ["simd"],
        ),
    ],
)
def test_unknown_torch_keeps_its_ops_with_one_warning(spoil, ops, left):
    code = f"""
        import sys, warnings, torch, mkldnn_bn
        from mkldnn_bn.__main__ import main
        from mkldnn_bn._core.settings import recording
        from mkldnn_bn._native import gates
        from mkldnn_bn._overrides import probe
        warnings.simplefilter("always", RuntimeWarning)
        {spoil}
        for _ in range(2):
            with mkldnn_bn.enable(), recording() as records:
                y = torch.nn.Dropout()(torch.nn.BatchNorm1d(30)(torch.randn(90, 30)))
            assert [record.engine for record in records] == {left} and 1.2 < y.std() < 1.6
        sys.argv[1:] = ["info"]
        main()
    """
    result = run_forked(code)
    assert result.stderr.count("RuntimeWarning") == 1
    assert ops in result.stdout


def test_our_structs_lie_like_those_in_torchs_headers():
    home, source = Path(torch.__file__).parent, Path(__file__).with_name("dispatcher_abi.cpp")
    flags = ["-std=c++20", "-fsyntax-only", "-fno-access-control", "-Wno-invalid-offsetof"]
    subprocess.run(
        ["g++", *flags, f"-I{home / 'include'}", f"-I{ROOT / 'src'}", source], check=True
    )


@pytest.mark.parametrize("raised", [KeyboardInterrupt(), TimeoutError("from a signal handler")])
def test_interrupt_while_planning_reaches_the_program(raised, monkeypatch, fresh_plans):
    def interrupted(*_):
        raise raised

    model, x = network()
    monkeypatch.setattr(mkldnn_bn._stages.planning, "plan_convolution", interrupted)
    with mkldnn_bn.enable(), pytest.raises(type(raised)) as caught:
        model(x)
    assert caught.value is raised
    monkeypatch.undo()
    with mkldnn_bn.enable(), recording() as records:
        model(x)
    assert records[0].engine == "winograd"


def test_interrupt_at_the_exit_of_a_guard_leaves_autograd_on():
    code = """
        import sys, torch, mkldnn_bn
        def interrupt(frame, event, _):
            global left
            if event == "call" and frame.f_code.co_name == "__exit__" and (left := left - 1) == 0:
                raise KeyboardInterrupt
        mkldnn_bn.enable()
        weight = torch.randn(32, 32, 3, 3, requires_grad=True)
        for count in range(1, 100):
            left, x = count, torch.randn(4, 32, 34, 34 + count)
            sys.setprofile(interrupt)
            try:
                torch.conv2d(x, weight)
            except KeyboardInterrupt:
                pass
            sys.setprofile(None)
            assert (2 * weight).requires_grad, count
            if left > 0:
                break
        assert 4 < count < 99
    """
    run_forked(code)


@pytest.mark.parametrize("raised", [SystemExit, TimeoutError])
def test_thread_that_is_stopped_while_planning_stops_alone(raised, monkeypatch, fresh_plans):
    def stopped(*_):
        raise raised

    model, x = network()
    monkeypatch.setattr(mkldnn_bn._stages.planning, "plan_convolution", stopped)
    with mkldnn_bn.enable(), ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(model, x).exception(), raised)


def test_copy_on_write_tensors_are_only_read():
    model, x = network()
    with mkldnn_bn.enable(), recording() as records:
        for layer in model[:3]:
            lazy = torch._lazy_clone(x.requires_grad_())
            output = layer(lazy)
            output.backward(gradient := torch._lazy_clone(torch.ones_like(output)))
            assert all(map(torch._C._is_cow_tensor, (lazy, gradient)))
        shared = model[1].running_mean.clone()
        model[1].running_mean, before = torch._lazy_clone(shared), shared.clone()
        model[1](x + 1)
    assert "torch" not in {record.engine for record in records}
    assert torch.equal(shared, before)
    assert not torch.equal(model[1].running_mean, before)


@pytest.mark.parametrize("gradient", ["contiguous", "channels_last", "like_input", "sliced"])
@pytest.mark.parametrize("training", [True, False])
def test_gradient_of_one_permuted_image_lies_as_in_stock(gradient, training):
    x, layer = torch.randn(5, 6, 3).permute(2, 0, 1)[None].requires_grad_(), nn.BatchNorm2d(3)
    dy = torch.randn(1, 3, 5, 6)
    dy = {
        "contiguous": dy,
        "channels_last": dy.contiguous(memory_format=torch.channels_last),
        "like_input": torch.empty_strided(x.shape, x.stride()).copy_(dy),
        "sliced": torch.randn(1, 3, 5, 12)[..., ::2],
    }[gradient]
    layer.train(training)
    (stock,) = torch.autograd.grad(layer(x), x, dy)
    wide = x.detach().double().contiguous().requires_grad_()
    (expected,) = torch.autograd.grad(layer.double()(wide), wide, dy.double().contiguous())
    with mkldnn_bn.enable():
        (actual,) = torch.autograd.grad(layer.float()(x), x, dy)
    assert actual.stride()[1:] == stock.stride()[1:]
    assert_close(actual, expected, "simd")


def test_strided_statistics_are_updated_in_place():
    x, ours, stock = torch.randn(9, 3), torch.ones(2, 6), torch.ones(2, 3)
    F.batch_norm(x, *stock, training=True)
    with mkldnn_bn.enable(), recording() as records:
        F.batch_norm(x, *ours[:, ::2], training=True)
    assert len(records) == 1
    assert ours[:, 1::2].eq(1).all()
    assert_close(ours[:, ::2], stock, "stock")


@pytest.mark.parametrize("layer", range(3))
def test_shrunk_storage_raises(layer):
    model, x = network()
    with mkldnn_bn.enable():
        model[layer](x)
        x.untyped_storage().resize_(64)
        with pytest.raises(RuntimeError, match="storage of 64 bytes"):
            model[layer](x)


def test_one_models_refusal_of_transforms_spares_anothers_computed_weights():
    refusing = mkldnn_bn.convert(nn.Sequential(weight_norm(nn.Conv2d(32, 32, 3))), winograd=False)
    other, x = weight_norm(nn.Conv2d(32, 32, 3)), torch.randn(4, 32, 24, 24)
    for model, transforms in ((refusing, False), (other, True)):
        with mkldnn_bn.enable(), recording() as records:
            model(x).sum().backward()
        assert [record.engine == "winograd" for record in records] == [transforms] * 2


def test_threads_that_plan_at_once_get_the_right_results(fresh_plans):
    def work(batch):
        for size in (*range(1, 5), batch):
            results[batch] = conv(x[:size])

    conv, x, results = nn.Conv2d(32, 32, 3), torch.randn(4, 32, 24, 24), {}
    expected, threads = conv(x), [threading.Thread(target=work, args=[n]) for n in range(1, 5)]
    with mkldnn_bn.enable():
        for act in (threading.Thread.start, threading.Thread.join):
            list(map(act, threads))
    for batch in range(1, 5):
        assert_close(results[batch], expected[:batch], "stock")
