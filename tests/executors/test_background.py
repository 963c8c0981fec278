"""Whoever asks for a job's result gets it, whatever has become of the other threads."""

import _thread
import os
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
from support.hosting import interrupt_everywhere, succeeds_in_child

from convopt.support.background import Job, start

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def results_of(functions, threads):
    start(jobs := [Job(function) for function in functions], threads)
    return [job.result() for job in jobs]


def test_jobs_begin_together_before_they_are_asked_for_and_are_done_once():
    barrier = threading.Barrier(4, timeout=60)
    start(jobs := [Job(barrier.wait) for _ in range(3)], 3)
    own = barrier.wait()
    assert {own, *(job.result() for job in jobs)} == {0, 1, 2, 3}


def test_one_thread_is_the_callers(monkeypatch):
    monkeypatch.setattr(_thread, "start_new_thread", None)
    assert results_of([threading.get_ident] * 3, 1) == [threading.get_ident()] * 3


def test_a_process_may_have_no_threads_left(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(_thread, "start_new_thread", refuse)
    assert results_of([int, str], 2) == [0, ""]


def test_an_error_in_another_thread_reaches_the_caller():
    began = threading.Event()
    start([job := Job(lambda: began.set() or 1 / 0)], 2)
    assert began.wait(60)
    with pytest.raises(ZeroDivisionError):
        job.result()


def test_a_job_has_its_makers_context():
    began = threading.Event()
    with np.errstate(over="ignore"):
        start([job := Job(lambda: began.set() or np.geterr()["over"])], 2)
    assert began.wait(60)
    assert job.result() == "ignore"


def test_an_interrupt_leaves_every_job_to_be_had():
    jobs = []

    def work():
        jobs[:] = [Job(partial(abs, -number)) for number in range(4)]
        start(jobs, 2)
        for job in jobs:
            job.result()

    def collect():
        results = []
        thread = threading.Thread(
            target=lambda: results.extend(job.result() for job in jobs), daemon=True
        )
        thread.start()
        thread.join(60)
        assert results == list(range(len(jobs)))

    assert interrupt_everywhere(work, collect, ["background.py", "forks.py"]) > 10


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_child_gets_the_results_of_jobs_begun_and_not_begun():
    began = threading.Event()
    jobs = [Job(lambda: began.set() or threading.Event().wait(0.02)) for _ in range(12)]
    start(jobs, 2)
    assert began.wait(60)
    assert succeeds_in_child(lambda: [job.result() for job in jobs] + results_of([int] * 4, 2))
    assert not any(job.result() for job in jobs)


def test_exit_waits_for_a_job_that_has_begun():
    script = """
import os, threading, time
from convopt.support.background import Job, start
began = threading.Event()
start([Job(lambda: (began.set(), time.sleep(0.3), os.write(1, b"ended")))], 2)
began.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"ended"
