"""Refusing each custom autograd Function that is not shown to have the right second derivative.

A Function that hides an intermediate from autograd has the right gradient and a wrong Hessian.
"""

import enum
import functools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from lrsfn.curvature.function_calls import (
    Call,
    call_of,
    in_place_on_views,
    only_carries_gradients,
)
from lrsfn.curvature.function_check import HIDDEN_PARAMETER, Fault, find_fault
from lrsfn.curvature.layout import Layout
from lrsfn.curvature.refusal import refuse
from lrsfn.curvature.replay import is_capturing
from lrsfn.curvature.walk import leaf_ids, nodes_from

# A schedule or a varying batch changes the details at every step, and must not be checked for ever.
_CHECKED_VARIANTS = 8

_UNSEEN = Fault(
    "{} was applied outside the closure, where its second derivative cannot be checked",
    "apply it inside the closure, or detach its result",
)
_COMPILED = Fault("the second derivative of the C++ Function {} cannot be checked")
_CAPTURING = Fault(
    "the second derivative of {} cannot be checked while a CUDA graph is captured",
    "take one step on a batch of the same shape first",
)
_EXACT_GP = (
    "compute the loss under gpytorch.settings.fast_computations(False, False, False) and "
    "gpytorch.settings.trace_mode(True), which make GPyTorch use plain operations"
)
_LIBRARY_REMEDIES = {
    "torchdiffeq": "call torchdiffeq.odeint in place of odeint_adjoint",
    "gpytorch": _EXACT_GP,
    "linear_operator": _EXACT_GP,
}

Verdicts = dict[Hashable, dict[Hashable, Fault | None]]  # by a call's kind, then by its details


@dataclass
class _History:
    """One class serves many models, so verdicts belong to one set of parameters."""

    passes: int = 0
    verdicts: weakref.WeakKeyDictionary[type, Verdicts] = field(
        default_factory=weakref.WeakKeyDictionary
    )


_histories: weakref.WeakKeyDictionary[Layout, _History] = weakref.WeakKeyDictionary()


def is_custom(node: Any) -> bool:
    """Whether the node may run code other than torch's own formulas."""
    return hasattr(node, "_forward_cls") or type(node).__name__ == "CppFunction"


def hidden_nodes(nodes: Sequence[Any], layout: Layout) -> list[Any]:
    """The custom nodes that the CopySlices among `nodes` may hold."""
    if not in_place_on_views or all(type(node).__name__ != "CopySlices" for node in nodes):
        return []
    params = set(map(id, layout.params))
    return [node for node in in_place_on_views if params & leaf_ids(nodes_from([node]))]


@contextmanager
def vetting(loss: Tensor, nodes: Sequence[Any], layout: Layout) -> Iterator[None]:
    """Makes the differentiation of `loss` refuse any of these custom nodes that it needs."""
    history = _histories.setdefault(layout, _History())
    passes = history.passes + 1
    # A fault may show only once the weights have moved. Looking again would stall a GPU.
    recheck = layout.device.type == "cpu" and passes.bit_count() == 1
    learned: list[tuple[Call, Fault | None]] = []
    with ExitStack() as hooks:
        for node in nodes:
            fault = _fault_of(node, layout, None if recheck else history, learned)
            # A bad batch is skipped later, and tells nothing of the Function.
            if fault is None or (learned and not loss.isfinite()):
                continue
            # Neither a parameter that autograd cannot see nor a hidden node would run a hook.
            if fault is HIDDEN_PARAMETER or node in in_place_on_views:
                _refuse(node, fault)
            hooks.enter_context(node.register_prehook(functools.partial(_on_use, node, fault)))
        yield
    if learned and not loss.isfinite():
        return
    history.passes = passes
    for call, fault in learned:
        variants = history.verdicts.setdefault(call.function, {}).setdefault(_kind(call), {})
        if len(variants) < _CHECKED_VARIANTS or _details(call) in variants:
            variants[_details(call)] = fault or variants.get(_details(call))


def _fault_of(
    node: Any, layout: Layout, history: _History | None, learned: list[tuple[Call, Fault | None]]
) -> Fault | None:
    function = getattr(node, "_forward_cls", None)
    if function is None:
        return _COMPILED if "CppNode" in node.name() else None
    if function is CheckpointFunction:
        refuse(
            "reentrant checkpointing hides parameters from second derivatives",
            "pass use_reentrant=False to torch.utils.checkpoint.checkpoint",
        )
    if only_carries_gradients(function):
        return None
    if (call := call_of(node)) is None:
        return _UNSEEN
    variants = history.verdicts.get(function, {}).get(_kind(call), {}) if history else {}
    if _details(call) in variants:
        return variants[_details(call)]
    if len(variants) == _CHECKED_VARIANTS:
        return next(filter(None, variants.values()), None)
    if is_capturing():
        return _CAPTURING
    fault = find_fault(call, layout.params)
    learned.append((call, fault))
    return fault


def _kind(call: Call) -> Hashable:
    """What most often selects a Function's formula."""

    def kind(value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return value.dtype, value.ndim, id(value) in call.variables
        if isinstance(value, bool | str | enum.Enum):
            return value
        return type(value).__qualname__, getattr(value, "__code__", None)

    return *map(kind, call.arguments), *call.keywords, *call.autocast.values()


def _details(call: Call) -> Hashable:
    """Numbers and shapes. Ranks differ in them, and must all repeat a collective or none."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return ()
    numbers = [value for value in call.arguments if isinstance(value, int | float)]
    return *numbers, *(value.shape for value in call.arguments if isinstance(value, Tensor))


def _on_use(node: Any, fault: Fault, cotangents: Sequence[Tensor | None]) -> None:
    varies = any(tensor is not None and tensor.requires_grad for tensor in cotangents)
    if varies or not fault.needs_varying_cotangent:
        _refuse(node, fault)


def _refuse(node: Any, fault: Fault) -> NoReturn:
    if (function := getattr(node, "_forward_cls", None)) is None:
        refuse(fault.cause.format(node.name()), fault.remedy)
    name = function.__name__.removeprefix("GeneratedBackwardFor_")
    library = function.__module__.partition(".")[0]
    refuse(fault.cause.format(name), _LIBRARY_REMEDIES.get(library, fault.remedy))
