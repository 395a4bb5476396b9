"""Detectors of wrong answers, behind one interface."""

from interp.truth.detectors.comparison import compare_detectors, detector_table
from interp.truth.detectors.fitted import Detector, fit_detector, open_detector
from interp.truth.detectors.methods import DETECTORS

__all__ = ["DETECTORS", "Detector", "compare_detectors", "detector_table", "fit_detector", "open_detector"]
