"""Mechanistic interpretability on TransformerLens: exact, fast, and with a control beside every result.

Names are imported when first used, so that the command line starts without torch. `__init__.pyi` lists them.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
