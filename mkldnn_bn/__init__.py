"""Fast, accurate batch normalisation for training PyTorch models on CPU."""

import sys

# `python -m mkldnn_bn run` comes through here, and must leave importing torch to the program.
if (
    "torch" in sys.modules
    or sys.argv[:2] != ["-m", "run"]
    or not sys.orig_argv[-len(sys.argv)].endswith("mkldnn_bn")
):
    from ._core.settings import engine, no_stats_update
    from ._fusion.ops import register_activation
    from ._native.arena import CacheInfo, cache_info, empty_cache, set_cache_limit
    from ._version import __version__
    from .bench.comparing import compare
    from .bench.comparison import Comparison
    from .conversion import Report, convert, explain, freeze, register_frozen, revert, unfreeze
    from .distributed import SyncBatchNorm
    from .functional import batch_norm
    from .layout import BlockedTensor, to_blocked, to_dense
    from .modules import BatchNorm1d, BatchNorm2d, BatchNorm3d
    from .process import disable, enable
    from .verification import Verification, verify

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "BlockedTensor",
    "CacheInfo",
    "Comparison",
    "Report",
    "SyncBatchNorm",
    "Verification",
    "__version__",
    "batch_norm",
    "cache_info",
    "compare",
    "convert",
    "disable",
    "empty_cache",
    "enable",
    "engine",
    "explain",
    "freeze",
    "no_stats_update",
    "register_activation",
    "register_frozen",
    "revert",
    "set_cache_limit",
    "to_blocked",
    "to_dense",
    "unfreeze",
    "verify",
]
