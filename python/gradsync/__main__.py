"""Runs the `gradsync` program that the package holds."""

import os
import signal
import sys
from pathlib import Path

from . import _native


def main() -> None:
    # Python ignores these, and an ignored signal would stay so in the program and in every rank.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(_native.__file__).parent / "bin" / "gradsync", ["gradsync", *sys.argv[1:]])


if __name__ == "__main__":
    main()
