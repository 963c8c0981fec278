"""Making a fork wait for work that a child could not recover from.

A child has only the thread that forked, so a lock that another thread held stays held for ever.
Compiling and planning take many locks that are not convopt's to renew: those of imports, of
`functools.cached_property` in Python 3.11, and of llvmlite, onnxruntime and BLAS.
"""

# These two take a lock before a fork, and guarded work may need it. Hooks run in reverse order,
# so theirs have to be registered before this module's.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
import time
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_LONGEST_WAIT = 60  # seconds; a plug-in might itself be waiting for the thread that forks
_forking = threading.RLock()
_busy: dict[int, threading.Lock] = {}  # by thread, a lock that it holds until its work is done


def delays_forks(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Many threads may be inside such functions at once, but none while another forks.

    The function must not wait for a thread that has yet to enter one.
    """

    @wraps(function)
    def guarded(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        thread, lock = threading.get_ident(), threading.Lock()
        if thread in _busy:
            return function(*arguments, **keywords)
        with lock:
            try:
                with _forking:
                    _busy[thread] = lock
                return function(*arguments, **keywords)
            finally:
                _busy.pop(thread, None)

    return guarded


def _wait_for_other_threads() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    for thread, lock in _busy.copy().items():
        if thread != threading.get_ident():
            lock.acquire(timeout=max(0, deadline - time.monotonic()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_other_threads, after_in_child=_busy.clear)
    # An interrupt could cut a Python function short, but not these methods.
    os.register_at_fork(
        before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_forking.release
    )
