"""What release 0.1 offered and stored is still there. The files in tests/data come from it."""

import inspect
import json

import pytest
from helpers import ROOT, check_stored_models

import mkldnn_bn

API = json.loads((ROOT / "tests/data/api_0_1.json").read_text())


def described(parameter):
    keyword = " (keyword)" * (parameter.kind == parameter.KEYWORD_ONLY)
    return f"{parameter.replace(annotation=parameter.empty)}{keyword}"


@pytest.mark.parametrize("name", API)
def test_public_name_takes_the_arguments_that_it_took(name):
    value, released = getattr(mkldnn_bn, name), API[name]
    assert name in mkldnn_bn.__all__
    assert [member for member in released["members"] if not hasattr(value, member)] == []
    if callable(value):
        parameters = list(inspect.signature(value).parameters.values())
        count = len(released["parameters"])
        assert list(map(described, parameters[:count])) == released["parameters"]
        assert all(p.default is not p.empty or p.kind == p.VAR_KEYWORD for p in parameters[count:])


def test_every_kind_of_pickled_model_loads():
    assert len(check_stored_models("models_0_1.pt")) == 6
