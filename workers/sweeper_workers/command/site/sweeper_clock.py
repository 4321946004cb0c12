"""Leaves the time for which a trial was frozen out of the clocks that the user's own code reads.

Libraries get the real time, which a signed request needs. Any Python that a command starts imports
this. That may be an old one in another environment, so only the standard library is used.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import re
import struct
import sys
import time
from collections.abc import Callable

FILE_VARIABLE = "SWEEPER_FROZEN_TIME"
"""Names the file in which the supervisor keeps the attempt's frozen nanoseconds."""
FORMAT = struct.Struct("q")

_WORKERS = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_SWEEPER = os.path.join(os.path.dirname(os.path.dirname(_WORKERS)), "sweeper")
_NOT_THE_USERS = tuple(each + os.sep for each in (os.path.dirname(os.__file__), _WORKERS, _SWEEPER))
_INSTALLED = re.compile(r"/(site|dist)-packages/|^<frozen")
_LIGHTNINGS_MAX_TIME = re.compile(r"(lightning/pytorch|pytorch_lightning)/callbacks/timer\.py$")


def install() -> None:
    with contextlib.suppress(OSError, KeyError), open(os.environ[FILE_VARIABLE], "rb") as file:
        frozen = mmap.mmap(file.fileno(), FORMAT.size, access=mmap.ACCESS_READ)
        for name in ("time", "monotonic", "perf_counter"):
            setattr(time, name, _Clock(name, 1e-9, frozen))
            setattr(time, f"{name}_ns", _Clock(f"{name}_ns", 1, frozen))


class _Clock:
    """Unlike a function, it does not become a method when a class keeps it."""

    def __init__(self, name: str, per_nanosecond: float, frozen: mmap.mmap) -> None:
        self.__name__, self.__module__ = name, "time"
        self._real: Callable[[], float] = getattr(time, name)
        self._per_nanosecond, self._frozen = per_nanosecond, frozen

    def __call__(self) -> float:
        while True:  # It may be frozen between the two readings.
            before, now = FORMAT.unpack(self._frozen)[0], self._real()
            if before == FORMAT.unpack(self._frozen)[0]:
                break
        if before and _is_the_users(sys._getframe(1).f_code.co_filename):
            now -= before * self._per_nanosecond
        return now

    def __reduce__(self) -> str:
        return self.__name__


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _is_the_users(file: str) -> bool:
    is_library = _INSTALLED.search(file) or file.startswith(_NOT_THE_USERS)
    return not is_library or bool(_LIGHTNINGS_MAX_TIME.search(file))
