"""Sweeps: one intervention at each layer, anchor, position, head or unit in turn."""

from interp.patching.activations import patch
from interp.patching.edit_sweeps import knockout, sweep
from interp.patching.noising import noise

__all__ = ["knockout", "noise", "patch", "sweep"]
