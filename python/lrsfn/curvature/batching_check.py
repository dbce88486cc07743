"""Whether vmap may be trusted with a graph. Some of torch's batching rules are silently wrong."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lrsfn.curvature.graph import GradientGraph
from lrsfn.curvature.layout import Layout
from lrsfn.curvature.replay import is_capturing

# The rule for _cdist_backward is wrong when only its gradient is batched.
WRONG_UNDER_VMAP = {"CdistBackward0"}
# A wrong term may be zero at first, but a check stalls a GPU.
RECURS_ON = {"cpu"}


@dataclass
class _History:
    """Of the graphs on one set of parameters, told apart by their kinds of node."""

    uses: Counter[frozenset[str]] = field(default_factory=Counter)
    wrong: set[frozenset[str]] = field(default_factory=set)


_histories: weakref.WeakKeyDictionary[Layout, _History] = weakref.WeakKeyDictionary()


class BatchingCheck:
    def __init__(self, graph: GradientGraph) -> None:
        self._graph, self._kinds = graph, graph.kinds
        self._history = _histories.setdefault(graph.layout, _History())

    def rules_out_vmap(self) -> bool:
        if self._kinds in self._history.wrong or not self._kinds.isdisjoint(WRONG_UNDER_VMAP):
            return True
        return not self._history.uses[self._kinds] and is_capturing()

    def is_due(self) -> bool:
        """At the first use, and where checks recur, after 1, 2, 4, 8 and so on."""
        uses = self._history.uses[self._kinds]
        return uses == 0 or (self._graph.layout.device.type in RECURS_ON and uses.bit_count() == 1)

    def count_use(self) -> None:
        self._history.uses[self._kinds] += 1

    def passes(self, rows: Tensor, products: Tensor, multiply: Callable[[Tensor], Tensor]) -> bool:
        """Products are linear, so `multiply` tests them all on one mixture of the rows."""
        shares = torch.linspace(1, 2, len(rows), dtype=rows.dtype, device=rows.device)
        expected = multiply(shares @ rows).double()
        if not expected.isfinite().all():
            return False  # this batch is at fault, and says nothing about the rules
        error = ((shares @ products).double() - expected).norm()
        tolerance = min(self._graph.coarsest_rounding() ** (1 / 3), 0.1)
        if error <= tolerance * expected.norm():
            return True
        self._history.wrong.add(self._kinds)
        return False
