"""Texts with named spans, and the token positions that those spans cover."""

from interp.prompts.prompts import Prompts
from interp.prompts.tokens import Anchor, Tokens

__all__ = ["Anchor", "Prompts", "Tokens"]
