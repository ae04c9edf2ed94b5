"""The classes that `convert` gives torch's batch-norm layers. Pickles name them.

They have torch's `forward(input)`, because containers hand a layer every argument that its
signature takes, and a patch on torch's own takes effect on them.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from . import distributed, modules
from ._fusion import originals

_STOCK = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_RELIED_ON = originals.of(F, "batch_norm") + tuple(
    each for cls in _STOCK for each in originals.of(cls, "forward")
)


class Converted(modules.StandIn):
    def forward(self, input: modules.Input) -> modules.Input:  # type: ignore[override]
        if not torch.jit.is_scripting():
            return self._normalize_as_patched(input)  # type: ignore
        return self._scripted(input, None)  # type: ignore

    def _normalize_as_patched(self, input: Tensor) -> Tensor:
        """torch's code cannot do what our options ask for, and so runs only without them."""
        if not originals.intact(_RELIED_ON) and isinstance(input, Tensor):
            options = (self._under_freeze, self._ghost_batch_size, self._renorm, self._activation)
            if not (any(options) or self.skip_nonfinite or self._communicates()):
                return super(modules.Layer, self).forward(input)
        return self._normalize(input)  # type: ignore[no-any-return]

    def _has_own_forward(self) -> bool:
        return type(self).forward is Converted.forward and originals.intact(_RELIED_ON)


class BatchNorm1d(Converted, modules.BatchNorm1d):
    pass


class BatchNorm2d(Converted, modules.BatchNorm2d):
    pass


class BatchNorm3d(Converted, modules.BatchNorm3d):
    pass


class SyncBatchNorm(Converted, distributed.SyncBatchNorm):
    pass


class SyncBatchNorm1d(Converted, distributed.SyncBatchNorm1d):
    pass


class SyncBatchNorm2d(Converted, distributed.SyncBatchNorm2d):
    pass


class SyncBatchNorm3d(Converted, distributed.SyncBatchNorm3d):
    pass
