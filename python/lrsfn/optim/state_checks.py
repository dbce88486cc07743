"""Whether saved state is whole, found out before any of it is loaded.

State must look like that of a newly built part: the same keys, lengths, shapes and dtypes. So only
state that grows during a run needs a rule of its own.
"""

import functools
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NoReturn

import torch
from torch import Tensor

from lrsfn.curvature import Coordinates, Layout
from lrsfn.linalg.layerwise import LayerwisePreconditioner
from lrsfn.linalg.preconditioner import Preconditioner
from lrsfn.linalg.secant import SecantHistory
from lrsfn.optim.parts import Part
from lrsfn.optim.refresh_schedule import RefreshSchedule

_KINDS = {bool: "True or False", Integral: "an integer", Real: "a number", str: "a string"}


@dataclass
class Entry:
    """A value in a checkpoint, with the path that an error gives. Each check returns the value."""

    value: Any
    path: str = "state_dict"

    def __getitem__(self, key: str) -> "Entry":
        if not isinstance(self.value, dict):
            self._expected("a dictionary")
        if key not in self.value:
            self.refuse(f"lacks {key!r}")
        return Entry(self.value[key], f"{self.path}[{key!r}]")

    def elements(self, count: int | None = None) -> list["Entry"]:
        if not isinstance(self.value, list | tuple):
            self._expected("a list")
        if count not in (None, len(self.value)):
            self.refuse(f"has {len(self.value)} entries, not {count}")
        return [Entry(value, f"{self.path}[{index}]") for index, value in enumerate(self.value)]

    def tensor(self, shape: tuple[int | None, ...], *dtypes: torch.dtype) -> Tensor:
        """None stands for any length."""
        found = self.value
        if not (
            isinstance(found, Tensor)
            and found.dtype in dtypes
            and found.ndim == len(shape)
            and all(wanted in (None, n) for wanted, n in zip(shape, found.shape, strict=True))
        ):
            lengths = str(shape).replace("None", "any")
            self._expected(f"a {' or '.join(map(str, dtypes))} tensor of shape {lengths}")
        return found

    def like(self, example: Any) -> Any:
        if isinstance(example, Tensor):
            self.tensor(tuple(example.shape), example.dtype)
        elif isinstance(example, dict):
            for key, inner in example.items():
                self[key].like(inner)
        elif isinstance(example, list | tuple):
            for entry, inner in zip(self.elements(len(example)), example, strict=True):
                entry.like(inner)
        elif example is None:
            if self.value is not None:
                self._expected("None")
        else:
            kind = next(kind for kind in _KINDS if isinstance(example, kind))
            if not isinstance(self.value, kind):
                self._expected(_KINDS[kind])
        return self.value

    def refuse(self, fault: str) -> NoReturn:
        raise ValueError(
            f"the checkpoint is damaged: {self.path} {fault}; pass all that state_dict() gave, "
            "with no tensor cut or cast"
        )

    def _expected(self, wanted: str) -> NoReturn:
        found = self.value
        if isinstance(found, Tensor):
            self.refuse(f"is a {found.dtype} tensor of shape {tuple(found.shape)}, not {wanted}")
        self.refuse(f"is {'None' if found is None else f'a {type(found).__name__}'}, not {wanted}")


@functools.singledispatch
def check_state(new: Any, saved: Entry, layout: Layout) -> None:
    """Raises ValueError unless `saved` can be the state of `new`, which has taken no step."""
    saved.like(new.state_dict() if hasattr(new, "state_dict") else new)


@check_state.register
def _part(new: Part, saved: Entry, layout: Layout) -> None:
    for name in new.saved:
        check_state(getattr(new, name), saved[name], layout)


@check_state.register
def _not_yet_set(new: None, saved: Entry, layout: Layout) -> None:
    """What starts as None becomes a flat vector or a number."""
    if isinstance(saved.value, Tensor):
        saved.tensor((layout.size,), layout.dtype)
    elif saved.value is not None:
        saved.like(0.0)


@check_state.register
def _schedule(new: RefreshSchedule, saved: Entry, layout: Layout) -> None:
    losses = [0.0] * len(saved["losses"].elements())
    for name, example in (new.state_dict() | {"losses": losses}).items():
        check_state(example, saved[name], layout)


@check_state.register
def _history(new: SecantHistory, saved: Entry, layout: Layout) -> None:
    capacity = max(saved["inverse"].tensor((None, None), torch.float64).shape)
    saved["inverse"].tensor((capacity, capacity), torch.float64)
    rows = min(saved["pairs"].like(0), capacity)
    saved["curvatures"].tensor((rows,), torch.float64)
    for name in ("steps", "changes"):
        saved[name].tensor((rows, layout.size), layout.dtype)


@check_state.register
def _layers(new: LayerwisePreconditioner, saved: Entry, layout: Layout) -> None:
    saved["key"].like(new.state_dict()["key"])
    factors, roots = (saved[name].elements(len(layout.params)) for name in ("factors", "roots"))
    narrow = [torch.bfloat16] if layout.dtype == torch.float32 else []
    for index, (factor, root) in enumerate(zip(factors, roots, strict=True)):
        shape = None, new.widths.get(index, 0)
        if factor.value is not None:
            root.like(factor.tensor(shape, layout.dtype, *narrow))
        elif root.value is not None:
            # Inherited when the parameters changed, perhaps from another dtype.
            root.tensor(shape, torch.bfloat16, torch.float32, torch.float64)


@check_state.register
def _sketch(new: Preconditioner, saved: Entry, layout: Layout) -> None:
    if not {"basis", "coordinates", "spectrum"} & saved.like(new.state_dict()).keys():
        return
    rank = len(saved["spectrum"]["eigenvalues"].tensor((None,), torch.float64))
    for name, ndim in {"rotation": 2, "core": 2, "damping": 0, "complement": 0}.items():
        saved["spectrum"][name].tensor((rank,) * ndim, torch.float64)
    saved["basis"].tensor((rank, _compact_size(saved["coordinates"], layout)), layout.dtype)


def _compact_size(saved: Entry, layout: Layout) -> int:
    """Coordinates come in many kinds, and all are whole if a vector gets there and back."""
    for part in saved["parts"].elements():
        for name, value in part.like({"kind": ""}).items():
            if isinstance(value, Tensor) and value.is_floating_point():
                part[name].tensor((None, None), layout.dtype)
    try:
        coordinates = Coordinates.from_state_dict(saved.value, torch.device("cpu"))
        if not coordinates.is_identity:
            flat = torch.zeros(layout.size, dtype=layout.dtype, device="cpu")
            coordinates.lift(coordinates.restrict(flat))
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        saved.refuse(f"cannot be used ({error!r})")
    if coordinates.dimension != layout.size:
        saved.refuse(f"covers {coordinates.dimension} weights, not {layout.size}")
    return coordinates.size
