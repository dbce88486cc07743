"""Measurements that say whether a second-order method suits a problem, and with what settings."""

from lrsfn.diagnostics.landscape import loss_along_line, sharpness
from lrsfn.diagnostics.noise import measure_stability
from lrsfn.diagnostics.plots import plot_line, plot_spectrum, plot_step_bounds
from lrsfn.diagnostics.spectrum import SignedSpectrum, signed_spectrum
from lrsfn.diagnostics.stability import Stability, StepBound
from lrsfn.diagnostics.work import Work

__all__ = [
    "SignedSpectrum",
    "Stability",
    "StepBound",
    "Work",
    "loss_along_line",
    "measure_stability",
    "plot_line",
    "plot_spectrum",
    "plot_step_bounds",
    "sharpness",
    "signed_spectrum",
]
