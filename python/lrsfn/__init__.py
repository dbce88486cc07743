"""Low Rank Saddle Free Newton for PyTorch."""

from lrsfn import diagnostics, reference
from lrsfn.curvature import (
    HessianOperator,
    SecondDerivativeError,
    finite_differences,
    hessian_paths,
)
from lrsfn.linalg.randomized import randomized_eigh
from lrsfn.optim.adam import AdamLRSFN
from lrsfn.optim.full_batch import FullBatchLRSFN
from lrsfn.optim.lanczos import CurvatureScaledGD, LanczosSFN
from lrsfn.optim.lrsfn import LRSFN
from lrsfn.optim.newton import Newton, SaddleFreeNewton
from lrsfn.optim.newton_cg import NewtonCG
from lrsfn.optim.newton_sgi import NewtonSGI
from lrsfn.sampling import GrowingBatchSampler

__all__ = [
    "LRSFN",
    "AdamLRSFN",
    "CurvatureScaledGD",
    "FullBatchLRSFN",
    "GrowingBatchSampler",
    "HessianOperator",
    "LanczosSFN",
    "Newton",
    "NewtonCG",
    "NewtonSGI",
    "SaddleFreeNewton",
    "SecondDerivativeError",
    "diagnostics",
    "finite_differences",
    "hessian_paths",
    "randomized_eigh",
    "reference",
]
