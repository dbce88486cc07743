"""The loss away from the current weights, which are put back afterwards."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lrsfn.arguments import POSITIVE, integer
from lrsfn.curvature import Evaluation, Layout, Replay, evaluate
from lrsfn.curvature.evaluation import Loss


@contextmanager
def _visiting(closure: Loss, layout: Layout) -> Iterator[Callable[[Tensor, bool], Evaluation]]:
    """Gives a function of flat weights, which sees the same dropout masks at every point."""
    origin, replay = layout.flatten(layout.params), Replay()
    # A list of closures leaves .grad alone, even if they call backward.
    closures = [closure] if callable(closure) else closure

    def place(weights: Tensor) -> None:
        with torch.no_grad():
            torch._foreach_copy_(layout.params, layout.split(weights))
        torch.clear_autocast_cache()

    def visit(weights: Tensor, gradient: bool) -> Evaluation:
        place(weights)
        with replay.again():
            evaluation = evaluate(closures, layout, gradient=gradient)
        assert evaluation is not None
        return evaluation

    try:
        yield visit
    finally:
        place(origin)


def sharpness(
    closure: Loss, params: Iterable[Tensor], epsilon: float = 1e-3, steps: int = 10, seed: int = 0
) -> float:
    """Keskar's 100 (max L(w + z) − L(w)) / (1 + L(w)), over the box |zᵢ| ≤ ε (|wᵢ| + 1).

    The maximum is the highest of `steps` steps of projected ascent, so this is a lower bound.
    """
    POSITIVE.check("epsilon", epsilon)
    integer(1).check("steps", steps)
    layout = Layout(p for p in params if p.requires_grad)
    origin = layout.flatten(layout.params)
    box = epsilon * (origin.abs() + 1)
    with _visiting(closure, layout) as visit:
        best = visit(origin, True)
        centre, shift, stride = float(best.loss), torch.zeros_like(origin), 2.0
        if not -1 < centre < torch.inf:
            raise ValueError(f"the loss is {centre}; sharpness needs a finite loss above -1")
        # At a minimum the gradient is zero, and shows no way out.
        generator = torch.Generator(layout.device).manual_seed(seed)
        anywhere = torch.empty_like(origin).normal_(generator=generator)
        for _ in range(steps):
            assert best.gradient is not None
            uphill = best.gradient if best.gradient.any() else anywhere
            trial_shift = (shift + stride * uphill.sign()).clamp_(-1, 1)
            trial = visit(origin + box * trial_shift, True)
            if not trial.loss.isfinite():
                return torch.inf
            if trial.loss > best.loss:
                best, shift = trial, trial_shift
            else:
                stride /= 2
    return 100 * (float(best.loss) - centre) / (1 + centre)


def loss_along_line(
    closure: Loss,
    params: Iterable[Tensor],
    start: Iterable[Tensor],
    end: Iterable[Tensor],
    positions: Sequence[float] | Tensor,
) -> Tensor:
    """L((1 − t) start + t end) for each t in `positions`. Both ends are shaped like `params`."""
    layout = Layout(params)
    first, last = _flat("start", list(start), layout), _flat("end", list(end), layout)
    with _visiting(closure, layout) as visit:
        losses = [float(visit(first.lerp(last, float(t)), False).loss) for t in positions]
    return torch.tensor(losses, dtype=torch.float64, device="cpu")


def _flat(name: str, tensors: list[Tensor], layout: Layout) -> Tensor:
    if [t.shape for t in tensors] != [p.shape for p in layout.params]:
        raise ValueError(
            f"{name} does not have the shapes of params; pass a copy of the same model's "
            "parameters(), in the same order"
        )
    return layout.flatten([t.to(layout.device, layout.dtype) for t in tensors])
