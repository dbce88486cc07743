"""Figures of the diagnostics. Each draws on `axes`, or on new ones, and returns them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lrsfn.diagnostics.spectrum import SignedSpectrum
from lrsfn.diagnostics.stability import StepBound

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _new_axes() -> "Axes":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need matplotlib; pip install 'lrsfn[plot]'") from error
    return pyplot.subplots(layout="constrained")[1]


def plot_spectrum(spectrum: SignedSpectrum, axes: "Axes | None" = None) -> "Axes":
    """The eigenvalues' magnitudes on a logarithmic scale, marked by sign."""
    axes, values = axes or _new_axes(), spectrum.eigenvalues
    places = torch.arange(1, len(values) + 1, device="cpu")
    for label, style, chosen in (("positive", "C0o", values > 0), ("negative", "C3v", values < 0)):
        axes.semilogy(places[chosen], values[chosen].abs(), style, markersize=3, label=label)
    axes.set(xlabel="index", ylabel="|eigenvalue|")
    axes.legend()
    return axes


def plot_line(
    positions: Sequence[float] | Tensor, losses: Mapping[str, Tensor], axes: "Axes | None" = None
) -> "Axes":
    """One labelled curve for each result of `loss_along_line`, with the two ends marked."""
    axes = axes or _new_axes()
    for label, curve in losses.items():
        axes.plot(positions, curve, label=label)
    for end in (0, 1):
        axes.axvline(end, color="grey", linestyle=":")
    axes.set(xlabel="position (0 is the start, 1 the end)", ylabel="loss")
    axes.legend()
    return axes


def plot_step_bounds(
    bounds: Mapping[float, StepBound], setting: str, axes: "Axes | None" = None
) -> "Axes":
    """Both limits on the step against a `setting`, whose values are the keys of `bounds`."""
    axes = axes or _new_axes()
    axes.loglog(list(bounds), [b.geometry for b in bounds.values()], "--", label="geometry bound")
    axes.loglog(list(bounds), [b.noise for b in bounds.values()], "-.", label="noise bound")
    axes.set(xlabel=setting, ylabel="lr")
    axes.legend()
    return axes
