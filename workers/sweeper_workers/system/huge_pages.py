"""Puts a process's memory into huge pages, which makes it about three times cheaper to fork.

Most of what `fork` and `exit` cost is the page table, with an entry for every 4 KiB. A child that
writes to a huge page still copies only the 4 KiB that it touches.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_MADV_COLLAPSE = 25
_LEAST_RESIDENT = 0.9
"""The rest of a huge page is filled with zeros, which wastes memory."""
_MOST = 2**30
"""Gathering copies, so a preloaded dataset that earlier children share would be held twice."""


def gather() -> None:
    """Does nothing before Linux 6.1, or where huge pages are switched off."""
    with contextlib.suppress(OSError):
        if "[never]" in (_SETTINGS / "enabled").read_text():
            return
        size = int((_SETTINGS / "hpage_pmd_size").read_text())
        libc = ctypes.CDLL(None, use_errno=True)
        spans = ((ctypes.c_void_p(at), ctypes.c_size_t(size)) for at in _candidates(size))
        for span in islice((span for span in spans if _is_full(libc, *span)), _MOST // size):
            if libc.madvise(*span, _MADV_COLLAPSE) and ctypes.get_errno() == errno.ENOMEM:
                return  # The kernel would search as long, and in vain, for each of the rest.


def _candidates(size: int) -> Iterator[int]:
    """Where a huge page would fit into private memory that no file backs."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions, _, _, inode, *_ = line.split()
        if permissions == b"rw-p" and inode == b"0":
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            yield from range(start + -start % size, end - size + 1, size)


def _is_full(libc: ctypes.CDLL, address: ctypes.c_void_p, size: ctypes.c_size_t) -> bool:
    pages = ctypes.create_string_buffer(size.value // mmap.PAGESIZE)
    libc.mincore(address, size, pages)
    return sum(page & 1 for page in pages.raw) >= _LEAST_RESIDENT * len(pages)
