"""The coordinates that an operator works in."""

from typing import Any

import torch
from torch import Tensor


class Coordinates:
    """An isometry from an operator's `size` coordinates into the flat ones. It holds no graph."""

    def __init__(self, dimension: int) -> None:
        self.size = self.dimension = dimension
        self.is_identity = True

    def restrict(self, flat: Tensor) -> Tensor:
        """(..., d) -> (..., n). The identity returns `flat` itself."""
        return flat

    def lift(self, compact: Tensor, out: Tensor | None = None) -> Tensor:
        """(..., n) -> (..., d). The identity returns `compact` itself unless `out` is given."""
        return compact if out is None else out.copy_(compact)

    def state_dict(self) -> dict[str, Any]:
        return {"dimension": self.dimension}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any], device: torch.device) -> "Coordinates":
        return cls(state["dimension"])
