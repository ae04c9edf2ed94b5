"""Threads, forks and OpenMP settings; and how work is split on larger servers."""

import itertools
import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_matches, check, make_case, reference, run
from processes import run_forked, run_python
from splits import shared_lines, writers

import mkldnn_bn
from mkldnn_bn._native.geometry import Geometry
from mkldnn_bn.bench.cases import OTHER_SHAPES, RESNET50

SHAPE = (8, 20, 48, 48)


@pytest.mark.parametrize("engine", ["simd", "onednn"])
def test_concurrent_python_threads(engine):
    cases = [make_case(SHAPE, layout=layout) for layout in ("blocked8", "blocked8", "contiguous")]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: run(case, engine), cases * 8))
    for actual, expected in zip(results, [reference(case) for case in cases] * 8, strict=True):
        assert_matches(actual, expected)


def test_thread_count_may_change_between_forward_and_backward():
    case = make_case(SHAPE, layout="blocked8")
    for before, after in [(1, 5), (5, 2), (3, 1)]:
        torch.set_num_threads(before)

        def change(tensor, threads=after):
            torch.set_num_threads(threads)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, change):
            check(case, "onednn")


def test_kernels_release_the_gil():
    # With this interval, the other thread runs only when this one lets go.
    interval, inside, seen, stop = sys.getswitchinterval(), [], [], threading.Event()
    forward = mkldnn_bn._native.library._C.Plan.forward.__func__

    def watch():
        while not stop.wait(1e-4):
            seen.extend(inside)

    def profile(frame, event, function):
        if function is forward:
            inside[:] = [True] * (event == "c_call")

    thread, x = threading.Thread(target=watch), torch.randn(32, 64, 56, 56)
    sys.setswitchinterval(100)
    thread.start()
    sys.setprofile(profile)
    try:
        for _ in range(20):
            mkldnn_bn.batch_norm(x, None, None, training=True)
    finally:
        sys.setprofile(None)
        sys.setswitchinterval(interval)
        stop.set()
        thread.join()
    assert seen


@pytest.mark.parametrize(
    "variables",
    [
        {"OMP_THREAD_LIMIT": "1", "OMP_NUM_THREADS": "2"},
        {"OMP_THREAD_LIMIT": "3", "OMP_NUM_THREADS": "8"},
        {"OMP_DYNAMIC": "true", "OMP_NUM_THREADS": "16"},
        {"OMP_MAX_ACTIVE_LEVELS": "0", "OMP_NUM_THREADS": "2"},
    ],
)
def test_team_smaller_than_asked_for(variables):
    code = """
        import os
        from helpers import *
        for layout in LAYOUTS:
            for channels in (3, 12, 16):
                torch.set_num_threads(1)
                case = make_case((8, channels, 40, 40), layout=layout)
                expected = reference(case)
                for engine in ("simd", "onednn"):
                    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
                    results = run(case, engine)
                    torch.set_num_threads(1)
                    assert_matches(results, expected)

        # torch's own copy of oneDNN writes the results for a convolution's blocked output.
        x, dy = (torch.nn.Conv2d(16, 16, 1)(torch.randn(8, 16, 40, 40).to_mkldnn()) for _ in "xy")
        found = []
        for threads in (1, int(os.environ["OMP_NUM_THREADS"])):
            torch.set_num_threads(threads)
            y = mkldnn_bn.batch_norm(x, None, None, training=True)
            (dx,) = torch.autograd.grad(y, x, dy.detach())
            torch.set_num_threads(1)
            found.append(torch.stack([y.to_dense(), dx.to_dense()]))
        assert_close(*found, "onednn")
    """
    run_python(code, timeout=120, **variables)


def test_threads_follow_torch_and_share_its_openmp_runtime():
    code = """
        import mkldnn_bn._cli.info, os, threading, torch
        x = torch.randn(2, 1, 100000)
        def work(count):
            torch.set_num_threads(count)
            before = set(os.listdir("/proc/self/task"))
            mkldnn_bn.batch_norm(x, None, None, training=True)
            print(len(set(os.listdir("/proc/self/task")) - before))
        for count in (1, 5):
            thread = threading.Thread(target=work, args=(count,))
            thread.start()
            thread.join()
        print(len(mkldnn_bn._cli.info.openmp_runtimes()))
    """
    assert run_forked(code).stdout.split() == ["0", "4", "1"]


def test_forked_workers():
    code = """
        import os, threading
        from helpers import *
        from torch.utils.data import DataLoader
        case, stop = make_case((8, 20, 48, 48), layout="blocked8"), threading.Event()
        expected = check(case)
        def keep_busy():
            while not stop.is_set():
                run(case)
        thread = threading.Thread(target=keep_busy)
        thread.start()
        for _ in range(4):
            options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
            for output in DataLoader(range(2), collate_fn=lambda _: run(case)["output"], **options):
                assert_close(output, expected["output"], "simd")
        stop.set()
        thread.join()
        if os.fork() == 0:  # a child that keeps its parent's thread count
            mkldnn_bn.batch_norm(mkldnn_bn.to_blocked(case.input), None, None, training=True)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    run_forked(code, timeout=120)


@pytest.mark.parametrize(
    "before",
    [
        "mkldnn_bn.enable()",
        "mkldnn_bn.register_frozen(Fixed), mkldnn_bn.convert(Fixed(2048))",
        "mkldnn_bn.enable(), torch.group_norm(torch.randn(1, 16, 64, 64), 1)",  # serial in torch
        "mkldnn_bn.BatchNorm2d(16)(torch.randn(8, 16, 64, 64))",
    ],
)
def test_forked_child_can_use_several_threads(before):
    code = f"""
        import os, signal, torch, mkldnn_bn
        from models import Fixed
        torch.set_num_threads(3)
        {before}
        child = os.fork()
        signal.alarm(30)
        alone = len(os.listdir("/proc/self/task"))
        mkldnn_bn.BatchNorm2d(16)(torch.randn(8, 16, 64, 64))
        assert child or len(os.listdir("/proc/self/task")) == alone + 2
        assert torch.ones(1 << 20).sum() == 1 << 20
        assert not child or os.wait()[1] == 0
    """
    run_forked(code)


@pytest.mark.parametrize("with_sums", [True, False])
@pytest.mark.parametrize("threads", [2, 8, 56, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_thread_gets_much_more_than_its_share(isa, dtype, threads, with_sums):
    for shape in (*RESNET50, *OTHER_SHAPES):
        last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(shape))
        layouts = [(block, torch.contiguous_format) for block in (0, 8, 16)]
        for layout in layouts + [(0, last)] * (last is not None):
            geometry = Geometry.of(shape, dtype, *layout)
            shares = [share.work for share in geometry.native.split(threads, with_sums)]
            assert abs(sum(shares) - math.prod(geometry.size)) <= len(shares)
            if math.prod(shape) * dtype.itemsize > 1e6:
                assert max(shares) <= 1.25 * sum(shares) / threads, (shape, layout)


@pytest.mark.parametrize("threads", [8, 56, 128])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_no_thread_is_woken_for_nothing(isa, memory_format, threads):
    teams = set()
    for batch, channels, side in itertools.product([1, 2, 8, 32], [3, 24, 64, 960], [1, 7, 16, 56]):
        shape = (batch, channels, side, side)
        native = Geometry.of(shape, torch.float32, 0, memory_format).native
        for split in native.split(threads, True), native.split(threads, False):
            assert all(share.work for share in split), shape
            assert len(split) == threads or math.prod(shape) < 2**19, shape
            teams.add(len(split))
    assert teams == {1, threads}


@pytest.mark.parametrize("threads", [8, 56, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "memory_format"),
    [
        *[((8, channels, 56, 56), torch.channels_last) for channels in (3, 24, 64, 144)],
        *[((batch, 2048, 7, 7), torch.channels_last) for batch in (1, 32)],
        *[((batch, 64, 56, 56), torch.contiguous_format) for batch in (1, 8)],
    ],
    ids=str,
)
def test_no_cache_line_has_two_writers(isa, shape, memory_format, dtype, threads):
    native = Geometry.of(shape, dtype, 0, memory_format).native
    for with_sums in True, False:
        writer = writers(native.split(threads, with_sums), math.prod(shape))
        assert shared_lines(writer, dtype) == 0


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("channels", [1, 3, 64, 257])
def test_merging_sums_does_not_grow_with_the_tensor(channels, memory_format):
    """It is the one step besides per-channel arithmetic that a single thread may be left with."""
    for size in ((32, 56), (3200, 56), (1, 20000)):
        shape = (size[0], channels, size[1], size[1])
        assert Geometry.of(shape, torch.float32, 0, memory_format).native.chunks() <= 2 * 768


def test_workers_take_the_callers_treatment_of_subnormal_numbers():
    torch.set_num_threads(2)
    layer = mkldnn_bn.BatchNorm2d(16).eval()
    x = torch.full((8, 16, 64, 64), 1e-40)
    assert layer(x).all()  # OpenMP's threads have now started
    torch.set_flush_denormal(True)
    try:
        flushed = layer(x)
    finally:
        torch.set_flush_denormal(False)
    assert not flushed.any()
    assert layer(x).all()
    assert (x * 2).all()  # torch's own ops find the threads as they were
