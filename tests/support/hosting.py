"""What a host process does to a library: forking, interrupting, and awkward places to write."""

import faulthandler
import gc
import os
import signal
import sys
import traceback
from contextlib import contextmanager
from inspect import CO_GENERATOR

import pytest

from support.graphs import Graph


def mixed_model():
    """Convolutions on both sides of an operator that only onnxruntime has."""
    graph = Graph()
    first = graph.Relu(graph.conv(graph.input(1, 8, 16, "width"), 8, 32))
    graph.conv(graph.foreign(first), 32, 8)
    return graph.model()


def succeeds_in_child(function, seconds=20):
    # Other tests leave onnxruntime's own sessions as garbage, and a child that frees one crashes.
    gc.collect()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)
            signal.alarm(seconds)
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def interrupt_at(is_the_place, function):
    """Whether `function` was interrupted, at the first place that `is_the_place` accepts.

    Python handles signals as a function starts, after a call, and between the turns of a loop.
    A place is (code, offset, event), for the first two kinds.
    """
    reached = []

    def watch(frame, event, _):
        is_yield = event == "return" and frame.f_code.co_flags & CO_GENERATOR
        if event in ("c_call", "c_exception") or is_yield or frame.f_code is interrupt_at.__code__:
            return
        if is_the_place((frame.f_code, frame.f_lasti, event)):
            reached.append(True)
            raise KeyboardInterrupt  # which also ends the watching

    try:
        sys.setprofile(watch)
        function()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return bool(reached)


def interrupt_everywhere(function, check, files=("",)):
    """Interrupt a call of `function` at each place in those files in turn; count the places."""
    seen = set()

    def is_new(place):
        is_wanted = place not in seen and any(name in place[0].co_filename for name in files)
        return is_wanted and not seen.add(place)

    while interrupt_at(is_new, function):
        check()
    return len(seen)


@contextmanager
def full_after(size):
    """A write fails, as on a full disk, once its file has this many bytes."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def piped(path):
    """`path` is a pipe within the block, and then a file of what was sent: at most 8 KiB."""
    if not hasattr(os, "mkfifo"):
        pytest.skip("this system has no named pipes")
    os.mkfifo(path)
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        yield
        path.unlink()
        path.write_bytes(pipe.read())
