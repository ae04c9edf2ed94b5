"""torch.compile, TorchScript, fx, export, ONNX and the profiler."""

import copy
import io

import onnxruntime
import pytest
import torch
from helpers import assert_close, assert_same_step, assert_state_is, both, images, state_of
from models import small_net
from processes import run_forked
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import mkldnn_bn
from mkldnn_bn._core.settings import recording

modes = pytest.mark.parametrize("training", [True, False])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def without(names, layer):
    for name in names:
        setattr(layer, name, None)
    return layer


@pytest.mark.parametrize(
    ("training", "dynamic", "memory_format"),
    [
        (True, False, torch.contiguous_format),
        (True, True, torch.channels_last),
        (False, False, torch.channels_last),
    ],
)
def test_compiled_model_runs_our_kernels(training, dynamic, memory_format):
    model = small_net().to(memory_format=memory_format)
    model[1].momentum = None
    ours, stock = both(model, training)
    compiled = torch.compile(ours, fullgraph=True, dynamic=dynamic)
    for step in range(3):
        x = images(4 + step * dynamic, 6).contiguous(memory_format=memory_format)
        with (
            recording() as records,
            torch.compiler.set_stance("fail_on_recompile" if step else "default"),
        ):
            assert_same_step(ours, stock, x, call=compiled)
        assert [(r.direction, r.engine) for r in records] == [
            *[("forward", "simd")] * 4,
            *[("backward", "simd")] * 4,
        ]
        assert [r.activation for r in records[:4]].count(None) == 1


@pytest.mark.filterwarnings("ignore:Dynamo:UserWarning")
def test_graph_break_between_a_layer_and_its_sum():
    class Printing(nn.Sequential):
        def forward(self, x):
            y = self[1](self[0](x))
            if len(self) > 2:
                print(end="")
            return torch.relu(y + x)

    blocks = (
        Printing(nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3), *[nn.Identity()] * more)
        for more in (0, 1, 1)
    )
    ours, stock = both(nn.Sequential(*blocks))
    compiled = torch.compile(ours, backend="eager")
    for _ in range(2):
        assert_same_step(ours, stock, images(), call=compiled)


def test_compiled_layer_takes_any_size_without_recompiling():
    ours, stock = both(nn.BatchNorm2d(3))
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_step(ours, stock, images(4, 5), call=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(ours, stock, images(7, 9), call=compiled)


def test_compile_under_autocast():
    eager = mkldnn_bn.convert(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU()))
    ours = copy.deepcopy(eager)
    with torch.autocast("cpu", torch.bfloat16):
        compiled = torch.compile(ours, fullgraph=True)
        assert_same_step(ours, eager, torch.randn(16, 4), "bfloat16", call=compiled)


@modes
@pytest.mark.parametrize("absent", [(), ("weight",), ("bias",), ("weight", "bias")])
def test_compiled_output_has_the_strides_it_was_traced_with(absent, training):
    ours, stock = both(without(absent, nn.BatchNorm1d(5)), training)
    compiled = torch.compile(
        lambda x: ours(x.transpose(1, 2)).view(-1), fullgraph=True, backend="aot_eager"
    )
    x = torch.randn(4, 3, 5, dtype=torch.float64)
    assert_close(compiled(x), stock(x.transpose(1, 2)).reshape(-1), "float64")
    assert_same_step(ours, stock, x.transpose(1, 2), call=torch.compile(ours, backend="aot_eager"))


def test_compiled_layer_obeys_the_contexts_and_options():
    layer = mkldnn_bn.BatchNorm1d(3, skip_nonfinite=True)
    compiled, x = torch.compile(layer, fullgraph=True, backend="aot_eager"), torch.randn(8, 3)
    compiled(x)
    before = state_of(layer)
    assert layer.num_batches_tracked == 1
    compiled(x / 0)
    with mkldnn_bn.no_stats_update():
        compiled(x)
    mkldnn_bn.freeze(layer)
    with mkldnn_bn.engine("onednn"), recording() as records:
        compiled(x)
    assert records[0].engine == "onednn"
    assert_state_is(layer, before)


def test_compile_takes_the_function_and_blocked_input():
    def function(x):
        y = mkldnn_bn.batch_norm(
            mkldnn_bn.to_blocked(x), None, None, training=True, activation="relu"
        )
        return mkldnn_bn.to_dense(y)

    x = images()
    assert_close(
        torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x), "float64"
    )


@modes
@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_ops_pass_opcheck(memory_format, activation, training):
    x = torch.randn(4, 3, 5, 2).contiguous(memory_format=memory_format)
    operands = [x, torch.randn(3), torch.randn(3), torch.randn(x.shape)]
    running = (None, None) if training else (torch.randn(3), torch.rand(3))
    options = (training, 1e-5, activation, 0.01, "auto")
    leaves = [t.clone().requires_grad_() for t in operands]
    ops = torch.ops.mkldnn_bn
    results = torch.library.opcheck(ops.batch_norm.default, (*leaves, *running, *options))
    y, statistics = ops.batch_norm(*operands, *running, *options)
    arguments = (*operands, torch.randn_like(y), statistics, [True, True, False, True], *options)
    results |= torch.library.opcheck(ops.batch_norm_backward.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_raw_ops_check_their_arguments():
    x, ops = torch.randn(4, 3), torch.ops.mkldnn_bn
    options = (False, 1e-5, None, 0.01, "auto")
    for mean in (None, torch.ones(0), torch.ones(2), torch.ones(3).double()):
        with pytest.raises(RuntimeError, match="running_mean"):
            ops.batch_norm(x, None, None, None, mean, torch.ones(3), *options)
    with pytest.raises(RuntimeError, match="residual must have shape"):
        ops.batch_norm(x, None, None, x[:1], x[0], x[1], *options)
    good = torch.ones(2, 3).double()
    for grad, statistics in [(x[:2], good), (x.double(), good), (x, good[:1]), (x, good.float())]:
        with pytest.raises(RuntimeError, match="must have shape"):
            ops.batch_norm_backward(x, None, None, None, grad, statistics, [True] * 4, *options)
    with pytest.raises(RuntimeError, match="cannot run"):
        ops.batch_norm_backward(
            x, *[None] * 3, x, good, [True] * 4, False, 1e-5, "relu", 0, "onednn"
        )


def test_dispatch_modes_see_the_call():
    layer, x = mkldnn_bn.BatchNorm1d(3, track_running_stats=False), torch.randn(8, 3)
    graph = make_fx(lambda x: layer(x))(torch.randn(8, 3))
    assert torch.equal(graph(x), layer(x))


def reloaded(scripted):
    buffer = io.BytesIO()
    torch.jit.save(scripted, buffer)
    return torch.jit.load(io.BytesIO(buffer.getvalue()))


SCRIPTERS = {
    "script": lambda model, x: torch.jit.script(model),
    "trace": lambda model, x: torch.jit.trace(model, x, check_trace=False),
}


@modes
@pytest.mark.parametrize("how", SCRIPTERS)
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("absent", [(), ("weight",), ("bias",), ("weight", "bias")])
def test_torchscript_differentiates_over_repeated_runs(absent, momentum, how, training):
    model = small_net()
    for layer in (model[1], model[3].bn2):
        without(absent, layer).momentum = momentum
    ours, stock = both(model, training)
    scripted = reloaded(SCRIPTERS[how](ours, images()))
    scripted.load_state_dict(stock.state_dict())
    for _ in range(5):
        assert_same_step(scripted, stock, images())


@modes
@pytest.mark.parametrize("how", SCRIPTERS)
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("absent", [(), ("weight",), ("bias",), ("weight", "bias")])
def test_torchscript_with_an_empty_batch(absent, momentum, how, training):
    layer = mkldnn_bn.BatchNorm2d(3, momentum=momentum, activation="silu").double()
    scripted = reloaded(SCRIPTERS[how](without(absent, layer).train(training), images()))
    for batch in (0, 0, 0, 0, 4, 4, 4, 0):
        x, before = images(batch).requires_grad_(), state_of(scripted)
        dx, *others = torch.autograd.grad(scripted(x).sum(), [x, *scripted.parameters()])
        assert dx.shape == x.shape
        if batch == 0:
            assert all(gradient.tolist() == [0, 0, 0] for gradient in others)
            assert torch.equal(scripted.running_var, before["running_var"])


def test_scripted_layer_keeps_its_options():
    options = {"activation": nn.LeakyReLU(0.3), "skip_nonfinite": True, "momentum": 1}
    layer = mkldnn_bn.BatchNorm2d(3, **options).double()
    scripted, x, residual = reloaded(torch.jit.script(layer)), images(), images()
    assert_close(scripted(x, residual), layer(x, residual), "float64")
    scripted(x / 0)
    torch.testing.assert_close(scripted.state_dict(), layer.state_dict())
    assert_close(torch.jit.script(mkldnn_bn.freeze(layer))(x), layer(x), "float64")


def test_scripting_leaves_the_model_unchanged_and_runs_without_the_package(tmp_path):
    ours, _ = both(small_net())
    before, state = [(m, type(m)) for m in ours.modules()], state_of(ours)
    torch.jit.script(ours).save(tmp_path / "model.pt")
    assert [(m, type(m)) for m in ours.modules()] == before
    assert_state_is(ours, state)
    code = """
        import sys, torch
        torch.jit.load(sys.argv[1])(torch.randn(2, 3, 4, 4).double())
        assert "mkldnn_bn" not in sys.modules
    """
    run_forked(code, tmp_path / "model.pt")


@modes
def test_fx_treats_our_layers_as_leaves(training):
    ours, stock = both(small_net(), training)
    graph = torch.fx.symbolic_trace(ours)
    called = [graph.get_submodule(n.target) for n in graph.graph.nodes if n.op == "call_module"]
    assert sum(isinstance(module, mkldnn_bn.BatchNorm2d) for module in called) == 4
    assert_close(graph(x := images()), stock(x), "model")


def test_fx_runs_a_hook_once_and_records_the_function():
    model = nn.Sequential(mkldnn_bn.BatchNorm2d(3).double())
    model[0].register_forward_hook(lambda module, args, output: output * 2)
    assert torch.equal(torch.fx.symbolic_trace(model)(x := images()), model(x))

    def function(x):
        return mkldnn_bn.batch_norm(x, None, None, training=True, activation="relu")

    assert torch.equal(torch.fx.symbolic_trace(function)(x), function(x))


@modes
@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_standard_ops(strict, training):
    model = small_net()
    model[1].momentum = None
    ours, stock = both(model, training)
    shapes = ({0: torch.export.Dim("batch", min=2)},)
    program = torch.export.export(ours, (images(),), dynamic_shapes=shapes, strict=strict)
    targets = [str(node.target) for node in program.graph.nodes]
    assert targets.count("aten.batch_norm.default") == 4
    assert not any("mkldnn_bn" in target for target in targets)
    exported = program.module()
    assert_close(exported(x := images(6)), stock(x), "model")
    state = exported.state_dict()
    torch.testing.assert_close(state, {name: stock.state_dict()[name] for name in state})


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export_runs_in_onnxruntime(dynamo, tmp_path):
    model = nn.Sequential(small_net(), mkldnn_bn.BatchNorm2d(4, activation="hardswish"))
    ours, x = both(model, training=False)[0].float(), images().float()
    torch.onnx.export(ours, (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo)
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(y), ours(x), "stock")


def test_profiler_names_our_calls():
    with torch.profiler.profile() as profile:
        mkldnn_bn.BatchNorm2d(3)(mkldnn_bn.to_blocked(images().float())).data.sum().backward()
    names = {event.name for event in profile.events()}
    assert {"mkldnn_bn::forward", "mkldnn_bn::backward", "mkldnn_bn::reorder"} <= names
