"""Running code again in order to check it: seeing what it touches, and undoing what it does."""

import random
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor

from lrsfn.curvature.redirect import ThreadMode
from lrsfn.curvature.replay import Replay

NEAR_ORIGIN = 1 / 32, 1 / 64


def is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def size_of_terms(here: float, near: float, nearer: float) -> float:
    """What sets a gradient's rounding, from its sizes here and at the multiples `NEAR_ORIGIN`.

    A saturated gradient vanishes by cancellation, and its terms show at smaller arguments. There
    it levels off, as one that has a pole does not.
    """
    level = max(1.8, (near / (here or near or 1)) ** 0.05)
    return near if 100 * here < near and nearer < level * near else here


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _memory(tensor: Tensor) -> int:
    plain = tensor.layout == torch.strided and type(tensor) in (Tensor, torch.nn.Parameter)
    return tensor.untyped_storage().data_ptr() if plain and not tensor._is_zerotensor() else 0


class _Mode(ThreadMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(func, "_schema"):
            return func(*args, **kwargs or {})
        return self.run(func, args, kwargs or {})

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class Precision(_Mode):
    """`rounding` is the eps of the coarsest type of any variable, or of any downward cast."""

    rounding = torch.finfo(torch.float64).eps

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        sources = [t for t in _tensors(args) if is_inexact(t)]
        carriers = [t for t in sources if t.requires_grad]
        if is_inexact(result) and any(t.itemsize > result.itemsize and t.ndim for t in sources):
            carriers.append(result)
        self.rounding = max([self.rounding, *(torch.finfo(t.dtype).eps for t in carriers)])
        return result


class Jitter(_Mode):
    """Moves every operand by a few units in the last place, to show how much rounding matters."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Views and targets must stay the tensors that they are.
        formal = func._schema.arguments
        moved = [v if a.alias_info else self._moved(v) for a, v in zip(formal, args, strict=False)]
        result = func(*moved, **kwargs)
        # This kernel takes exp(0) times a sum from the sum's largest term, and 0 does not move.
        if func.overloadpacket is torch.ops.aten._log_softmax_backward_data:
            result += self._last_digits(moved[0])
        return result

    def _moved(self, value: Any) -> Any:
        if not (is_inexact(value) and _memory(value)):
            return value
        return torch.empty_like(value).copy_(value + self._last_digits(value))

    def _last_digits(self, value: Tensor) -> Tensor:
        units = torch.randint(-4, 4, value.shape, generator=self._generator, device="cpu")
        return value * ((units + (units >= 0)).to(value) * torch.finfo(value.dtype).eps)


class _Undo(Precision):
    """Logs how to take back each write to an older tensor, and each draw from a generator."""

    def __init__(self, log: ExitStack, on_read: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._log, self._on_read = log, on_read
        self._created = {0}

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        formal, name = func._schema.arguments, func._schema.name
        given = dict(zip((a.name for a in formal), args, strict=False)) | kwargs
        if not (name.endswith("_like") or name.startswith("aten::new_")):
            for tensor in _tensors(given.values()):
                if tensor.requires_grad:
                    self._on_read(tensor)
        written = [given.get(a.name) for a in formal if a.alias_info and a.alias_info.is_write]
        for tensor in _tensors(written):
            if _memory(tensor) not in self._created and torch.Tag.inplace_view not in func.tags:
                self._log.callback(_restore, tensor, tensor.clone())
        if (generator := given.get("generator")) is not None:
            self._log.callback(generator.set_state, generator.get_state())
        result = super().run(func, args, kwargs)
        operands = set(map(_memory, _tensors(given.values())))
        self._created |= set(map(_memory, _tensors([result]))) - operands
        return result


def _restore(tensor: Tensor, saved: Tensor) -> None:
    # An `out` argument may have been resized.
    if tensor.shape == saved.shape:
        tensor.data.copy_(saved)


def _refill(table: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for key in table.keys() - saved.keys():
        del table[key]
    table.update(saved)


def _tables(value: Any) -> list[dict[Any, Any]]:
    if isinstance(value, torch.nn.Module):
        return [table for module in value.modules() for table in (vars(module), module._buffers)]
    table = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    return [table] if isinstance(table, dict) and not callable(value) else []


@contextmanager
def sandbox(
    replay: Replay, objects: Iterable[Any], on_read: Callable[[Tensor], None]
) -> Iterator[Precision]:
    """Undoes the block's random draws, its writes to tensors, and what it assigns in `objects`.

    `on_read` is shown each operand that requires grad.
    """
    with ExitStack() as log:
        # Rewinding these would make another thread's draws repeat.
        if threading.active_count() == 1:
            log.callback(random.setstate, random.getstate())
            log.callback(numpy.random.set_state, numpy.random.get_state())
        for value in objects:
            if isinstance(value, numpy.random.Generator):
                log.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
            for table in _tables(value):
                log.callback(_refill, table, dict(table))
        # Autocast keeps its casts of the weights, which the block may move.
        torch.clear_autocast_cache()
        log.callback(torch.clear_autocast_cache)
        with replay.again(), _Undo(log, on_read) as mode:
            yield mode
