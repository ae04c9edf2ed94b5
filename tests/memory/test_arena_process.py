"""The arena among the rest of a process: limits, forks, other allocators and other torches."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import ROOT
from measuring import MEASURING
from processes import run_forked, run_python


def test_memory_levels_off():
    code = """
        def growth(shapes, kind):
            sizes = []
            for shape in shapes:
                x = kind(torch.ones(shape, requires_grad=True))
                y = mkldnn_bn.BatchNorm1d(shape[1])(x)
                mkldnn_bn.to_dense(y).sum().backward()
                del x, y
                sizes.append(megabytes("VmRSS"))
            half = len(sizes) // 2
            return max(sizes[half:]) - max(sizes[:half])
        small = [(2 + i % 10, 1 + i // 10 % 20, 1 + i // 200) for i in range(5000)]
        random.seed(0)
        random.shuffle(small)
        large = [(4, 16, random.randrange(5000, 100000)) for _ in range(200)]
        print(growth(small, mkldnn_bn.to_blocked), growth(large, lambda x: x))
        print(mkldnn_bn.cache_info().idle_bytes / 2**20)
    """
    result = run_forked(MEASURING + code)
    small, large, idle = map(float, result.stdout.split())
    assert small < 8
    assert large < 25  # one block of the largest size
    assert idle < 2 * 3 * 25  # twice the three that are ever live together


def test_running_out_of_memory_returns_the_idle_part_and_then_raises():
    code = """
        as_after_a_step(400)
        layer, x = mkldnn_bn.BatchNorm1d(4), torch.ones(400, 4, 1 << 16)
        first, second = layer(x[:290]), layer(x[:10])
        del first
        limit_address_space(200)
        y = layer(x)
        assert mkldnn_bn.cache_info().live_bytes == 410 << 20
        assert mkldnn_bn.cache_info().idle_bytes < 2 << 20
        with pytest.raises(torch.OutOfMemoryError, match="could not allocate"):
            layer(x)
        print(int(layer.num_batches_tracked))
    """
    assert run_forked(MEASURING + code).stdout == "3\n"


@pytest.mark.parametrize("switch", ["enable", "disable"])
def test_idle_memory_gives_way_to_torch(switch):
    code = f"""
        as_after_a_step(400)
        mkldnn_bn.{switch}()
        layer, x = mkldnn_bn.BatchNorm1d(4), torch.ones(100, 4, 1 << 16)
        outputs = [layer(x) for _ in range(7)]
        del outputs[::2]
        assert mkldnn_bn.cache_info().idle_bytes >= 400 << 20
        limit_address_space(100)
        large = block(400)
        with pytest.raises(RuntimeError, match="DefaultCPUAllocator: can't allocate memory"):
            block(400)
        print(int(large[-1]))
    """
    assert run_forked(MEASURING + code).stdout == "1\n"


def test_kernel_may_take_idle_memory_when_little_is_spare():
    code = """
        block(1), as_after_a_step(400)
        limit_address_space(1200)
        mkldnn_bn.set_cache_limit(None)  # which measures again
        mkldnn_bn.enable()
        block(400)
        _, idle, limit = mkldnn_bn.cache_info()
        assert 400 << 20 <= idle <= limit <= 610 << 20
        assert megabytes("LazyFree", "smaps_rollup") > 380
        assert block(400).min() == 1
    """
    run_forked(MEASURING + code)


def test_forked_child_gets_no_idle_memory_and_the_parent_keeps_its_huge_pages():
    code = """
        torch.set_num_threads(1)
        as_after_a_step(400)
        mkldnn_bn.enable()
        shared = block(100)
        block(300)
        resident, huge = megabytes("RssAnon"), megabytes("AnonHugePages", "smaps_rollup")
        wait, go = os.pipe()
        if (child := os.fork()) == 0:
            fine = mkldnn_bn.cache_info().idle_bytes == 0 and megabytes("RssAnon") < resident - 290
            os.read(wait, 1)
            os._exit(0 if fine and shared.max() == 1 and block(350).min() == 1 else 1)
        assert mkldnn_bn.cache_info().idle_bytes == 300 << 20
        shared += 1
        del shared
        again = block(400)
        os.write(go, b"x")
        assert os.waitpid(child, 0)[1] == 0
        assert megabytes("AnonHugePages", "smaps_rollup") >= 0.9 * huge
        if os.fork() == 0:  # what was idle at the first fork is inherited now that it is live
            os._exit(int(again.min() != 1))
        assert os.wait()[1] == 0
    """
    run_forked(MEASURING + code)


def test_arena_steps_around_memory_that_is_not_its_own():
    code = """
        import mmap
        mkldnn_bn.enable()
        first = block(2)
        libc, wish = ctypes.CDLL(None), first.data_ptr() + (4 << 20)
        libc.mmap.restype = ctypes.c_void_p
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        assert libc.mmap(ctypes.c_void_p(wish), 4096, 3, flags, -1, 0) == wish
        others = [block(size) for size in (8, 1, 3, 8)]
        assert mkldnn_bn.cache_info().live_bytes == 22 << 20
        del others
        mkldnn_bn.empty_cache()
        assert ctypes.string_at(wish, 4096) == bytes(4096)
    """
    run_forked(MEASURING + code)


def test_tensors_may_outlive_the_interpreter():
    code = """
        import atexit, threading
        mkldnn_bn.enable()
        kept = [block(2), block(2).float().to_mkldnn()]
        kept.append(kept)
        threading.local().tensor = block(2)
        atexit.register(lambda: print(int(block(4)[0])))
    """
    assert run_python(MEASURING + code).stdout == "1\n"


def test_import_leaves_torchs_allocator_alone():
    code = """
        c10 = ctypes.CDLL("libc10.so")
        current, standard = c10._ZN3c1015GetCPUAllocatorEv, c10._ZN3c1022GetDefaultCPUAllocatorEv
        current.restype = standard.restype = ctypes.c_void_p
        print(current() == standard())
        mkldnn_bn.enable()
        print(current() == standard())
    """
    assert run_forked(MEASURING + code).stdout.split() == ["True", "False"]


def compile_native(name, output, *flags):
    command = [os.environ.get("CXX", "g++"), "-std=c++20", ROOT / "tests/memory/native" / name]
    subprocess.run([*command, "-o", output, *flags], check=True)


def test_allocator_interface_is_that_of_torchs_headers(tmp_path):
    home, program = Path(torch.__file__).parent, tmp_path / "abi"
    includes = [f"-I{home / 'include'}", f"-I{ROOT / 'src'}"]
    libraries = [f"-L{home / 'lib'}", f"-Wl,-rpath,{home / 'lib'}", "-lc10"]
    compile_native("allocator_abi.cpp", program, *includes, *libraries)
    assert subprocess.check_output(program, text=True) == "slots 1 fields 1\n"


@pytest.mark.parametrize(
    ("library", "reason"),
    [("libm.so.6", "has no symbol"), ("absent.so", "not loaded"), (None, "other virtual")],
)
def test_unknown_allocator_interface_costs_only_the_arena(library, reason, tmp_path):
    if library is None:
        library = tmp_path / "other.so"
        compile_native("other_allocator.cpp", library, "-shared", "-fPIC")
    code = """
        from helpers import check, make_case
        from mkldnn_bn.__main__ import main
        warnings.simplefilter("always", RuntimeWarning)
        if os.path.exists(sys.argv[1]):
            ctypes.CDLL(sys.argv[1])
        mkldnn_bn._native.arena._TORCH_LIBRARY = sys.argv[1]
        for _ in range(2):
            with mkldnn_bn.enable():
                kept = check(make_case((8, 16, 64, 64)))
                assert mkldnn_bn.cache_info()[:2] == (0, 0)
        sys.argv[1] = "info"
        main()
    """
    result = run_forked(MEASURING + code, library)
    assert result.stderr.count("leaves memory to torch's own allocator") == 1
    assert reason in result.stdout.partition("not in use: ")[2]
