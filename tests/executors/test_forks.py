"""Forking while other threads are inside convopt."""

import gc
import os
import subprocess
import sys
import threading
import time
from itertools import count

import numpy as np
import onnxruntime
import pytest
from support.graphs import Graph, assert_close, noise, run_reference
from support.hosting import mixed_model, succeeds_in_child

import convopt

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]
MODEL = mixed_model()
WIDTHS = count(9)


def run_new_shape(session):
    feed = noise(MODEL, x=(1, 8, 16, next(WIDTHS)))
    assert_close(session.run(None, feed), run_reference(MODEL, feed), 1e-4)


def open_and_run():
    compiled = convopt.compile(MODEL, algorithm="winograd_f2", input_shapes={"x": (1, 8, 16, 8)})
    assert {layer.engine for layer in compiled.layers} == {"convopt", "onnxruntime"}
    run_new_shape(session := compiled.session(threads=2))
    return session


def is_in_cached_property(frame):
    return frame.f_back.f_code.co_name == "__get__" and "functools" in str(frame.f_back.f_code)


@pytest.mark.parametrize(
    "is_the_place",
    [
        lambda frame: frame.f_code.co_name == "make_plan",
        lambda frame: frame.f_code.co_name == "layer_record" and "compiled.py" in str(frame.f_back),
        lambda frame: frame.f_code.co_name == "__exit__" and "_cblist" in frame.f_code.co_names,
        is_in_cached_property,
    ],
    ids=["planning", "listing layers", "llvmlite's lock", "a cached property"],
)
def test_a_child_works_whatever_another_thread_was_doing(is_the_place):
    session, arrived = open_and_run(), threading.Event()

    def linger(frame, event, _):
        if event == "call" and not arrived.is_set() and is_the_place(frame):
            arrived.set()
            time.sleep(0.1)

    def work():
        sys.setprofile(linger)
        run_new_shape(session)
        open_and_run()

    (thread := threading.Thread(target=work)).start()
    assert arrived.wait(30)
    assert succeeds_in_child(lambda: (run_new_shape(session), open_and_run()))
    thread.join()


def test_a_child_can_import_what_another_thread_was_importing(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import time; time.sleep(0.2)")
    monkeypatch.syspath_prepend(tmp_path)

    class Importing:
        name = "importing"

        def cost(self, candidate=None, target=None):
            __import__("slow_to_import")
            return 1.0

    options = {"cost_model": Importing()}
    (thread := threading.Thread(target=convopt.compile, args=[MODEL], kwargs=options)).start()
    while "slow_to_import" not in sys.modules and thread.is_alive():
        time.sleep(0.001)
    assert succeeds_in_child(Importing().cost)
    thread.join()


def test_a_child_can_run_and_drop_what_was_handed_to_onnxruntime():
    sessions = [open_and_run()]
    time.sleep(0.05)  # onnxruntime's threads go to sleep
    assert succeeds_in_child(lambda: (run_new_shape(sessions[0]), sessions.clear(), gc.collect()))


def test_a_child_can_drop_the_error_of_a_model_that_onnxruntime_refused():
    graph = Graph()
    graph.Erf(graph.input(4, dtype=np.float64))  # It has no kernel for this type.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    with pytest.raises(convopt.ConvoptError) as caught:
        convopt.InferenceSession(graph.model().SerializeToString(), options)
    errors = [caught]
    del caught
    time.sleep(0.05)
    assert succeeds_in_child(lambda: (errors.clear(), gc.collect()), seconds=5)


def test_a_fork_hook_of_the_hosts_that_wants_the_callers_lock_does_not_deadlock():
    script = """
import os, threading
lock, is_forking = threading.Lock(), threading.Event()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release)
os.register_at_fork(before=is_forking.set)
from convopt.support import forks
forks._LONGEST_WAIT = 0.1
with lock:
    threading.Thread(target=lambda: os.fork() or os._exit(0)).start()
    is_forking.wait()
    forks.delays_forks(int)()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=20)
