"""SyncBatchNorm in real processes, on loopback. The checks are in distributed_worker.py."""

import pytest
import torch
from helpers import ROOT
from processes import run_ranks, torchrun

import mkldnn_bn

WORKER = ROOT / "tests/distributed/distributed_worker.py"
CHECKS = [
    "whole_batch",
    "subgroups",
    "data_parallel",
    "hook_on_one_rank",
    "other_collectives",
    "changed_timeout",
    "collectives",
    "refusals",
    "mismatches",
    "other_code",
    "stages",
    "masks",
    "lost_rank",
]
EXITS = """
import atexit, os, time, torch

def new_threads():
    return set(os.listdir("/proc/self/task")) - before

@atexit.register  # which runs after the package's
def report():
    for _ in range(100):  # a thread that has been joined stays in the list for a moment
        time.sleep(0.05 * bool(new_threads()))
    os.write(1, b"left %d threads\\n" % len(new_threads()))

import mkldnn_bn

torch.distributed.init_process_group("gloo")
before = set(os.listdir("/proc/self/task"))
mkldnn_bn.SyncBatchNorm(3)(torch.randn(4, 3))
assert new_threads()
"""


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_act_as_one_process(ranks):
    output = run_ranks(ranks, WORKER, *CHECKS)
    counts = [output.count(f"passed {name}\n") for name in CHECKS]
    assert counts == [ranks] * (len(CHECKS) - 1) + [ranks - 1]


def test_compiled_ranks_act_as_one_process():
    assert run_ranks(2, WORKER, "compiled").count("passed compiled\n") == 2


def test_ranks_that_have_made_different_numbers_of_groups_still_meet():
    assert run_ranks(2, WORKER, "group_of_one_rank").count("passed") == 2


def test_layers_leave_no_thread_running_at_exit(tmp_path):
    """One of gloo's would abort the process in some runs."""
    (script := tmp_path / "exits.py").write_text(EXITS)
    assert torchrun(2, script).count("left 0 threads") == 2


def test_example_trains():
    output = run_ranks(2, ROOT / "examples/distributed.py")
    losses = [float(line.split()[-1]) for line in output.splitlines() if "loss" in line]
    assert losses[-1] < losses[0] / 2


def test_scripted_layer_refuses_to_train():
    scripted, x = torch.jit.script(mkldnn_bn.SyncBatchNorm(3)), torch.randn(4, 3)
    with pytest.raises(torch.jit.Error, match="cannot share statistics"):
        scripted(x)
    torch.testing.assert_close(scripted.eval()(x), x)
