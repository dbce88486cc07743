"""The checkpoint format. A released version must load in every later release."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lrsfn.optim.parts import Direction, Length

FORMAT_VERSION = 1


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
    }


def unpack(optimizer: Optimizer, state_dict: dict[str, Any]) -> tuple[dict[str, Any], list[Tensor]]:
    """Our part of a checkpoint that suits `optimizer`, and the parameters that it was training."""
    kind, params = _kind(optimizer), _parameters(optimizer)
    saved = state_dict.get("lrsfn")
    if saved is None:
        raise ValueError(f"this is not a checkpoint of {kind}; start a new optimizer instead")
    if saved["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format version {saved['format_version']} and this release reads "
            f"up to version {FORMAT_VERSION}; upgrade lrsfn"
        )
    if saved["optimizer"] != kind:
        raise ValueError(f"the checkpoint is for {saved['optimizer']}, not {kind}; load it there")
    if len(saved["shapes"]) != len(params):
        raise ValueError(
            f"the checkpoint is for another model: it has {len(saved['shapes'])} parameters and "
            f"this optimizer has {len(params)}"
        )
    for index, (shape, p) in enumerate(zip(saved["shapes"], params, strict=True)):
        if tuple(shape) != p.shape:
            raise ValueError(
                f"the checkpoint is for another model: parameter {index} has shape {tuple(shape)} "
                f"there and {tuple(p.shape)} here"
            )
    return saved, [p for p, trained in zip(params, saved["trained"], strict=True) if trained]


def restore(saved: dict[str, Any], direction: Direction, length: Length) -> None:
    if saved["dtype"] != str(direction.layout.dtype):
        raise ValueError(
            f"the checkpoint's state is {saved['dtype']} and these parameters need "
            f"{direction.layout.dtype}; convert the model after loading, which restarts the state"
        )
    try:
        direction.load_state_dict(saved["direction"])
        length.load_state_dict(saved["length"])
    except KeyError as missing:
        raise ValueError(
            f"the checkpoint lacks {missing}; pass all that state_dict() gave"
        ) from None
