"""What only Windows demands of generated code and of files."""

import ctypes
import mmap
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from convopt.codegen import ir
from convopt.codegen.code import Code
from convopt.codegen.machine_code import Library, compile_module
from convopt.codegen.values import ADDRESS, I32, I64, VOID
from convopt.errors import ConvoptError
from convopt.support.files import replacing
from convopt.targets import host_target
from convopt.targets.host.caches import cache_sizes

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows or Wine")
FRAME_WORDS = 1 << 16


def stack_after_entering_a_large_frame():
    """One function fills the stack with ones. Another then copies out its own unwritten frame."""
    module, target = ir.Module(), host_target()
    for name in ("fill", "look"):
        code = Code(module, name, [ADDRESS, I64], target)
        (outside, written), frame = code.parameters, code.stack(FRAME_WORDS, I32)
        code.copy(outside.to(I32), frame, written, whole=True)
        code.copy(frame, outside.to(I32), FRAME_WORDS, whole=True)
        code.finish()
    code = Code(module, "both", [ADDRESS], target)
    for name, written in (("fill", FRAME_WORDS), ("look", 0)):
        code.builder.call(ir.symbol(name), VOID, code.parameters[0].llvm, I64(written))
    code.finish()
    library, words = Library({"both": compile_module(module, target)}), np.ones(FRAME_WORDS, "i4")
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("both"))(words.ctypes.data)
    return words


def test_a_large_frame_touches_every_page_on_any_thread():
    """Windows grows a stack only a page at a time. Wine is laxer, so this looks for the probes."""
    with ThreadPoolExecutor(1) as pool:
        in_worker = pool.submit(stack_after_entering_a_large_frame).result()
    for words in (stack_after_entering_a_large_frame(), in_worker):
        probes = [0, *np.flatnonzero(words == 0), FRAME_WORDS]
        assert np.diff(probes).max() * words.itemsize <= mmap.PAGESIZE
        assert words.mean() > 0.99


def test_the_caches_are_read():
    assert 16 << 10 <= cache_sizes()["l1_bytes"] < cache_sizes()["l2_bytes"]


def test_a_file_that_is_in_use_is_kept_and_no_draft_is_left(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    path.chmod(stat.S_IREAD)
    with path.open("rb"), pytest.raises(ConvoptError, match="cannot write"), replacing(path) as new:
        new.write(b"new")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"
