"""The process's one pool of workers: Python threads that live inside a native call while busy."""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from convopt.codegen.machine_code import Library
from convopt.codegen.object_cache import object_code, symbol_for
from convopt.executors.executor import aligned_bytes
from convopt.executors.native.runtime_code import (
    CORES,
    RUNNING,
    YIELD,
    emit_runtime,
    pool_words,
    worker_symbol,
)
from convopt.support.interrupts import uninterrupted
from convopt.targets import Target
from convopt.targets.host import MOST_THREADS, host_target

_Address, _Number = ctypes.c_void_p, ctypes.c_int64
_TEAMS = 32  # Any further calls at the same time run alone.

if sys.platform == "win32":
    _functions = ctypes.cdll.ucrtbase._timespec64_get, ctypes.windll.kernel32.SwitchToThread
else:
    _functions = ctypes.CDLL(None).timespec_get, ctypes.CDLL(None).sched_yield
_TIMESPEC_GET, _YIELD = (ctypes.cast(function, _Address).value or 0 for function in _functions)


class _Worker(NamedTuple):
    thread: threading.Thread
    bell: SimpleQueue[None]  # an entry wakes the thread


class ThreadPool:
    def __init__(self, objects: dict[str, bytes], cores: int) -> None:
        (symbol,), self._cores = objects, min(cores, MOST_THREADS)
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
        if not self._stopping:
            # These are the workers that can have a seat, once this call has a team too.
            calls = self._words[RUNNING].bit_count() + 1
            for number in range(1, min(calls * threads, max(self._cores, threads)) - calls + 1):
                _, bell = self._workers.get(number) or self._add_worker(number)
                if bell.empty():
                    bell.put(None)
        self._run(self._address, threads, table, context, scratch, clock)

    def _start_afresh(self) -> None:
        """A forked child has no workers, and may have copied the teams in the middle of a run."""
        memory = aligned_bytes(8 * pool_words(_TEAMS, MOST_THREADS))
        memory[:] = 0
        self._words, self._address = memory.data.cast("q"), memory.ctypes.data
        self._words[CORES], self._words[YIELD] = self._cores, _YIELD
        self._workers: dict[int, _Worker] = {}  # by number
        self._stopping = False

    @uninterrupted
    def _add_worker(self, number: int) -> _Worker:
        bell: SimpleQueue[None] = SimpleQueue()
        thread = threading.Thread(None, self._serve, "convopt", (number, bell), daemon=True)
        worker = self._workers.setdefault(number, _Worker(thread, bell))
        if worker.thread is thread:  # else another caller was quicker
            # If the process has no threads left, the others take this one's tasks.
            with suppress(RuntimeError):
                thread.start()
        return worker

    def _serve(self, number: int, bell: SimpleQueue[None]) -> None:
        while bell.get() is None and not self._stopping:
            self._work(self._address, number)

    def _stop(self) -> None:
        """A worker still spinning at exit would be reading memory that is being freed."""
        self._stopping = True
        for thread, bell in self._workers.copy().values():
            bell.put(None)
            if thread.is_alive():
                thread.join()


_pools: dict[None, ThreadPool] = {}


def thread_pool(target: Target, held: dict[str, bytes]) -> ThreadPool:
    """Its code is added to `held` even if the pool exists, since a bundle must have all of it."""
    symbol = symbol_for("runtime", target)
    objects = object_code(
        {symbol: partial(emit_runtime, symbol, target, teams=_TEAMS)}, target, held
    )
    # If two threads race here, the loser's pool never gets a worker.
    return _pools.get(None) or _pools.setdefault(None, ThreadPool(objects, host_target().cores))
