"""PyTorch's own OpInfo and ModuleInfo samples for the norms and the convolutions.

They run in a process of their own, because importing `torch.testing._internal` changes torch's
global flags.
"""

import copy
from pathlib import Path

import torch
from helpers import assert_close
from processes import run_forked
from tolerances import ELEMENTWISE

import mkldnn_bn
from mkldnn_bn._core.settings import recording


def compare(ours, theirs, our_leaves, their_leaves):
    torch.testing.assert_close(ours, theirs, **ELEMENTWISE["float64"])
    grad = torch.randn_like(theirs)
    if their_leaves:
        actual = torch.autograd.grad(ours, our_leaves, grad)
        expected = torch.autograd.grad(theirs, their_leaves, grad)
        torch.testing.assert_close(actual, expected, **ELEMENTWISE["float64"])


def check_op_samples():
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.full_name == "nn.functional.batch_norm")
    for sample in info.sample_inputs("cpu", torch.float64, requires_grad=True):
        arguments = [copy.deepcopy((sample.input, *sample.args)) for _ in range(2)]
        ours = mkldnn_bn.batch_norm(*arguments[0], **sample.kwargs)
        theirs = torch.nn.functional.batch_norm(*arguments[1], **sample.kwargs)
        leaves = [[t for t in each if t is not None and t.requires_grad] for each in arguments]
        compare(ours, theirs, *leaves)
        torch.testing.assert_close(*arguments)
        yield


def check_module_samples():
    from torch.testing._internal.common_modules import module_db

    for info in (info for info in module_db if info.name.startswith("nn.BatchNorm")):
        for training in (True, False):
            options = {"dtype": torch.float64, "requires_grad": True, "training": training}
            for sample in info.module_inputs_func(info, device="cpu", **options):
                built, (x,) = sample.constructor_input, sample.forward_input.args
                ours, theirs = (
                    cls(*built.args, **built.kwargs).double().train(training)
                    for cls in (getattr(mkldnn_bn, info.module_cls.__name__), info.module_cls)
                )
                compare(ours(x), theirs(x), [x, *ours.parameters()], [x, *theirs.parameters()])
                for pair in zip(ours.buffers(), theirs.buffers(), strict=True):
                    assert_close(*pair, "float64")
                yield


def results_of(function, args, kwargs):
    """The outputs, their gradients and the arguments afterwards."""
    function, args, kwargs = copy.deepcopy((function, args, kwargs))
    state = (
        function.state_dict(keep_vars=True).values()
        if isinstance(function, torch.nn.Module)
        else ()
    )
    tensors = [t for t in (*args, *kwargs.values(), *state) if isinstance(t, torch.Tensor)]
    outputs = function(*args, **kwargs)
    output = outputs[0] if isinstance(outputs, tuple) else outputs
    leaves = [t for t in tensors if t.requires_grad]
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    gradients = torch.autograd.grad(output, leaves, weights, allow_unused=True) if leaves else ()
    return outputs, gradients, tensors


def samples_of_stock():
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    options = {"dtype": torch.float64, "requires_grad": True}
    names = ("nn.functional.batch_norm", "nn.functional.instance_norm", "native_batch_norm")
    for info in (op for op in op_db if op.full_name in names):
        for sample in info.sample_inputs("cpu", **options):
            yield info.op, (sample.input, *sample.args), sample.kwargs
    for info in module_db:
        for training in (True, False) * info.name.startswith(("nn.BatchNorm", "nn.InstanceNorm")):
            for sample in info.module_inputs_func(info, device="cpu", training=training, **options):
                built = sample.constructor_input
                module = info.module_cls(*built.args, **built.kwargs).double().train(training)
                yield module, sample.forward_input.args, {}


def check_samples_under_enable():
    for sample in samples_of_stock():
        expected = results_of(*sample)
        with mkldnn_bn.enable(), recording() as records:
            torch.testing.assert_close(results_of(*sample), expected, **ELEMENTWISE["float64"])
        yield bool(records)


def enlarged(sample):
    """A sample with 16 times the channels, and at least 4 images of thrice the side."""
    weight, bias = (*sample.args, None)[:2]
    x = sample.input if sample.input.dim() == weight.dim() else sample.input[None]
    shape = (max(len(x), 4) if len(x) else 0, 16 * x.shape[1], *(3 * n for n in x.shape[2:]))
    weight = torch.randn(16 * weight.shape[0], 16 * weight.shape[1], *weight.shape[2:])
    bias = None if bias is None else torch.randn(16 * len(bias))
    return [t if t is None else t.requires_grad_() for t in (torch.randn(shape), weight, bias)]


def check_convolution_samples():
    from torch.testing._internal.common_methods_invocations import op_db

    torch.manual_seed(0)
    mkldnn_bn.enable(convolutions=False)  # the references then recycle their memory too
    for info in (op for op in op_db if op.full_name.startswith("nn.functional.conv")):
        for sample in info.sample_inputs("cpu", torch.float32):
            tensors = enlarged(sample)
            wide = [t if t is None else t.detach().double().requires_grad_() for t in tensors]
            with mkldnn_bn.enable(), recording() as records:
                actual = results_of(info.op, tensors, sample.kwargs)
            if ran := any(record.engine != "torch" for record in records):
                expected = results_of(info.op, wide, sample.kwargs)
                for pair in zip((actual[0], *actual[1]), (expected[0], *expected[1]), strict=True):
                    assert_close(*pair, "simd", f"{info.name} {sample.kwargs}")
            assert actual[0].stride() == info.op(*tensors, **sample.kwargs).stride()
            yield ran


def test_samples_pass():
    norm_ops, norm_modules, enabled_norms, convolutions = map(
        int, run_forked(Path(__file__)).stdout.split()
    )
    assert norm_ops >= 10
    assert norm_modules >= 30
    assert enabled_norms >= 70
    assert convolutions >= 60


if __name__ == "__main__":
    print(len(list(check_op_samples())), len(list(check_module_samples())))
    print(sum(check_samples_under_enable()), sum(check_convolution_samples()))
