"""The settings under which a model can be differentiated twice."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from lrsfn.curvature.custom_functions import check_on_first_call
from lrsfn.curvature.replay import frozen_statistics, watch_norms
from lrsfn_kernels.blocks import no_autocast

Hooks = dict[int, Callable[..., Any]]

_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


@dataclass
class Seen:
    """What forward passes did that a later differentiation must allow for."""

    hooks: list[Hooks] = field(default_factory=list)  # on gradients
    recomputes: bool = False  # user code may run again, as a checkpointed segment does


class _ForwardMode(TorchFunctionMode):
    def __init__(self, seen: Seen) -> None:
        super().__init__()
        self.seen = seen

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _RECURRENT:
            with _unfused_recurrence():
                return func(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if func is Tensor.register_hook:
            self.seen.hooks.append(result.hooks_dict_ref())
        elif _saved_tensor_hooks(True) is not None:
            self.seen.recomputes = True
        return result


@contextmanager
def _unfused_recurrence() -> Iterator[None]:
    """cuDNN's RNNs have no second derivative, and oneDNN's hide their matrix products.

    The backends' own `flags()` would reset TF32 and determinism as well.
    """
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    enabled = cudnn.enabled, mkldnn.enabled
    cudnn.enabled = mkldnn.enabled = False
    try:
        yield
    finally:
        cudnn.enabled, mkldnn.enabled = enabled


@contextmanager
def _plain_kernels() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        # Nothing is compiled until the compiler is imported, and importing it takes a second.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def forward_pass(seen: Seen) -> Iterator[None]:
    """For user code whose curvature is wanted."""
    with _plain_kernels(), watch_norms, check_on_first_call(), _ForwardMode(seen):
        yield


def backward_pass(seen: Seen, device: torch.device) -> AbstractContextManager[object]:
    """For differentiating what `forward_pass` built, with the hooks that were seen silent."""
    if seen.recomputes or seen.hooks:
        return _guarded_backward_pass(seen.hooks, device)
    return no_autocast(device)


@contextmanager
def _guarded_backward_pass(hooks: list[Hooks], device: torch.device) -> Iterator[None]:
    """A checkpointed segment runs forward again, and must pick the kernels it picked before."""
    with silenced(hooks), _plain_kernels(), frozen_statistics(), no_autocast(device):
        yield


def parameter_hooks(params: Iterable[Tensor]) -> list[Hooks]:
    return [p._backward_hooks for p in params if p._backward_hooks]


@contextmanager
def silenced(hooks: Iterable[Hooks]) -> Iterator[None]:
    saved = [(table, dict(table)) for table in hooks if table]
    for table, _ in saved:
        table.clear()
    try:
        yield
    finally:
        for table, entries in saved:
            table.update(entries)
