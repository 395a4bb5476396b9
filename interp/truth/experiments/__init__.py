"""The experiments that test the split into Q-anchored and A-anchored examples by other means than the knockout."""

from interp.truth.experiments.awareness import self_awareness
from interp.truth.experiments.boundary import knowledge_boundary
from interp.truth.experiments.rewriting import answer_only, token_patching
from interp.truth.experiments.salience import saliency

__all__ = ["answer_only", "knowledge_boundary", "saliency", "self_awareness", "token_patching"]
