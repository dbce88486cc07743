"""Parameters as one flat vector."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lrsfn.curvature.scratch import Scratch


class Layout:
    """The parameters in order, each as `reshape(-1)` gives it."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        self.params = [params] if isinstance(params, Tensor) else list(params)
        _check(self.params)
        self.sizes = [p.numel() for p in self.params]
        self.size = sum(self.sizes)
        wide = any(p.dtype == torch.float64 for p in self.params)
        self.dtype = torch.float64 if wide else torch.float32
        self.device = self.params[0].device
        # Successive operators on these parameters share it.
        self.scratch = Scratch(self.dtype, self.device)

    def flatten(self, tensors: Sequence[Tensor | None], out: Tensor | None = None) -> Tensor:
        """One tensor per parameter, laid end to end and detached. None stands for zeros."""
        dense = not any(t is None or t.is_sparse for t in tensors)
        if out is None and dense:
            # One call into torch, as this runs at every trial of a line search.
            flat = torch._utils._flatten_dense_tensors(tensors)
            flat = flat.detach() if flat.requires_grad else flat
            if flat.dtype != self.dtype:
                return flat.to(self.dtype)
            return flat if len(tensors) > 1 else flat.clone()
        if out is None:
            out = torch.empty(self.size, dtype=self.dtype, device=self.device)
        with torch.no_grad():
            if dense:
                torch._foreach_copy_(self.split(out), tensors)  # type: ignore[arg-type]
                return out
            for target, tensor in zip(self.split(out), tensors, strict=True):
                if tensor is None:
                    target.zero_()
                else:
                    target.copy_(tensor.to_dense())
        return out

    def split(self, flat: Tensor) -> list[Tensor]:
        """Views of `flat`, shaped like the parameters after any leading dimensions."""
        if flat.ndim == 1 and all(self.sizes):
            return list(torch._utils._unflatten_dense_tensors(flat, self.params))
        pieces = zip(flat.split_with_sizes(self.sizes, -1), self.params, strict=True)
        return [piece.view(flat.shape[:-1] + p.shape) for piece, p in pieces]


def _check(params: Sequence[Tensor]) -> None:
    for index, p in enumerate(params):
        if not isinstance(p, Tensor):
            raise TypeError(
                f"parameter {index} is a {type(p).__name__}; pass tensors, as model.parameters()"
            )
        kinds = {kind.__name__ for kind in type(p).__mro__}
        if kinds & {"DTensor", "FlatParameter"} or getattr(p, "_fsdp_flattened", False):
            raise TypeError(
                f"parameter {index} is sharded (FSDP or DTensor), and sharding frees the weights "
                "that a second derivative needs; use DistributedDataParallel"
            )
        if not p.is_floating_point() or p.layout != torch.strided:
            raise TypeError(
                f"parameter {index} is {p.dtype} and {p.layout}; only dense, real floating-point "
                "parameters are supported (hold a complex one as torch.view_as_real gives it)"
            )
        if p.device != params[0].device:
            raise ValueError(
                f"parameter {index} is on {p.device} and parameter 0 on {params[0].device}; "
                "move the model to one device"
            )
    if not any(p.numel() for p in params):
        raise ValueError("there are no parameters; pass model.parameters() or a list of tensors")
    if len({id(p) for p in params}) < len(params):
        raise ValueError("a parameter appears twice; pass each tied parameter once")
