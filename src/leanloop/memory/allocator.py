"""Telling glibc what to do with freed memory."""

import ctypes
import os
import platform
import sys

from .sizes import MIB

LARGE_BLOCK = 8 * MIB
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_USUAL_MMAP_MAX = 2**16


def prefer_huge_pages() -> None:
    """Have torch fault large tensors in 2 MiB at a time. It reads this once, when imported."""
    if sys.platform == "linux" and os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def reuse_freed_memory(large_blocks_too: bool) -> None:
    """Memory that goes back to the kernel costs a page fault for each page when it is next needed.

    Keeping small blocks is nearly free. Keeping large ones speeds up a model that allocates many,
    but the holes between them raise the peak.
    """
    if libc := _glibc():
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_THRESHOLD, LARGE_BLOCK)
        libc.mallopt(_M_MMAP_MAX, 0 if large_blocks_too else _USUAL_MMAP_MAX)


def stop_keeping_large_blocks() -> None:
    """For the program around a run, whose large arrays would otherwise never go back."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)


def release_freed_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
