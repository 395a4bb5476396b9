"""The `interp` command."""

import re
import sys
import warnings

from interp.cli.commands import app
from interp.errors import InterpError

_ARGUMENT = re.compile(r"\b(skip_rows|encoding|sheet|on_error|dtype|device_map)=(?=['\"\d])")
_COLUMNS = re.compile(r"\bcolumns=\{'(\w+)': (\.\.\.|None)\}")


def main() -> None:
    warnings.formatwarning = lambda message, *args, **kwargs: f"warning: {_with_flags(message)}\n"
    try:
        app(prog_name="interp")
    except (InterpError, OSError) as error:
        sys.exit(f"error: {_with_flags(error)}")


def _with_flags(message: object) -> str:
    """A message on one line, with the arguments that it suggests written as flags."""
    text = _ARGUMENT.sub(lambda found: f"--{found[1].replace('_', '-')} ", " ".join(str(message).splitlines()))
    return _COLUMNS.sub(lambda found: f"--column {found[1]}={'' if found[2] == 'None' else 'NAME'}", text)
