"""Native buffers between guard bands.

Each ends at a page that cannot be touched, so even a read beyond it stops the process. Before it,
and inside it until it is written, lie bytes that read as NaN.
"""

import ctypes
import mmap
import sys
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from convopt.executors.native import constants, executor, runner

_POISON = 0xFF
_PAGE_NOACCESS = 1


def _forbid_page(address):
    size = ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        before = ctypes.byref(ctypes.c_ulong())
        assert ctypes.windll.kernel32.VirtualProtect(address, size, _PAGE_NOACCESS, before)
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


class Guards:
    def __init__(self):
        self._bands = []

    def allocate(self, size, alignment=64):
        room = (size // mmap.PAGESIZE + 2) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)[:room]
        memory[:] = _POISON
        _forbid_page(ctypes.c_void_p(memory.ctypes.data + room))
        start = (room - size) // alignment * alignment
        self._bands += [memory[:start], memory[start + size :]]
        return memory[start : start + size]

    def empty(self, shape, dtype):
        size = int(np.prod(shape)) * dtype.itemsize
        return self.allocate(size, dtype.itemsize).view(dtype).reshape(shape)

    def copy(self, array):
        guarded = self.empty(array.shape, array.dtype)
        guarded[...] = array
        return guarded

    def assert_intact(self):
        assert all((band == _POISON).all() for band in self._bands)


@contextmanager
def guarded():
    """Within it, the native executor's weights, arena, scratch and results are all guarded."""
    guards = Guards()

    def results(facts):
        return [guards.empty(fact.shape, fact.dtype) for fact in facts]

    with (
        patch.object(executor, "aligned_bytes", guards.allocate),
        patch.object(constants, "aligned_bytes", guards.allocate),
        patch.object(runner, "new_results", results),
        patch.object(runner, "new_aligned_results", results),
    ):
        yield guards
    guards.assert_intact()
