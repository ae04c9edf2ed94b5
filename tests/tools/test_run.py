"""`python -m mkldnn_bn run` starts a program as `python` does."""

import pytest
from helpers import run_python, torchrun

PROGRAM = """
import atexit, multiprocessing, sys
FILE = __file__

def is_enabled():
    process = sys.modules.get("mkldnn_bn.process")
    return bool(process and process.is_enabled())

def facts():
    main = sys.modules["__main__"]
    return sys.argv, sys.path[0], __name__, FILE, __package__, main.facts is facts

class Result:
    pass

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(is_enabled), is_enabled())
        print(pool.apply(facts), type(pool.apply_async(Result).get(60)))
    atexit.register(lambda: print(facts()))
    sys.exit(7)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/train.py").write_text(PROGRAM)
    (tmp_path / "project/__main__.py").write_text(
        "import sys; print(); print(sys.argv, sys.path[0]); sys.exit(7)"
    )
    return tmp_path


@pytest.mark.parametrize("target", ["project/train.py", "-m project.train", "project"])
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
        PROGRAM.partition("def facts")[0] + "print(is_enabled())"
    )
    assert torchrun(2, "-m", "mkldnn_bn", "run", script).count("True") == 2


@pytest.mark.parametrize("arguments", [[], ["-m"], ["absent.py"], ["--wrong"]])
def test_bad_target_ends_with_a_message(command, capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        command("run", *arguments)
    assert "python -m mkldnn_bn run: error" in capsys.readouterr().err
