"""Single vectors, for the iterations whose every product depends on the last."""

import torch
from torch import Tensor

from lrsfn.curvature import Operator


def product(operator: Operator, vector: Tensor, out: Tensor | None = None) -> Tensor:
    out = torch.empty_like(vector) if out is None else out
    operator.multiply(vector[None], out[None])
    return out
