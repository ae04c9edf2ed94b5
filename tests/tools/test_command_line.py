"""`python -m mkldnn_bn`, and the benchmark harness behind it."""

import json
import shutil

import pytest
import torch
from helpers import ROOT
from processes import run_python

import mkldnn_bn
from mkldnn_bn.bench import harness
from mkldnn_bn.bench.cases import Case, Contenders


def test_info(command):
    output = command("info")
    for text in (
        "torch:",
        "oneDNN:          3.",
        "CPU:",
        "instruction set:",
        "threads:",
        "omp",
    ):
        assert text in output


def test_bench_measures_stores_and_draws(command, tmp_path):
    results, chart = tmp_path / "results.json", tmp_path / "chart.png"
    options = "--shapes 4x8x5x5 16,3 --dtypes float32 float64 --threads 1 2 --seconds 0"
    options += f" --peers mkldnn onednn --json {results} --chart {chart}"
    output = command("bench", *options.split())
    assert "4x8x5x5 blocked float64 2t" in output
    assert "onednn could not run some cases" in output
    document = json.loads(results.read_text())
    assert (document["format_version"], len(document["results"])) == (1, 20)
    assert set(document["results"][0]["timings"]) == {"ours", "stock", "floor", "mkldnn", "onednn"}
    assert chart.read_bytes().startswith(b"\x89PNG")
    assert command("bench", "--load", results) == output


@pytest.mark.parametrize("mode", ["eval", "frozen"])
def test_bench_modes_with_an_activation(command, mode):
    options = f"--shapes 4x8x5 --seconds 0 --activation silu --mode {mode}"
    assert f"4x8x5 nchw float32 silu {mode}" in command("bench", *options.split())


def test_results_stored_in_format_1_load(command):
    output = command("bench", "--load", ROOT / "tests/data/bench_format_1.json")
    assert "8x4x3x3 channels_last float32" in output


@pytest.mark.parametrize("value", ["absent", 0, "text", None, [], -1.5])
@pytest.mark.parametrize(
    "path",
    [
        "environment",
        "results",
        "results.0.shape",
        "results.0.timings.ours",
        "results.0.timings.stock.seconds",
    ],
)
def test_bad_field_in_stored_results_is_named(command, capsys, tmp_path, path, value):
    owner = document = json.loads((ROOT / "tests/data/bench_format_1.json").read_text())
    *parents, name = path.split(".")
    for parent in parents:
        owner = owner[int(parent) if parent.isdigit() else parent]
    owner.pop(name) if value == "absent" else owner.update({name: value})
    (tmp_path / "bad.json").write_text(json.dumps(document))
    with pytest.raises(SystemExit):
        command("bench", "--load", tmp_path / "bad.json")
    assert repr(name) in capsys.readouterr().err


def test_two_values_per_channel_can_be_timed(command):
    assert "2x3 nchw" in command("bench", "--shapes", "2x3", "--seconds", "0")


def test_contender_that_computes_something_else_is_not_timed(monkeypatch):
    monkeypatch.setattr(Contenders, "ours", Contenders.floor)
    with pytest.raises(harness.Disagreement, match="ours and stock differ"):
        harness.measure(Case((4, 8, 5)), [], 0)


@pytest.mark.parametrize(
    "options",
    [
        "--shapes 4",
        "--shapes 1x8",
        "--shapes 4x0x3",
        "--shapes 4x8 --layouts channels_last",
        "--shapes 99999x99999x99999x9",
        "--threads 0",
        "--threads 1,,2",
        "--seconds nan",
        "--json /no/such/folder/out.json",
        "--json /proc/version",
        "--json /proc/out.json",
        "--chart out.docx",
        "--model models:small_net",
        "--model models:absent --input 4x3",
        "--model builtins:dict --input 4x3",
        "--model models:small_net --input 4x3",
        "--model models:small_net --input 4x3x8x8 --peers simd",
        f"--load {ROOT / 'pyproject.toml'}",
    ],
)
def test_bad_options_end_with_a_message(command, capsys, options):
    with pytest.raises(SystemExit) as raised:
        command("bench", *options.split())
    assert raised.value.code in (1, 2)
    assert "python -m mkldnn_bn bench: " in capsys.readouterr().err


def test_sources_without_the_compiled_module_say_so(tmp_path):
    shutil.copytree(
        ROOT / "mkldnn_bn",
        tmp_path / "mkldnn_bn",
        ignore=lambda _, names: [name for name in names if name == "lib" or name.endswith(".so")],
    )
    # An editable install's import hook would find the module after all.
    code = """
        import importlib.machinery, sys
        del sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder) + 1 :]
        import mkldnn_bn
    """
    assert "run Python from another directory" in run_python(code, check=False, cwd=tmp_path).stderr


def test_baseline_never_runs_on_our_arena(monkeypatch):
    def measure(*_):
        tensor = torch.empty(1 << 20)
        return mkldnn_bn.cache_info().live_bytes < before + tensor.nbytes

    before = mkldnn_bn.cache_info().live_bytes
    monkeypatch.setattr(harness, "measure", measure)
    with mkldnn_bn.enable():
        assert harness.run([Case((4, 8))], [], 0).results == [True]
        assert not measure()
