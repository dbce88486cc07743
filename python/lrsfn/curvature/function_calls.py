"""Keeping the arguments of each custom Function that is applied, which its node does not hold."""

import functools
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction

from lrsfn.curvature.redirect import Redirect

# These only hand gradients on, to hooks or to other devices and ranks.
_CARRIERS = ("torch.nn.parallel.", "torch.distributed.")
_HOOKS = "torch.nn.modules._functions", "BackwardHookFunction"

# torch hides such a node inside a CopySlices, where no walk of the graph finds it.
in_place_on_views: weakref.WeakSet[Any] = weakref.WeakSet()


def only_carries_gradients(function: type) -> bool:
    module = function.__module__
    return module.startswith(_CARRIERS) or (module, function.__name__) == _HOOKS


@dataclass
class Call:
    """One application. Tensors that had a history are detached, as they may lead to the node."""

    function: Any
    arguments: list[Any]  # the positional ones, and then those of `keywords`
    keywords: list[str]
    variables: set[int]  # the ids of the arguments that required grad
    autocast: dict[str, torch.dtype]  # by device type, where it was on

    @classmethod
    def of(cls, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "Call":
        given = [*args, *kwargs.values()]
        tensors = [value for value in given if isinstance(value, Tensor)]
        kept = {id(t): t if t.is_leaf else t.detach() for t in tensors}
        variables = {id(kept[id(t)]) for t in tensors if t.requires_grad}
        kinds = filter(torch.amp.is_autocast_available, {t.device.type for t in tensors})
        autocast = {k: torch.get_autocast_dtype(k) for k in kinds if torch.is_autocast_enabled(k)}
        return cls(function, [kept.get(id(v), v) for v in given], [*kwargs], variables, autocast)

    def apply(self, arguments: Sequence[Any]) -> Any:
        """These are what `forward` received, so an `apply` of the class's own is passed over."""
        count = len(arguments) - len(self.keywords)
        keywords = dict(zip(self.keywords, arguments[count:], strict=True))
        apply = vars(Function)["apply"].__get__(None, self.function)
        return apply(*arguments[:count], **keywords)


def call_of(node: Any) -> Call | None:
    return vars(node).get("_lrsfn_call")


def _watch(function: Any) -> Redirect:
    """Only one of the two methods receives both the node and the arguments."""
    name = "forward" if function.setup_context is Function.setup_context else "setup_context"
    method = getattr(function, name)

    @functools.wraps(method)
    def watched(ctx: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A subclass, or another Function, may call this method with a node of its own.
        if getattr(ctx, "_forward_cls", None) is not function:
            return method(ctx, *args, **kwargs)
        given = (args, kwargs) if name == "forward" else (args[0], {})
        ctx._lrsfn_call = Call.of(function, *given)
        result = method(ctx, *args, **kwargs)
        if any(tensor._is_view() for tensor in ctx.dirty_tensors or ()):
            in_place_on_views.add(ctx)
        return result

    return Redirect(function, name, staticmethod(watched))


class _Recorder:
    """A context in which every thread's Functions leave a `Call` on their nodes.

    `apply` is often bound at import time, so it cannot be watched. But it creates the node before
    it looks up `forward`, which is just in time to watch a class, wherever that was defined.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.RLock(), 0
        self._patches = ExitStack()
        self._watched: set[type] = set()
        self._creation = Redirect(BackwardCFunction, "__init__", lambda node: self._meet(node))

    def _meet(self, node: Any) -> None:
        function = node._forward_cls
        with self._lock:
            if self._users and function not in self._watched:
                self._watched.add(function)
                if issubclass(function, Function) and not only_carries_gradients(function):
                    self._patches.enter_context(_watch(function))

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._patches.enter_context(self._creation)
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._patches.close()
                self._watched.clear()


recording_calls = _Recorder()
