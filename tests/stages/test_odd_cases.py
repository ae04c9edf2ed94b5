"""A quick part of tests/support/odd_cases.py, on each build of the kernels."""

from collections import Counter

import odd_cases
import pytest

from mkldnn_bn._native.library import _C

pytestmark = pytest.mark.usefixtures("recycled_memory")


@pytest.mark.parametrize("part", range(2))
def test_any_geometry_on_any_data(isa, part, request):
    if isa in ("baseline", "portable16"):  # on which the shipped choice says nothing
        request.getfixturevalue("alone")
    count = 60 if isa in ("baseline", "portable16") else 150
    first = 1000 * _C.available_isas().index(isa) + part * count
    engines = Counter(odd_cases.check(seed)[1] for seed in range(first, first + count))
    assert engines["winograd"] > count / 10
    assert engines["depthwise"] > 0
