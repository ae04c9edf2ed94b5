"""PyTorch's own OpInfo and ModuleInfo samples for batch norm.

They run in a process of their own, because importing `torch.testing._internal` changes torch's
global flags.
"""

import copy

import torch
from helpers import assert_close, run_python
from tolerances import ELEMENTWISE

import mkldnn_bn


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


def test_samples_pass_with_gradients():
    code = """
        from test_torch_samples import *
        print(len(list(check_op_samples())), len(list(check_module_samples())))
    """
    ops, modules = map(int, run_python(code).stdout.split())
    assert ops >= 10
    assert modules >= 30
