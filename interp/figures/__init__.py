"""Figures of results. Each module here registers its own with `registry.figure`."""

from interp.figures.registry import plot

__all__ = ["plot"]
