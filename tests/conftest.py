import gc
import sys

import pytest
import torch
from helpers import forget_plans
from tolerances import TOLERANCES, worst

import mkldnn_bn
from mkldnn_bn.__main__ import main
from mkldnn_bn._fusion import concatenation
from mkldnn_bn._native import plans
from mkldnn_bn._native.library import _C
from mkldnn_bn._norm import eager
from mkldnn_bn._stages import dense, planning, routing
from mkldnn_bn._stages.interface import Gain


@pytest.fixture(autouse=True, scope="module")
def _collector_spared():
    """Or it keeps walking all the tests, and all that torch has imported so far."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _seeded_and_restored():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    mkldnn_bn.set_cache_limit(None)
    mkldnn_bn.disable()


@pytest.fixture
def recycled_memory():
    """For a test whose float64 reference would spend most of its time on page faults. It must not
    compare with stock's norms or convolutions, which `enable()` replaces."""
    mkldnn_bn.enable()


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mkldnn_bn", *map(str, arguments)])
        main()
        return capsys.readouterr().out

    return run


def select_isa(name):
    _C.select_isa(name)
    plans.plan_of.cache_clear()  # the size of a plan's ReLU bits depends on the vectors'
    plans.with_activation.cache_clear()
    forget_plans()
    eager._checked.clear()


@pytest.fixture
def fresh_plans():
    """For a test that changes how stages are planned."""
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def any_size(fresh_plans, monkeypatch):
    """Next to a norm, stages run on every shape that they support, also where they are slower, and
    by Winograd's algorithm wherever there is one. No other convolution is a stage, whatever this
    CPU's timings say."""
    gains = routing.gains
    monkeypatch.setattr(routing, "gains", lambda *op: (Gain.NONE, gains(*op)[1]))
    monkeypatch.setattr(planning, "least_gain", Gain.WITH_NORM)
    monkeypatch.setattr(dense, "HANDICAP", 1e-3)
    monkeypatch.setattr(concatenation, "SMALL_PART", 0)


@pytest.fixture
def alone(any_size, monkeypatch):
    """The same without a norm, and under `enable()`."""
    monkeypatch.setattr(planning, "least_gain", Gain.ALONE)


@pytest.fixture
def torch_is_as_fast(fresh_plans, monkeypatch):
    """At every convolution, so that none is a stage."""
    monkeypatch.setattr(planning, "least_gain", Gain.NONE)
    monkeypatch.setattr(routing, "surprises_near", lambda *_: None)
    monkeypatch.setattr(routing, "_IN_HALF", dict.fromkeys(routing._IN_HALF, 1))


@pytest.fixture(params=_C.available_isas())
def isa(request):
    """Each build of the kernels that this CPU can run."""
    before = _C.current_isa()
    select_isa(request.param)
    yield request.param
    select_isa(before)


def pytest_sessionfinish(session):
    getattr(session.config, "workeroutput", {})["worst"] = dict(worst)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    for name, value in getattr(node, "workeroutput", {}).get("worst", {}).items():
        worst[name] = max(worst.get(name, 0), value)


def pytest_terminal_summary(terminalreporter):
    for name, value in sorted(worst.items()):
        terminalreporter.write_line(
            f"worst {name} error: {value:.2e} (limit {TOLERANCES[name]:.2e})"
        )
