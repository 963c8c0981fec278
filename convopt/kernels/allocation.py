"""Memory for a layer's weights, and for the arrays that they pass through on the way to packing."""

import ctypes
import mmap
import sys
from contextlib import suppress
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from convopt.arithmetic.primitives import Array

_FEWEST_MAPPED_BYTES = 1 << 22
_MADV_POPULATE_WRITE = 23  # Python has no name for it.
if sys.platform == "linux":
    _C_LIBRARY = ctypes.CDLL(None)


def empty_weights(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Like `np.empty`, but a large array gets its own mmap, which is unmapped when it is freed.

    The C allocator would keep tens of megabytes for each thread that had freed one. NumPy would
    also ask for huge pages, which a virtual machine can be very slow to supply.
    """
    if (size := prod(shape) * np.dtype(dtype).itemsize) >= _FEWEST_MAPPED_BYTES:
        with suppress(OSError):  # If memory has run out, NumPy says so.
            return np.ndarray(shape, dtype, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
    return np.empty(shape, dtype)


def zero_padded(values: Array, length: int) -> Array:
    """Extend the last axis to `length` with zeros. `np.pad` is slow on small arrays."""
    if values.shape[-1] == length:
        return values
    padded = np.zeros((*values.shape[:-1], length), values.dtype)
    padded[..., : values.shape[-1]] = values
    return padded


def invite_huge_pages(weights: Array) -> None:
    """Let Linux move an `empty_weights` array to huge pages in the background, for speed."""
    whole = weights.base if isinstance(weights.base, np.ndarray) else weights
    if sys.platform == "linux" and isinstance(whole.base, mmap.mmap):
        with suppress(OSError):  # Linux may be built without huge pages.
            whole.base.madvise(mmap.MADV_HUGEPAGE)


def map_pages(array: Array) -> None:
    """Have Linux map an array's pages in one call, which is quicker than a fault for each."""
    if sys.platform == "linux":  # `mmap.madvise` would hold the GIL. A failure does no harm.
        skipped = (address := array.ctypes.data) % mmap.PAGESIZE
        start, size = ctypes.c_void_p(address - skipped), ctypes.c_size_t(array.nbytes + skipped)
        _C_LIBRARY.madvise(start, size, _MADV_POPULATE_WRITE)


def return_freed_memory() -> None:
    """Return glibc's free heap pages to the system, since packed weights cannot reuse them."""
    if sys.platform == "linux" and (trim := getattr(_C_LIBRARY, "malloc_trim", None)):
        trim(0)
