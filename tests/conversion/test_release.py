"""What each release offered and stored is still there. The files in tests/data come from them.

Their names count the releases, so those with 0_4 are from version 0.2.0.
"""

import inspect
import json

import pytest
import torch
from helpers import ROOT, check_stored_models

import mkldnn_bn
from mkldnn_bn._core.settings import recording
from mkldnn_bn.bench.scaling import Scaling

DATA = ROOT / "tests/data"
API = {
    (release, name): entry
    for release in ("0_1", "0_2", "0_3", "0_4")
    for name, entry in json.loads((DATA / f"api_{release}.json").read_text()).items()
}


def described(parameter):
    keyword = " (keyword)" * (parameter.kind == parameter.KEYWORD_ONLY)
    return f"{parameter.replace(annotation=parameter.empty)}{keyword}"


@pytest.mark.parametrize(("release", "name"), API)
def test_public_name_takes_the_arguments_that_it_took(release, name):
    value, released = getattr(mkldnn_bn, name), API[release, name]
    assert name in mkldnn_bn.__all__
    assert [member for member in released["members"] if not hasattr(value, member)] == []
    if callable(value):
        parameters = list(inspect.signature(value).parameters.values())
        count = len(released["parameters"])
        assert list(map(described, parameters[:count])) == released["parameters"]
        assert all(p.default is not p.empty or p.kind == p.VAR_KEYWORD for p in parameters[count:])


@pytest.mark.parametrize(("release", "kinds"), [("0_1", 6), ("0_2", 7), ("0_3", 8), ("0_4", 11)])
def test_every_kind_of_pickled_model_loads(release, kinds):
    assert len(check_stored_models(f"models_{release}.pt")) == kinds


def test_pickled_layers_keep_their_settings():
    stored = torch.load(DATA / "models_0_2.pt", weights_only=False)
    for kind, entry in stored.items():
        layers = [m for m in entry["model"].modules() if isinstance(m, torch.nn.BatchNorm2d)]
        # That release also named the activations that `convert` had fused.
        built = entry["named"] if kind == "built" else [None] * len(layers)
        assert [layer.activation for layer in layers] == built, kind
        with torch.profiler.profile() as profile:
            entry["model"](entry["input"]).sum().backward()
        rebuilt = [event.name for event in profile.events()].count("mkldnn_bn::rebuild")
        assert rebuilt == 2 * (kind == "save_memory"), kind


@pytest.mark.parametrize("release", ["0_3", "0_4"])
def test_pickled_models_keep_their_norms_and_their_choice_of_winograd(release):
    for kind, entry in torch.load(DATA / f"models_{release}.pt", weights_only=False).items():
        with recording() as records:
            entry["model"](entry["input"])
        assert [r.kind for r in records if not r.is_stage] == entry["kinds"], kind
        assert [r.engine for r in records].count("winograd") == entry["winograd"], kind


@pytest.mark.parametrize("name", ["bench_format_2.json", "bench_format_2_of_0_4.json"])
def test_stored_comparison_of_a_model_loads(command, name):
    path = DATA / name
    rows = json.loads(path.read_text())["rows"]
    assert [(row.name, row.timing.seconds) for row in mkldnn_bn.Comparison.load(path)] == [
        (row["name"], row["timing"]["seconds"]) for row in rows
    ]
    assert "+ save_memory" in command("bench", "--load", path)


def test_stored_comparisons_on_several_thread_counts_load(command):
    path = DATA / "bench_format_3.json"
    stored = json.loads(path.read_text())["comparisons"]
    assert [point[:2] for point in Scaling.load(path).points()] == [
        (each["environment"]["threads"], each["rows"][0]["timing"]["seconds"]) for each in stored
    ]
    assert "Threads: 2" in command("bench", "--load", path)
