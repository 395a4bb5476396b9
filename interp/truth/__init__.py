"""Where a model knows that it is wrong: pathways, neurons and detectors."""

from interp.truth.anchored import pathways

__all__ = ["pathways"]
