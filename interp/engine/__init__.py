"""Running a model: edits, capture, generation, batching, memory, shards and processes."""

from interp.engine.answers import answer
from interp.engine.capture import capture
from interp.engine.edits import Edit, ablate, block_attention, scale, steer
from interp.engine.generation import generate
from interp.engine.hooks import to_hooks
from interp.engine.options import options
from interp.engine.run import run

__all__ = [
    "Edit",
    "ablate",
    "answer",
    "block_attention",
    "capture",
    "generate",
    "options",
    "run",
    "scale",
    "steer",
    "to_hooks",
]
