"""A KeyboardInterrupt, wherever it comes, leaves no lock held and nothing half made."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support.graphs import RESNET, Graph, assert_close, noise, run_reference
from support.hosting import interrupt_everywhere, succeeds_in_child

import convopt
from convopt.support.interrupts import uninterrupted
from convopt.support.parallel import map_in_threads

pytestmark = [
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]
# The files that have locks, or state that outlives a call.
SHARED = [
    *("threading.py", "concurrent", "llvmlite", "forks.py", "interrupts.py", "session.py"),
    *("own_part.py", "executor.py", "thread_pool.py", "machine_code.py", "object_cache.py"),
]


def in_another_thread(function):
    """This thread could take again a re-entrant lock that it had left held."""
    results = []
    thread = threading.Thread(target=lambda: results.append(function()), daemon=True)
    thread.start()
    thread.join(20)
    assert results, "it hung or failed"
    return results[0]


def sweep(files, compile_again=False):
    graph = Graph()
    graph.Relu(graph.conv(graph.input(1, 8, 32, "width"), 8, 16))
    model = graph.model()
    compiled = convopt.compile(model, input_shapes={"x": (1, 8, 32, 32)}, strict=True)
    feeds = [noise(model, x=(1, 8, 32, width)) for width in (33, 34)]
    expected, sessions = [run_reference(model, feed) for feed in feeds], [compiled.session()]

    def work():
        sessions[0] = (convopt.compile(model) if compile_again else compiled).session(threads=3)
        for feed in (feeds[0], *feeds):
            sessions[0].run(None, feed)

    def use():
        for feed, outputs in zip(feeds, expected, strict=True):
            assert_close(sessions[0].run(None, feed), outputs, 1e-4)
        compiled.session()

    return interrupt_everywhere(work, lambda: in_another_thread(use), files)


@pytest.mark.thorough
def test_opening_planning_and_running():
    assert sweep(SHARED) > 100
    assert not hasattr(os, "fork") or in_another_thread(lambda: succeeds_in_child(int))


@pytest.mark.slow
def test_every_place_in_every_file():
    assert sweep([""], compile_again=True) > 3000


def test_sharing_work_on_weights():
    def work():
        assert map_in_threads(abs, [-1, -2, -3], 1 << 30, 2) == [1, 2, 3]

    assert interrupt_everywhere(work, lambda: in_another_thread(work)) > 10


@pytest.mark.skipif(sys.platform == "win32", reason="signals a thread")
def test_a_real_interrupt_waits_for_work_that_must_not_be_cut_short():
    finished = []

    @uninterrupted
    def work():
        time.sleep(0.02)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)
        finished.append(True)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        work()
    signal.signal(signal.SIGINT, previous)
    assert finished


def test_the_process_still_ends():
    script = """
import convopt
from support.graphs import MOBILENET, np
from support.hosting import interrupt_everywhere
session = convopt.InferenceSession(MOBILENET, threads=2)
feed = {"image": np.zeros((1, 3, 96, 96), np.float32)}
assert interrupt_everywhere(lambda: session.run(None, feed), int, ["thread_pool", "threading"]) > 4
"""
    subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True, timeout=60
    )


def test_a_signals_handler_may_run_a_session_that_is_planning():
    script = """
import faulthandler, signal, sys, numpy, convopt
from convopt.runtime.own_part import LoadedOwnPart
faulthandler.dump_traceback_later(100, exit=True)
session, plan = convopt.InferenceSession(sys.argv[1]), LoadedOwnPart._runner_for

def run(batch):
    print(len(session.run(None, {"image": numpy.zeros((batch, 3, 96, 96), "f")})[0]))

def signalled_once(*arguments):
    LoadedOwnPart._runner_for = plan
    signal.raise_signal(signal.SIGINT)
    return plan(*arguments)

signal.signal(signal.SIGINT, lambda *_: run(2))
LoadedOwnPart._runner_for = signalled_once
run(3)
"""
    assert subprocess.check_output([sys.executable, "-c", script, RESNET]).split() == [b"2", b"3"]
