"""The `interp` command."""

import sys
import warnings

from interp.cli.commands import app
from interp.errors import InterpError


def main() -> None:
    warnings.formatwarning = lambda message, *args, **kwargs: f"warning: {message}\n"
    try:
        app(prog_name="interp")
    except (InterpError, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")
