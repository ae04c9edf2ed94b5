"""The only importer of the native module, and the only code that touches a pointer."""

from .arena import cache_info, empty_cache
from .library import best_block, isa, onednn_version

__all__ = ["best_block", "cache_info", "empty_cache", "isa", "onednn_version"]
