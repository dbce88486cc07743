"""From a closure to its loss, gradient and Hessian operator."""

from lrsfn.curvature.coordinates import Coordinates
from lrsfn.curvature.differences import finite_differences
from lrsfn.curvature.evaluation import Evaluation, Recording, evaluate
from lrsfn.curvature.hessian import HessianOperator
from lrsfn.curvature.layout import Layout
from lrsfn.curvature.operators import DenseOperator, Operator
from lrsfn.curvature.paths import hessian_paths
from lrsfn.curvature.refusal import SecondDerivativeError
from lrsfn.curvature.replay import Replay

__all__ = [
    "Coordinates",
    "DenseOperator",
    "Evaluation",
    "HessianOperator",
    "Layout",
    "Operator",
    "Recording",
    "Replay",
    "SecondDerivativeError",
    "evaluate",
    "finite_differences",
    "hessian_paths",
]
