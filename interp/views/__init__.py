"""Interactive circuitsvis views of plain tokens and numbers. They work offline, and the user's text stays text."""

from interp.views.components import attention_view, token_view
from interp.views.view import View, script

__all__ = ["View", "attention_view", "script", "token_view"]
