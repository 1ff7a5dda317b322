"""Position-sensitive RoI pooling and voting, compiled for CPU and CUDA."""

from rfcn3000.ops.library import is_compiled
from rfcn3000.ops.ps_roi import ps_roi_pool, ps_roi_vote

__all__ = ["is_compiled", "ps_roi_pool", "ps_roi_vote"]
