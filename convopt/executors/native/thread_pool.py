"""The process's one pool of workers: Python threads that live inside a native call while busy."""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import partial

from convopt.codegen.machine_code import Library
from convopt.codegen.object_cache import object_code, symbol_for
from convopt.executors.executor import aligned_bytes
from convopt.executors.native.runtime_code import emit_runtime, team_words, worker_symbol
from convopt.targets import host_target
from convopt.targets.host import MOST_THREADS

_Address, _Number = ctypes.c_void_p, ctypes.c_int64
_TIMESPEC_GET = ctypes.cast(
    ctypes.cdll.ucrtbase._timespec64_get
    if sys.platform == "win32"
    else ctypes.CDLL(None).timespec_get,
    _Address,
).value


class ThreadPool:
    def __init__(self) -> None:
        target = host_target()
        symbol = symbol_for("runtime", target)
        objects = object_code({symbol: partial(emit_runtime, symbol, target)}, target)
        self._library = Library(objects, worker_symbol(symbol))
        run_type = ctypes.CFUNCTYPE(None, _Address, _Number, *[_Address] * 4)
        self._run = run_type(self._library.address(symbol))
        self._work = ctypes.CFUNCTYPE(None, _Address, _Number)(
            self._library.address(worker_symbol(symbol))
        )
        self._start_afresh()
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def bound(self, steps: int, count: int, stride: int, threads: int) -> Callable[..., None]:
        """What runs some steps, given the context, the scratch and perhaps a clock."""
        table = (_Number * 4)(steps, count, stride, _TIMESPEC_GET)
        return partial(
            self._run_alone if threads == 1 else partial(self._run_shared, threads), table
        )

    def _run_alone(self, table: object, context: object, scratch: int, clock: int = 0) -> None:
        self._run(None, 1, table, context, scratch, clock)

    def _run_shared(
        self, threads: int, table: object, context: object, scratch: int, clock: int = 0
    ) -> None:
        # While another run has the workers, the cores are busy anyway: this one goes alone.
        if self._stopping or not self._in_use.acquire(blocking=False):
            self._run_alone(table, context, scratch, clock)
            return
        try:
            while len(self._workers) < threads - 1:
                self._add_worker()
            for _, bell in self._workers[: threads - 1]:
                if bell.locked():
                    bell.release()
            self._run(self._team_address, threads, table, context, scratch, clock)
        finally:
            self._in_use.release()

    def _start_afresh(self) -> None:
        """A forked child has no workers, and may have copied the team in the middle of a run."""
        self._team = aligned_bytes(8 * team_words(MOST_THREADS))
        self._team[:] = 0
        self._team_address = self._team.ctypes.data
        self._workers: list[tuple[threading.Thread, threading.Lock]] = []
        self._in_use, self._stopping = threading.Lock(), False

    def _add_worker(self) -> None:
        seat, bell = len(self._workers) + 1, threading.Lock()
        thread = threading.Thread(
            target=self._serve, args=(seat, bell), name="convopt", daemon=True
        )
        thread.start()
        self._workers.append((thread, bell))

    def _serve(self, seat: int, bell: threading.Lock) -> None:
        while bell.acquire() and not self._stopping:
            self._work(self._team_address, seat)

    def _stop(self) -> None:
        """A worker still spinning at exit would be running code that is being freed."""
        with self._in_use:
            self._stopping = True
            for thread, bell in self._workers:
                if bell.locked():
                    bell.release()
                thread.join()


_pools: dict[None, ThreadPool] = {}


def thread_pool() -> ThreadPool:
    # If two threads race here, the loser's pool never gets a worker.
    return _pools.get(None) or _pools.setdefault(None, ThreadPool())
