"""The environments of the two baselines. An allocator is chosen when a process starts."""

import ctypes.util
import os
import sys

_ALLOCATOR_SETTINGS = ("LD_PRELOAD", "MALLOC_", "GLIBC_TUNABLES", "THP_MEM_ALLOC_ENABLE")


def environment(tuned: bool) -> dict[str, str]:
    """This process's variables, with tcmalloc preloaded or with nothing preloaded."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith(_ALLOCATOR_SETTINGS)}
    if not tuned:
        return variables
    library = ctypes.util.find_library("tcmalloc_minimal")
    if library is None:
        sys.exit("The tuned baseline needs tcmalloc. On Debian: apt install libtcmalloc-minimal4")
    return {**variables, "LD_PRELOAD": library}
