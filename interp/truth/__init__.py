"""Where a model knows that it is wrong: pathways, neurons and detectors."""

from interp.truth.anchored import pathways
from interp.truth.detectors import DETECTORS, Detector, compare_detectors, detector_table, fit_detector, open_detector
from interp.truth.experiments import answer_only, knowledge_boundary, saliency, self_awareness, token_patching
from interp.truth.neurons import intervene, separation, show_unit, statements, top_units, transfer

__all__ = [
    "DETECTORS",
    "Detector",
    "answer_only",
    "compare_detectors",
    "detector_table",
    "fit_detector",
    "intervene",
    "knowledge_boundary",
    "open_detector",
    "pathways",
    "saliency",
    "self_awareness",
    "separation",
    "show_unit",
    "statements",
    "token_patching",
    "top_units",
    "transfer",
]
