"""Jobs that other threads start on early, and that whoever needs a result does if they have not.

No one waits for a job that has yet to begin. So nothing is lost if a thread cannot be started, if
a forked child has none, or if an interrupt comes as jobs are handed over.
"""

import _thread
import atexit
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import Any, Generic

from convopt.support.forks import Result, delays_forks

_MOST_THREADS = 8  # More would only wait for the GIL.


class Job(Generic[Result]):
    def __init__(self, function: Callable[[], Result]) -> None:
        self._function, self._context = function, copy_context()
        self._results: list[Result] = []
        self._lock = threading.RLock()  # A signal's handler may ask for the same result.

    @delays_forks
    def result(self) -> Result:
        """A job that failed in another thread is done again here, so its error is raised here."""
        with self._lock:
            if not self._results:
                self._results.append(self._context.copy().run(self._function))
            return self._results[0]

    def attempt(self) -> None:
        """Do the job, unless another thread is doing it."""
        if self._lock.acquire(blocking=False):
            with suppress(Exception):
                self.result()
            self._lock.release()


_waiting: deque[Job[Any]] = deque()
_permits = [threading.Lock() for _ in range(_MOST_THREADS)]  # A thread holds one for each job.


def start(jobs: Sequence[Job[Any]], threads: int) -> None:
    """Have up to `threads` work on the jobs. They end when none is left. One means the caller's."""
    if threads > 1:
        _waiting.extend(jobs)
        with suppress(RuntimeError):  # The process has no threads left, or is ending.
            for _ in range(min(threads, len(jobs), _MOST_THREADS)):
                _thread.start_new_thread(_serve, (threads,))


def _serve(threads: int) -> None:
    while _waiting and _attempt_next(threads):
        pass


@delays_forks
def _attempt_next(threads: int) -> bool:
    """False if so many threads are at work already."""
    for permit in _permits[:threads]:
        if permit.acquire(blocking=False):
            try:
                with suppress(IndexError):
                    _waiting.popleft().attempt()
            finally:
                permit.release()
            return True
    return False


@atexit.register
def _stop() -> None:
    """A thread still inside a library at exit would be using what the library is freeing."""
    for permit in _permits:
        permit.acquire()
