"""The `allfold` command."""

import signal
import sys
from typing import NoReturn

from . import _native


def main() -> NoReturn:
    # Python's own handler would never get to run.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # -P keeps a folder named allfold, where the command is run, from being imported.
    sys.exit(_native.command([sys.executable, "-P", "-m", "allfold"], sys.argv[1:]))


if __name__ == "__main__":
    main()
