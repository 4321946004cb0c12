"""Makes a process cheap to fork on Linux, by moving its memory into huge pages."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from sweeper_workers.system import LINUX

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")
_MADV_COLLAPSE = 25
_LEAST_RESIDENT = 0.9
"""The share of a huge page that must be in use. The rest is filled with zeros, and so wasted."""
_MOST_HUGE = 2**30
"""The most bytes to move. Moving copies them, so a dataset that children share is held twice."""

if LINUX:
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    _libc.mincore.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p


def use_huge_pages() -> None:
    """Move this process's memory into huge pages, which makes it three times cheaper to fork.

    Most of what `fork` and `exit` cost is the page table, with an entry for every 4 KiB. A child
    that writes to a huge page still copies only the 4 KiB that it touches. This does nothing before
    Linux 6.1, or where huge pages are switched off.
    """
    with contextlib.suppress(OSError):
        if "[never]" in (_HUGE_PAGES / "enabled").read_text():
            return
        size = int((_HUGE_PAGES / "hpage_pmd_size").read_text())
        candidates = (
            address
            for start, end in _anonymous_mappings()
            for address in range(start + -start % size, end - size + 1, size)
        )
        for address in islice((at for at in candidates if _is_full(at, size)), _MOST_HUGE // size):
            if _libc.madvise(address, size, _MADV_COLLAPSE) and ctypes.get_errno() == errno.ENOMEM:
                return  # The kernel would search as long, and in vain, for each of the rest.


def _anonymous_mappings() -> Iterator[tuple[int, int]]:
    """The start and end of each writable private mapping that no file backs."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions, _, _, inode, *_ = line.split()
        if permissions == b"rw-p" and inode == b"0":
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            yield start, end


def _is_full(address: int, size: int) -> bool:
    pages = ctypes.create_string_buffer(size // mmap.PAGESIZE)
    _libc.mincore(address, size, pages)
    return sum(page & 1 for page in pages.raw) >= _LEAST_RESIDENT * len(pages)
