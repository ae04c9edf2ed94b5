"""AddressSanitizer sees inside the arena. `make sanitize` runs this."""

import pytest
from processes import run_forked

CODE = """
    import ctypes, sys, torch, mkldnn_bn
    mkldnn_bn.enable()
    size = 1 << 20
    first, second = (torch.empty(size, dtype=torch.uint8) for _ in range(2))
    address = first.data_ptr()
    assert mkldnn_bn.cache_info().live_bytes >= 2 * size
    ctypes.memset(address, 0, size)
    print("within bounds", flush=True)
    exec(sys.argv[1])
"""


@pytest.mark.parametrize(
    "fault", ["ctypes.memset(address, 0, size + 1)", "del first; ctypes.memset(address, 0, 1)"]
)
def test_overrun_and_use_after_free_are_caught(fault):
    result = run_forked(CODE, fault, check=False)
    assert "within bounds" in result.stdout
    assert "AddressSanitizer: use-after-poison" in result.stderr
