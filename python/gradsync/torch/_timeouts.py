"""Converts PyTorch's timeouts to the range that the library takes."""

from datetime import timedelta

UNSET = timedelta(milliseconds=-1)  # in a call's options

_SHORTEST = 0.001
_LONGEST = timedelta(days=100 * 365).total_seconds()


def clamp(seconds: float) -> float:
    """As on Gloo, a timeout of zero or less expires at once.

    PyTorch's C++ code overflows on timedelta.max, which thus arrives here as a huge negative number.
    """
    return _LONGEST if abs(seconds) > _LONGEST else max(seconds, _SHORTEST)
