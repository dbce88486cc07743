"""A closure that calls backward on one loss and returns another does not say which to minimise."""

import itertools
import math
from typing import Any

from torch import Tensor

from lrsfn.curvature.backward_calls import BackwardCalls, Call
from lrsfn.curvature.walk import walk

_TWO_LOSSES = (
    "the closure called backward on one loss, whose gradient is still in .grad, and returned "
    "another that it did not differentiate. To minimise the returned loss, call "
    "optimizer.zero_grad() after the inner backward calls, or give them inputs=...; to minimise "
    "the other, return that one or a detached value"
)


def settle(calls: BackwardCalls, result: Any) -> None:
    """At a closure's end, leave in `calls` the losses to minimise, or none if that is `result`."""
    if not calls.counted:
        return
    node = result.grad_fn if isinstance(result, Tensor) and result.numel() == 1 else None
    if len(calls.counted) == 1 and node is not None and node in calls.counted[0].roots:
        return
    calls.drop_discarded(read_values=False)
    if node is not None and calls.counted and _is_another_loss(node, calls):
        calls.drop_discarded(read_values=True)
        if any(call.batch == calls.batch for call in calls.counted):
            raise RuntimeError(_TWO_LOSSES)


def _is_another_loss(node: Any, calls: BackwardCalls) -> bool:
    if any(_reports_on(node, call) for call in reversed(calls.counted) if call.roots):
        return False
    params = set(map(id, calls.params))
    return any(id(getattr(found, "variable", None)) in params for found in walk([node]))


def _reports_on(node: Any, call: Call) -> bool:
    """Whether the two graphs share a loss, or buffers that the user let that call free.

    Both are walked at once, as they usually meet near their roots.
    """
    seen = set()
    for pair in itertools.zip_longest(walk([node]), walk(call.roots)):
        for found in pair:
            if found in seen and found is not None and found.next_functions:
                if all(math.prod(output.shape) == 1 for output in found._input_metadata):
                    return True
                if not call.is_retained and any(n.startswith("_raw_saved") for n in dir(found)):
                    return True
            seen.add(found)
    return False
