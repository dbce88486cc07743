"""The checkpoint format. A released version must load in every later release."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lrsfn.curvature.traced import onednn
from lrsfn.optim.parts import Direction, Length, Options
from lrsfn.optim.self_tuning import SelfTuningDirection
from lrsfn.optim.state_checks import Entry, check_state

FORMAT_VERSION = 2


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _kind(optimizer: Optimizer) -> str:
    """The name of our own class, which a user's subclass shares."""
    return next(k.__name__ for k in type(optimizer).__mro__ if k.__module__.startswith("lrsfn."))


def pack(optimizer: Optimizer, direction: Direction, length: Length, steps: int) -> dict[str, Any]:
    params, trained = _parameters(optimizer), set(direction.layout.params)
    return {
        "format_version": FORMAT_VERSION,
        "optimizer": _kind(optimizer),
        "shapes": [list(p.shape) for p in params],
        "trained": [p in trained for p in params],
        "steps": steps,
        "dtype": str(direction.layout.dtype),
        "direction": direction.state_dict(),
        "length": length.state_dict(),
        "onednn_graphs": list(onednn.served(direction.layout)),
    }


def unpack(optimizer: Optimizer, state_dict: dict[str, Any]) -> tuple[dict[str, Any], list[Tensor]]:
    """Our part of a checkpoint that suits `optimizer`, and the parameters that it was training."""
    kind, params = _kind(optimizer), _parameters(optimizer)
    saved = state_dict.get("lrsfn")
    if saved is None:
        raise ValueError(f"this is not a checkpoint of {kind}; start a new optimizer instead")
    entry = Entry(state_dict)["lrsfn"]
    if entry["format_version"].like(0) > FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format version {saved['format_version']} and this release reads "
            f"up to version {FORMAT_VERSION}; upgrade lrsfn"
        )
    if entry["optimizer"].like("") != kind:
        raise ValueError(f"the checkpoint is for {saved['optimizer']}, not {kind}; load it there")
    shapes = [tuple(n.like(0) for n in shape.elements()) for shape in entry["shapes"].elements()]
    if len(shapes) != len(params):
        raise ValueError(
            f"the checkpoint is for another model: it has {len(shapes)} parameters and "
            f"this optimizer has {len(params)}"
        )
    for index, (shape, p) in enumerate(zip(shapes, params, strict=True)):
        if shape != p.shape:
            raise ValueError(
                f"the checkpoint is for another model: parameter {index} has shape {shape} "
                f"there and {tuple(p.shape)} here"
            )
    entry.like({"trained": [True] * len(params), "steps": 0, "dtype": ""})
    return saved, [p for p, trained in zip(params, saved["trained"], strict=True) if trained]


def saved_groups(state_dict: dict[str, Any], options: Iterable[str]) -> list[Options]:
    """The groups of a checkpoint, each of which must have all the `options`."""
    entry = Entry(state_dict)
    entry["state"].like({})
    if not (groups := entry["param_groups"].elements()):
        entry["param_groups"].refuse("is empty")
    for group in groups:
        group["params"].elements()
    return [group.value | {name: group[name].value for name in options} for group in groups]


def restore(saved: dict[str, Any], direction: Direction, length: Length) -> None:
    if saved["dtype"] != str(direction.layout.dtype):
        raise ValueError(
            f"the checkpoint's state is {saved['dtype']} and these parameters need "
            f"{direction.layout.dtype}; convert the model after loading, which restarts the state"
        )
    if saved["format_version"] == 1:
        saved = _from_format_1(saved, direction)
    entry = Entry({"lrsfn": saved})["lrsfn"]
    for name, part in (("direction", direction), ("length", length)):
        check_state(part, entry[name], part.layout)
        part.load_state_dict(saved[name])
    sizes = [size.like(0) for size in entry["onednn_graphs"].elements()]
    onednn.served(direction.layout)[:] = sizes


def _from_format_1(saved: dict[str, Any], direction: Direction) -> dict[str, Any]:
    """What that format lacks starts as in a new optimizer."""
    state = Entry({"lrsfn": saved})["lrsfn"]["direction"].like({})
    if isinstance(direction, SelfTuningDirection):
        state = state | {name: getattr(direction, name) for name in direction.own_state}
    return saved | {"direction": state, "onednn_graphs": []}
