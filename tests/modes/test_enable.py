"""`enable()` puts our kernels under torch's own batch norm, and changes nothing else about it."""

import copy
import itertools
import pickle
from dataclasses import replace

import pytest
import torch
from helpers import (
    DTYPES,
    HALVES,
    assert_close,
    assert_matches,
    assert_same_step,
    evaluate,
    images,
    make_case,
    randomised,
    reference,
    step_results,
    to_layout,
    unfused,
)
from models import small_net
from processes import run_forked, run_python
from torch import nn
from torch.nn import functional as F

import mkldnn_bn
from mkldnn_bn._core.settings import recording

BOTH = [("forward", "simd"), ("backward", "simd")]


def engines(records):
    return [(record.direction, record.engine) for record in records]


def run_stock(case, batch_norm=F.batch_norm):
    def laid_out(tensor):
        return to_layout(tensor.clone(), case.layout if tensor.dim() > 2 else "as_is")

    return {**evaluate(case, unfused(case, batch_norm), laid_out), "engine": "simd"}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_stock_function_matches_the_formula(dtype, layout, training):
    means = [0.5] if dtype in HALVES else [0.5, 1000]
    for shape, mean in itertools.product(
        [(32, 5), (7, 19, 9), (8, 20, 60, 50), (2, 3, 4, 5, 6)], means
    ):
        case = make_case(shape, dtype=dtype, layout=layout, training=training, mean=mean)
        with mkldnn_bn.enable(), recording() as records:
            assert_matches(run_stock(case), reference(case))
        assert engines(records) == BOTH


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_statistics_that_were_rounded_for_saving_are_recovered(dtype):
    """Hooks that copy the saved tensors leave backward with no more than torch would have."""
    mean = 1000 if dtype == torch.float32 else 3
    case = make_case((8, 4, 60, 50), dtype=dtype, vector_dtype=dtype, mean=mean)
    case = replace(case, grad=case.grad + 1)
    with mkldnn_bn.enable(), torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):
        assert_matches(run_stock(case), reference(case))


def test_backward_uses_the_statistics_that_it_is_given():
    x, dy, weight = images(), images(), torch.rand(3).double()

    def gradients():
        _, mean, invstd = torch.native_batch_norm(x, weight, None, None, None, True, 0.1, 1e-5)
        saved = (mean.add_(1), invstd.mul_(2), True, 1e-5, [True] * 3)
        return torch.ops.aten.native_batch_norm_backward(dy, x, weight * 3, None, None, *saved)

    expected = gradients()
    with mkldnn_bn.enable():
        for pair in zip(gradients(), expected, strict=True):
            assert_close(*pair, "float64")


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("first", [True, False])
def test_forward_and_backward_may_fall_on_either_side(first, training):
    def batch_norm(*args):
        (mkldnn_bn.enable if first else mkldnn_bn.disable)()
        output = F.batch_norm(*args)
        (mkldnn_bn.disable if first else mkldnn_bn.enable)()
        return output

    case = make_case((6, 5, 4, 3), training=training)
    with recording() as records:
        assert_matches(run_stock(case, batch_norm), reference(case), "stock")
    assert engines(records) == (BOTH[:1] if first else BOTH[1:])


class Custom(nn.BatchNorm2d):
    pass


class Tagged(torch.Tensor):
    pass


USES = {
    "layer": lambda: nn.BatchNorm2d(3),
    "no_parameters": lambda: nn.BatchNorm2d(3, affine=False, track_running_stats=False),
    "subclass": lambda: Custom(3),
    "instance_norm": lambda: nn.InstanceNorm2d(3, affine=True, track_running_stats=True),
    "torchscript": lambda: torch.jit.script(nn.BatchNorm2d(3)),
}


@pytest.mark.parametrize("kind", [torch.Tensor, Tagged])
@pytest.mark.parametrize("name", USES)
def test_it_reaches_every_use_of_the_op(name, kind):
    layer, x = randomised(USES[name]()), images().as_subclass(kind)
    ours, expected = copy.deepcopy(layer), step_results(layer, x)
    with mkldnn_bn.enable(), recording() as records, torch.profiler.profile() as profile:
        actual = step_results(ours, x)
    assert engines(records) == BOTH
    assert {"mkldnn_bn::forward", "mkldnn_bn::backward"} <= {e.name for e in profile.events()}
    assert type(actual[0]) is type(expected[0])
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, "float64")


def test_model_stays_stock_and_explain_shows_the_engine():
    model = small_net()
    assert {row.engine for row in mkldnn_bn.explain(model, images().float())} == {"torch"}
    with mkldnn_bn.enable():
        assert {row.engine for row in mkldnn_bn.explain(model, images().float())} == {"simd"}
        output = model(images().float())
        assert b"mkldnn_bn" not in pickle.dumps((model, output.grad_fn.name()))
        saved = torch.native_batch_norm(images(), None, None, None, None, True, 0.1, 1e-5)
        assert b"mkldnn_bn" not in pickle.dumps(copy.deepcopy(saved))


TRANSFORMS = {
    "hessian": lambda f, x: torch.func.hessian(lambda x: f(x).sin().sum())(x),
    "vmap": lambda f, x: torch.func.vmap(torch.func.grad(lambda x: f(x).sin().sum()))(
        torch.stack([x, -x])
    ),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.sin(),))[1],
    "batched": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "double": lambda f, x: torch.autograd.functional.hessian(lambda x: f(x).sin().sum(), x),
    "export": lambda f, x: torch.export.export(f, (x,)).module()(x),
    "trace": lambda f, x: torch.jit.trace(f, x)(x * 2),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_give_what_they_give_in_stock(name):
    layer, x = randomised(nn.BatchNorm2d(3, track_running_stats=False)), images(2, 2)
    expected = TRANSFORMS[name](layer, x)
    with mkldnn_bn.enable():
        assert_close(TRANSFORMS[name](layer, x), expected, "float64")


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_model_computes_the_same(backend):
    stock = randomised(small_net())
    ours = copy.deepcopy(stock)
    with mkldnn_bn.enable():
        assert_same_step(
            ours, stock, images(), call=torch.compile(ours, backend=backend, fullgraph=True)
        )


@pytest.mark.parametrize(
    "change",
    [
        {"input": torch.ones(4, 3, dtype=torch.int64)},
        {"weight": torch.ones(3).double()},
        {"weight": torch.ones(2)},
    ],
)
def test_bad_call_raises_what_it_raises_in_stock(change):
    arguments = {
        "input": torch.ones(4, 3),
        "running_mean": torch.zeros(3),
        "running_var": torch.ones(3),
    }
    with pytest.raises(RuntimeError) as stock:
        F.batch_norm(**{**arguments, **change}, training=True)
    with mkldnn_bn.enable(), pytest.raises(stock.type) as ours:
        F.batch_norm(**{**arguments, **change}, training=True)
    assert str(ours.value) == str(stock.value)
    assert not arguments["running_mean"].any()


def test_switching_is_silent_and_safe_beside_busy_threads():
    code = """
        import threading, warnings, torch, mkldnn_bn
        warnings.simplefilter("error")
        layer, x = torch.nn.BatchNorm1d(3), torch.randn(9, 3)
        for _ in range(3):
            with mkldnn_bn.enable():
                layer(x)
        def work():
            for _ in range(300):
                torch.nn.BatchNorm1d(3)(x).sum().backward()
        mkldnn_bn.enable()
        assert torch._C._dispatch_dump("aten::native_batch_norm").count("dispatcher.cpp") == 1
        thread = threading.Thread(target=work)
        thread.start()
        while thread.is_alive():
            mkldnn_bn.disable(), mkldnn_bn.enable()
    """
    assert run_python(code).stderr == ""


def test_function_mode_sees_nothing_of_our_kernel():
    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    layer, x, seen = torch.jit.script(nn.BatchNorm2d(3)), images().float(), []
    with mkldnn_bn.enable(), recording() as records, Watching():
        layer(x)
    assert (len(records), torch.empty_strided in seen) == (1, False)


def test_scripted_task_and_forked_child_do_not_hang(tmp_path):
    (script := tmp_path / "tasks.py").write_text("""
import os, torch, mkldnn_bn
mkldnn_bn.enable()
torch.ones(1 << 22).sum()  # torch starts OpenMP's threads
if os.fork() == 0:
    torch.nn.functional.batch_norm(torch.empty(1, 30000), *[torch.ones(30000)] * 2)
    os._exit(0)
def task(x):
    return torch.nn.functional.batch_norm(x, None, None, training=True)
@torch.jit.script
def start(x):
    return torch.jit.fork(task, x * 2)
print(os.wait()[1], len(torch.jit.wait(start(torch.randn(9, 3)))))
""")
    assert run_forked(script, timeout=120).stdout.split() == ["0", "9"]


@pytest.mark.parametrize("off", ["convolutions", "norms", "arena"])
def test_each_part_has_a_switch(off):
    def parts_that_run():
        with recording() as records:
            model(x).sum().backward()
        before, block = mkldnn_bn.cache_info().live_bytes, torch.empty(1 << 20)
        found = {"convolutions" if record.is_convolution else "norms" for record in records}
        return found | (
            {"arena"} if mkldnn_bn.cache_info().live_bytes >= before + block.nbytes else set()
        )

    model, x = nn.Sequential(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32)), torch.randn(4, 32, 24, 24)
    with mkldnn_bn.enable():
        with mkldnn_bn.enable(**{off: False}):
            assert parts_that_run() == {"convolutions", "norms", "arena"} - {off}
        assert parts_that_run() == {"convolutions", "norms", "arena"}


@pytest.mark.parametrize("shape", [(64, 64, 3, 3), (64, 64, 1, 1), (64, 32, 2, 1, 2), (2, 4, 9, 9)])
def test_channels_last_group_norm_whose_input_needs_no_gradient(shape):
    """Before 2.14, torch's own backward crashes."""
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    x, dy = torch.empty(shape, memory_format=layout).normal_(), torch.randn(shape)
    ours, exact = nn.GroupNorm(2, shape[1]), nn.GroupNorm(2, shape[1]).double()
    with mkldnn_bn.enable():
        ours(x).backward(dy)
    exact(x.to(torch.float64, memory_format=torch.contiguous_format)).backward(dy.double())
    assert_close(ours.weight.grad, exact.weight.grad, "simd")
    assert_close(ours.bias.grad, exact.bias.grad, "simd")
