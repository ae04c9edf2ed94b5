"""`python -m mkldnn_bn run` starts a program as `python` does."""

import os
import py_compile
import re
import textwrap

import pytest
from processes import COLLECT_RARELY, run_python, torchrun

RUN = ["-m", "mkldnn_bn", "run"]
PROGRAM = (
    COLLECT_RARELY
    + """
import atexit, multiprocessing, os, sys
FILE = __file__

def is_enabled():
    process = sys.modules.get("mkldnn_bn.process")
    return bool(process and process.is_enabled())

def facts():
    main = sys.modules["__main__"]
    return sys.argv, sys.path[0], __name__, FILE, __package__, main.facts is facts

class Result:
    pass

if "MKLDNN_BN_RUN" in os.environ:  # which spares plain Python the seconds
    import torch
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(is_enabled), is_enabled())
        print(pool.apply(facts), type(pool.apply_async(Result).get(60)))
    atexit.register(lambda: print(facts()))
    sys.exit(7)
"""
)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/train.py").write_text(PROGRAM)
    (tmp_path / "project/__main__.py").write_text(
        "import sys; print(); print(sys.argv, sys.path[0]); sys.exit(7)"
    )
    return tmp_path


@pytest.mark.parametrize(
    "target", ["project/train.py", "-m project.train", "-mproject.train", "project"]
)
def test_program_sees_what_it_sees_under_python(folder, target):
    arguments = [*target.split(), "--help", "-m", "x"]
    plain, ours = (
        run_python(None, *prefix, *arguments, cwd=folder, check=False)
        for prefix in ([], ["-m", "mkldnn_bn", "run"])
    )
    assert (ours.returncode, plain.returncode) == (7, 7), ours.stderr
    assert ours.stdout.splitlines()[1:] == plain.stdout.splitlines()[1:]
    assert target == "project" or ours.stdout.startswith("True True\n")


def test_under_torchrun(tmp_path):
    (script := tmp_path / "rank.py").write_text(
        PROGRAM.partition("def facts")[0] + "import torch; print(is_enabled())"
    )
    assert torchrun(2, "-m", "mkldnn_bn", "run", script).count("True") == 2


@pytest.mark.parametrize("arguments", [[], ["-m"], ["absent.py"], ["--wrong"]])
def test_bad_target_ends_with_a_message(command, capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        command("run", *arguments)
    assert "python -m mkldnn_bn run: error" in capsys.readouterr().err


def run_script(folder, code, *options, cwd=None):
    (folder / "train.py").write_text(PROGRAM.partition("def facts")[0] + textwrap.dedent(code))
    return run_python(None, "-m", "mkldnn_bn", "run", *options, folder / "train.py", cwd=cwd)


def test_script_sets_its_threads_and_forks(tmp_path):
    code = """
        import os, signal
        assert "torch" not in sys.modules and "mkldnn_bn" not in sys.modules
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
        import torch
        torch.ones(1 << 20).sin()
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(int(torch.ones(1 << 20).cos().sum() < 0))
        print(os.wait()[1], torch.get_num_threads(), is_enabled())
    """
    assert run_script(tmp_path, code).stdout == "0 1 True\n"


@pytest.mark.parametrize("inside", [False, True])
def test_modules_beside_the_script_are_the_scripts(tmp_path, inside):
    (tmp_path / "statistics.py").write_text("OWN = True")
    code = "import torch, statistics; print(statistics.OWN, is_enabled())"
    assert run_script(tmp_path, code, cwd=tmp_path if inside else None).stdout == "True True\n"


def test_package_imports_nothing_that_torch_has_not():
    code = """
        import sys, torch
        before = {name.partition(".")[0] for name in sys.modules}
        import mkldnn_bn._cli.enabling
        mkldnn_bn.enable()
        print(*{name.partition(".")[0] for name in sys.modules} - before)
    """
    assert run_python(code).stdout == "mkldnn_bn\n"


@pytest.mark.parametrize("first", ["torch.nn", "mkldnn_bn"])
def test_ranks_that_the_script_starts_are_enabled_and_see_the_same_path(tmp_path, first):
    code = f"""
        import importlib.util, subprocess
        assert importlib.util.find_spec("torch") and not is_enabled()
        import {first}
        print(is_enabled(), sys.path[:3], flush=True)
        if len(sys.argv) < 2:
            subprocess.run([sys.executable, FILE, "rank"], check=True)
    """
    result = run_script(tmp_path, code)
    parent, child = result.stdout.splitlines()
    assert (parent, result.stderr) == (child, "")
    assert child.startswith("True")


def test_ranks_keep_the_users_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('own')")
    (tmp_path / "train.py").write_text("import os, sys; os.system(sys.executable + ' -c pass')")
    arguments = ["-m", "mkldnn_bn", "run", tmp_path / "train.py"]
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert run_python(None, *arguments, PYTHONPATH=path).stdout == "own\nown\n"


def test_verbose_says_what_was_enabled_and_what_ran(tmp_path):
    code = """
        import torch
        for _ in range(3):
            torch.nn.BatchNorm1d(3)(torch.randn(4, 3)).sum().backward()
    """
    first, last = run_script(tmp_path, code, "--verbose").stderr.splitlines()
    assert "enabled the arena and the" in first
    assert last.endswith("ran 3 x simd norm backward, 3 x simd norm forward")


def test_each_process_takes_the_options_and_counts_its_convolutions(tmp_path):
    code = """
        import subprocess, torch
        conv, x = torch.nn.Conv1d(32, 32, 19, padding=9), torch.randn(16, 32, 512)
        conv(x), conv(x), conv.double()(x.double())
        if len(sys.argv) < 2:
            subprocess.run([sys.executable, FILE, "rank"], check=True)
    """
    report = run_script(tmp_path, code, "--no-winograd", "--verbose").stderr
    assert report.count("ran 2 convolutions, and left 1 to torch") == 2
    assert report.count("ran 2 x direct forward") == 2


def test_verify_checks_the_first_calls_of_each_shape(tmp_path):
    code = """
        import torch
        conv = torch.nn.Conv2d(64, 64, 3, padding=1)
        for batch in [4] * 9 + [5]:
            torch.nn.BatchNorm2d(64)(conv(torch.randn(batch, 64, 28, 28))).sin().sum().backward()
    """
    report = run_script(tmp_path, code, "--verify", "--no-norms", "--verbose").stderr
    assert "All 10 calls of mkldnn_bn's kernels agree with float64" in report
    assert "10 x winograd forward" in report


def test_forked_child_reports_its_own_calls_if_it_made_any(tmp_path):
    code = """
        import multiprocessing, torch

        def train(steps):
            for _ in range(steps):
                torch.nn.BatchNorm2d(64)(torch.randn(4, 64, 28, 28))

        train(1)
        for steps in (3, 0):
            child = multiprocessing.get_context("fork").Process(target=train, args=(steps,))
            child.start()
            child.join()
    """
    report = run_script(tmp_path, code, "--verify", "--verbose").stderr
    assert re.findall(r"All (\d) calls|No norm", report) == ["3", "1"]
    assert re.findall(r"ran (\w+)", report) == ["3", "1"]


@pytest.mark.parametrize("target", ["link/../train.py", "./train.pyc"])
def test_unusual_path_runs_what_python_runs(tmp_path, target):
    (tmp_path / "elsewhere/deep").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere/deep")
    for name in ("train.py", "elsewhere/train.py"):
        (tmp_path / name).write_text(f"import sys; print({name!r}, __file__, sys.path[0])")
    py_compile.compile(tmp_path / "train.py", tmp_path / "train.pyc")
    plain, ours = (run_python(None, *start, target, cwd=tmp_path) for start in ([], RUN))
    assert ours.stdout == plain.stdout


@pytest.mark.parametrize("reason", ["nested", "sitecustomize"])
def test_package_is_whole_where_torch_or_run_came_first(tmp_path, reason):
    (tmp_path / "inner.py").write_text(
        "import mkldnn_bn; print(mkldnn_bn.process.is_enabled(), callable(mkldnn_bn.convert))"
    )
    (tmp_path / "outer.py").write_text(
        f"import subprocess, sys; subprocess.run([sys.executable, *{RUN}, 'inner.py'])"
    )
    if reason == "sitecustomize":
        (tmp_path / "sitecustomize.py").write_text("import torch")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    script = "outer.py" if reason == "nested" else "inner.py"
    assert run_python(None, *RUN, script, cwd=tmp_path, PYTHONPATH=path).stdout == "True True\n"
