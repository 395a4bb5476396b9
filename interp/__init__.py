"""Mechanistic interpretability on TransformerLens."""
