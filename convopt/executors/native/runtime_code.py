"""The generated runtime: running a table of steps, alone or with workers.

    void run(int64 *team, int64 threads, const int64 *table, void **context, void *scratch,
             struct timespec *clock)
    void work(int64 *team, int64 seat)

A table is the address of some steps, their count, the bytes of scratch for each thread, and the
address of C's `timespec_get`, which is read only when there is a clock.
A step is (function, arguments, tasks). Its tasks are dealt to the threads in runs, so that a
thread meets the same rows step after step and finds them in its own cache; a thread that has
finished takes from the others. A step cannot end while a claimed task is unreported, so whoever
has claimed one can trust the team's fields. A run that finds the team in use goes alone, since
the cores are busy anyway. It takes and frees the team here, where no interrupt can come between.
"""

import numpy as np

from convopt.codegen import ir
from convopt.codegen.code import Code
from convopt.codegen.system import Counter, denormals_flushed, pause
from convopt.codegen.values import ADDRESS, I32, I64, VOID, Index, Int, Pointer, ceil_div
from convopt.targets import Target

STEP_FIELDS = 3
TIMESPEC = np.dtype([("seconds", np.int64), ("nanoseconds", np.long)], align=True)
_TIME_UTC = 1
_SPINS = 4000  # before an idle worker goes to sleep; enough to bridge calls made back to back

# The team, in words. Each counter has two cache lines to itself, as lines are fetched in pairs.
_STEP, _CONTEXT, _SCRATCH, _STRIDE, _THREADS = range(5)
_SPACING = 16
_PENDING, _RUNNING, _UNCLAIMED = _SPACING, 2 * _SPACING, 3 * _SPACING


def team_words(seats: int) -> int:
    return _UNCLAIMED + seats * _SPACING


def worker_symbol(symbol: str) -> str:
    return f"{symbol}_work"


def emit_runtime(
    symbol: str, target: Target, module: ir.Module, *, with_clock: bool = True
) -> None:
    parameters = [ADDRESS, I64, ADDRESS, ADDRESS, ADDRESS, I64]
    _emit_run(Code(module, symbol, parameters, target), with_clock)
    _emit_work(Code(module, worker_symbol(symbol), [ADDRESS, I64], target))


def _emit_run(code: Code, with_clock: bool) -> None:
    team, threads, table, context, scratch, clock = code.parameters
    steps, (count, stride) = table.to(ADDRESS).read(), ((table.to(I64) + n).read() for n in (1, 2))
    clock = clock if with_clock else None
    team, running = team.to(I64), Counter(code, team.to(I64) + _RUNNING)
    granted = [code.integer(1)]
    for _ in code.once_if(threads > 1, granted):
        granted[0] = running.replace(code.integer(0), threads).select(threads, 1)
    (threads,) = granted
    with code.when(threads > 1):
        for field, value in (
            (_CONTEXT, context),
            (_SCRATCH, scratch),
            (_STRIDE, stride),
            (_THREADS, threads),
        ):
            (team + field).write(value)
    with denormals_flushed(code):
        _stamp(code, table, clock, 0)
        for index in code.range(0, count):
            step = steps.to(I64) + index * STEP_FIELDS
            tasks = (step + 2).read()
            shared = (threads > 1) & (tasks > 1)
            with code.when(~shared):
                for task in code.range(0, tasks):
                    _call(code, step, task, context, scratch)
            with code.when(shared):
                _share(code, team, step, tasks, threads)
            _stamp(code, table, clock, index + 1)
    with code.when(threads > 1):
        running.write(0)
    code.finish()


def _stamp(code: Code, table: Pointer, clock: Int | None, index: Index) -> None:
    """When profiling, note the time before the first step and after each."""
    if clock is None:
        return
    with code.when(clock > 0):
        timespec_get, place = (table.to(ADDRESS) + 3).read(), clock + index * TIMESPEC.itemsize
        code.builder.call(timespec_get.llvm, I32, place.llvm, I32(_TIME_UTC))


def _share(code: Code, team: Pointer, step: Pointer, tasks: Int, threads: Int) -> None:
    pending = Counter(code, team + _PENDING)
    (team + _STEP).write(step)
    (team + _PENDING).write(tasks)
    for seat in code.range(0, threads):
        dealt = _dealt_before(seat + 1, tasks, threads) - _dealt_before(seat, tasks, threads)
        _unclaimed(code, team, seat).write(dealt)
    _take_part(code, team, code.integer(0))
    for _ in code.repeat([], lambda: pending.read() > 0):
        pause(code)


def _emit_work(code: Code) -> None:
    team, seat = code.parameters
    team, spins = team.to(I64), [code.integer(0)]
    with denormals_flushed(code):
        for _ in code.repeat(spins, lambda: spins[0] < _SPINS):
            with code.when(_unclaimed(code, team, seat).read() > 0):
                _take_part(code, team, seat)
            pause(code)
            spins[0] = (seat < Counter(code, team + _RUNNING).read()).select(0, spins[0] + 1)
    code.finish()


def _take_part(code: Code, team: Pointer, seat: Int) -> None:
    done = [_drain(code, team, seat, seat)]
    # A worker that got none of its own may be late for this step, and the next may not be its
    # run's.
    with code.when((done[0] > 0) | (seat < 1)):
        threads = (team + _THREADS).read()
        for distance in code.range(1, threads, carry=done):
            done[0] += _drain(code, team, (seat + distance) % threads, seat)
        Counter(code, team + _PENDING).subtract(done[0])


def _drain(code: Code, team: Pointer, owner: Int, seat: Int) -> Int:
    """Run the tasks still unclaimed of those dealt to `owner`, and count them."""
    unclaimed = _unclaimed(code, team, owner)
    state = [unclaimed.read(), code.integer(0)]
    for _ in code.repeat(state, lambda: state[0] > 0):
        left, done = state
        claimed = unclaimed.replace(left, left - 1)
        with code.when(claimed):
            step, context, scratch = (
                (team + field).to(ADDRESS).read() for field in (_STEP, _CONTEXT, _SCRATCH)
            )
            end = _dealt_before(owner + 1, (step.to(I64) + 2).read(), (team + _THREADS).read())
            _call(code, step, end - left, context, scratch + seat * (team + _STRIDE).read())
        state[:] = unclaimed.read(), claimed.select(done + 1, done)
    return state[1]


def _unclaimed(code: Code, team: Pointer, seat: Index) -> Counter:
    return Counter(code, team + _UNCLAIMED + seat * _SPACING)


def _dealt_before(seat: Index, tasks: Int, threads: Int) -> Index:
    return ceil_div(seat * tasks, threads)


def _call(code: Code, step: Pointer, task: Int, context: Pointer, scratch: Pointer) -> None:
    function, arguments = ((step.to(ADDRESS) + field).read() for field in range(2))
    code.builder.call(function.llvm, VOID, arguments.llvm, task.llvm, context.llvm, scratch.llvm)
