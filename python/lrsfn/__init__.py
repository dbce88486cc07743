"""Low Rank Saddle Free Newton for PyTorch."""

from lrsfn import reference
from lrsfn.curvature import HessianOperator, finite_differences, hessian_paths
from lrsfn.linalg.randomized import randomized_eigh
from lrsfn.optim.adam import AdamLRSFN
from lrsfn.optim.full_batch import FullBatchLRSFN
from lrsfn.optim.lrsfn import LRSFN

__all__ = [
    "LRSFN",
    "AdamLRSFN", "FullBatchLRSFN",
    "HessianOperator",
    "finite_differences",
    "hessian_paths",
    "randomized_eigh",
    "reference",
]
