"""Maps a file of weights into memory, in huge pages wherever the system has them.

Decoding reads every weight for each token, so with small pages it keeps missing the TLB. Linux maps a file in huge
pages only if its file system caches it in such pages, as a recent ext4 does. Otherwise the file is copied, so that a
start from the cache never decodes from smaller pages than a start without it.
"""

import mmap
import sys
from contextlib import suppress
from io import BufferedReader
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from engine.backends.cpu.context import aligned_empty

HUGE_PAGE_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
MEMORY_SUMMARY = Path("/proc/self/smaps_rollup")
_HUGE_PAGE_BYTES = 2 << 20
_MIN_HUGE_FRACTION = 0.75  # of a mapping, for it to be kept


def map_read_only(file: BufferedReader, num_bytes: int) -> NDArray[np.uint8]:
    """Returns the first bytes of a file. The array stays valid after the file has been closed or deleted."""
    mapping = mmap.mmap(file.fileno(), num_bytes, access=mmap.ACCESS_READ)
    mapped = np.frombuffer(mapping, np.uint8)
    if sys.platform != "linux" or not _has_huge_pages():
        return mapped

    huge_bytes_before = _bytes_mapped_in_huge_pages()
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    mapped[::_HUGE_PAGE_BYTES].max()  # Linux chooses the size of a page when the page is first read
    huge_bytes = _bytes_mapped_in_huge_pages() - huge_bytes_before
    if huge_bytes >= _MIN_HUGE_FRACTION * (num_bytes - _HUGE_PAGE_BYTES):  # the end of the file fills no huge page
        return mapped
    return read_copy(file, num_bytes)


def read_copy(file: BufferedReader, num_bytes: int) -> NDArray[np.uint8]:
    """Returns the first bytes of a file as a read-only array, in memory that no other process shares."""
    copy = aligned_empty(num_bytes)  # NumPy requests huge pages for a large array
    file.seek(0)
    file.readinto(copy.data)
    copy.flags.writeable = False
    return copy


def _has_huge_pages() -> bool:
    try:
        return "[never]" not in HUGE_PAGE_SETTING.read_text() and MEMORY_SUMMARY.exists()
    except OSError:
        return False


def _bytes_mapped_in_huge_pages() -> int:
    """Returns how much of all the files that this process has mapped is in huge pages."""
    kilobytes = 0
    for line in MEMORY_SUMMARY.read_text().splitlines():
        if line.startswith(("FilePmdMapped:", "ShmemPmdMapped:")):
            kilobytes += int(line.split()[1])
    return kilobytes * 1024
