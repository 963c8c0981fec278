"""The generated runtime: running a table of steps, alone or with a pool's workers.

    void run(int64 *pool, int64 threads, const int64 *table, void **context, void *scratch,
             struct timespec *clock)
    void work(int64 *pool, int64 worker)

A table is the address of some steps, their count, the bytes of scratch for each thread, and the
address of C's `timespec_get`, which is read only when there is a clock. A step is (function,
arguments, tasks).

A run takes one of the pool's teams, or goes alone if none is free. It takes and frees the team
here, where no interrupt can come between. The caller has the team's seat 0. As many workers as
there are cores without a caller go to the running teams in turn, so a lone run always has worker n
in seat n, and on a full machine every run goes alone.

Each step's tasks are dealt to the seats in runs, so that a thread meets the same rows step after
step and finds them in its own cache. A thread that has finished looks at the other seats only while
the team counts some that are open, which is to say that they have unclaimed tasks.

Why there is no race:
1. Only the caller that set a team's bit writes its fields or deals its tasks.
2. A task is claimed by a compare-and-swap that lowers a seat's positive count, so it runs once. The
   count alone says which task that is, so it does not matter in which step it was first read.
3. The caller writes the fields before it deals (release), and a thread reads them only after it has
   claimed (acquire). The caller does not go on until every task is reported, and a thread reports
   after its last use of the team. So the fields hold still from a claim to its report, and every
   count is zero between steps.
4. A report releases a task's results, and the caller acquires all reports before it deals again. So
   each task sees the results of all earlier steps.
5. Scratch belongs to a seat. A worker locks its seat, and must claim one of that seat's own tasks
   before any other. That proves that the run has the seat, and so has scratch for it.
6. Which seat a worker watches, and how many the caller deals to, are only guesses. The caller takes
   whatever stays unclaimed, so it waits only for tasks that are running.
"""

import numpy as np

from convopt.codegen import ir
from convopt.codegen.code import Code
from convopt.codegen.system import Counter, count_bits, denormals_flushed, lowest_bit, pause
from convopt.codegen.values import (
    ADDRESS,
    I32,
    I64,
    VOID,
    Index,
    Int,
    Pointer,
    ceil_div,
    least,
    most,
)
from convopt.executors.native.step_code import ALONE_SLOT
from convopt.targets import Target
from convopt.targets.host import MOST_THREADS

STEP_FIELDS = 3
TIMESPEC = np.dtype([("seconds", np.int64), ("nanoseconds", np.long)], align=True)
_TIME_UTC = 1
_SPINS = 4000  # before an idle worker goes to sleep; enough to bridge calls made back to back
_SPINS_A_YIELD = 1024  # Most waits are shorter, and a yield may cost a whole time slice.

# Offsets in words. What threads write has two cache lines to itself, as lines are fetched in pairs.
_SPACING = 16
# A pool has a bit for each running team, its cores, and the address of a function that yields the
# core. The last two may be zero. Its teams follow.
RUNNING, CORES, YIELD = range(3)
# A team has the fields of its run, then those of its step, and then its seats.
_CONTEXT, _SCRATCH, _STRIDE, _THREADS = range(4)
_STEP, _HANDS, _OPEN, _PENDING = range(_SPACING, _SPACING + 4)  # `_HANDS` seats are dealt to.
_UNCLAIMED, _LOCK = range(2)  # of a seat
_TEAM_WORDS = (2 + MOST_THREADS) * _SPACING


def pool_words(teams: int, seats: int) -> int:
    return _SPACING + teams * _TEAM_WORDS - (MOST_THREADS - seats) * _SPACING


def worker_symbol(symbol: str) -> str:
    return f"{symbol}_work"


def emit_runtime(
    symbol: str, target: Target, module: ir.Module, *, teams: int, with_clock: bool = True
) -> None:
    parameters = [ADDRESS, I64, ADDRESS, ADDRESS, ADDRESS, I64]
    _emit_run(Code(module, symbol, parameters, target), teams, with_clock)
    _emit_work(Code(module, worker_symbol(symbol), [ADDRESS, I64], target))


def _emit_run(code: Code, teams: int, with_clock: bool) -> None:
    pool, threads, table, context, scratch, clock = code.parameters
    steps, (count, stride) = table.to(ADDRESS).read(), ((table.to(I64) + n).read() for n in (1, 2))
    pool, clock = pool.to(I64), clock if with_clock else None
    running = Counter(code, pool + RUNNING)
    bit = _take_team(code, running, threads, teams)
    team = _team(pool, bit)
    with code.when(bit > 0):
        for field, value in ((_CONTEXT, context), (_SCRATCH, scratch), (_STRIDE, stride)):
            (team + field).write(value)
        Counter(code, team + _THREADS).write(threads)
    with denormals_flushed(code):
        _stamp(code, table, clock, 0)
        for index in code.range(0, count):
            step = steps.to(I64) + index * STEP_FIELDS
            tasks, hands = (step + 2).read(), [code.integer(1)]
            for _ in code.once_if((bit > 0) & (tasks > 1), hands):
                hands[0] = _seats(pool, running.read(), bit, threads)
            with code.when(hands[0] < 2):
                _run_alone(code, step, tasks, context, scratch)
            with code.when(hands[0] > 1):
                _share(code, pool, team, step, tasks, least(hands[0], tasks))
            _stamp(code, table, clock, index + 1)
    with code.when(bit > 0):
        running.subtract(bit)
    code.finish()


def _take_team(code: Code, running: Counter, threads: Int, teams: int) -> Int:
    """The bit of a free team, which is now set; or zero, if the run is to go alone."""
    state = [threads - 1, code.integer(0)]  # whether to try, and the bit
    for _ in code.repeat(state, lambda: state[0] > 0):
        taken = running.read()
        bit = lowest_bit((1 << teams) - 1 - taken)
        state[:] = running.replace(taken, taken + bit).select(0, 1), bit
    return state[1]


def _team(pool: Pointer, bit: Int) -> Pointer:
    return pool + _SPACING + count_bits(bit - 1) * _TEAM_WORDS


def _seats(pool: Pointer, running: Int, bit: Int, threads: Int) -> Int:
    """How many of a running team's seats have a thread, the caller's included."""
    calls, rank = count_bits(running), count_bits(running % bit)
    spare = most((pool + CORES).read(), threads) - calls
    seats: Int = least(1 + ceil_div(most(spare - rank, 0), calls), threads)
    return seats


def _stamp(code: Code, table: Pointer, clock: Int | None, index: Index) -> None:
    """When profiling, note the time before the first step and after each."""
    if clock is None:
        return
    with code.when(clock > 0):
        timespec_get, place = (table.to(ADDRESS) + 3).read(), clock + index * TIMESPEC.itemsize
        code.builder.call(timespec_get.llvm, I32, place.llvm, I32(_TIME_UTC))


def _run_alone(code: Code, step: Pointer, tasks: Int, context: Pointer, scratch: Pointer) -> None:
    is_divided, flag = tasks > 1, context.to(I64) + ALONE_SLOT
    with code.when(is_divided):  # A needless write would take the context from workers' caches.
        flag.write(1)
    for task in code.range(0, tasks):
        _call(code, step, task, context, scratch)
    with code.when(is_divided):
        flag.write(0)


def _share(code: Code, pool: Pointer, team: Pointer, step: Pointer, tasks: Int, hands: Int) -> None:
    for field, value in ((_STEP, step), (_HANDS, hands), (_OPEN, hands), (_PENDING, tasks)):
        (team + field).write(value)
    for seat in code.range(0, hands):
        dealt = _dealt_before(seat + 1, tasks, hands) - _dealt_before(seat, tasks, hands)
        _of_seat(code, team, seat, _UNCLAIMED).write(dealt)
    _take_part(code, team, code.integer(0))
    pending, spins = Counter(code, team + _PENDING), [code.integer(0)]
    for _ in code.repeat(spins, lambda: pending.read() > 0):
        spins[0] = _spin(code, pool, spins[0])


def _emit_work(code: Code) -> None:
    pool, worker = code.parameters
    pool, idle = pool.to(I64), [code.integer(0)]  # spins with no seat
    with denormals_flushed(code):
        for _ in code.repeat(idle, lambda: idle[0] < _SPINS):
            idle[0], running = _spin(code, pool, idle[0]), Counter(code, pool + RUNNING).read()
            for _ in code.once_if(running > 0, idle):
                bit, seat = _place(code, running, worker)
                threads = Counter(code, _team(pool, bit) + _THREADS).read()
                for _ in code.once_if(seat < _seats(pool, running, bit, threads), idle):
                    _sit(code, pool, running, _team(pool, bit), seat)
                    idle[0] = code.integer(0)
    code.finish()


def _place(code: Code, running: Int, worker: Int) -> tuple[Int, Int]:
    """A worker's team, as its bit, and its seat there. Workers count from one."""
    calls, later = count_bits(running), [running]
    for _ in code.range(0, (worker - 1) % calls, carry=later):
        later[0] -= lowest_bit(later[0])
    return lowest_bit(later[0]), ceil_div(worker, calls)


def _sit(code: Code, pool: Pointer, running: Int, team: Pointer, seat: Int) -> None:
    """Take part in each step that deals tasks to the seat, until some run begins or ends."""
    unclaimed, lock = (_of_seat(code, team, seat, field) for field in (_UNCLAIMED, _LOCK))
    spins = [code.integer(0)]
    for _ in code.repeat(spins, lambda: ~(Counter(code, pool + RUNNING).read() != running)):
        has_tasks = unclaimed.read() > 0
        with code.when(has_tasks), code.when(lock.replace(code.integer(0), code.integer(1))):
            _take_part(code, team, seat)
            lock.write(0)
        spins[0] = _spin(code, pool, has_tasks.select(0, spins[0]))


def _spin(code: Code, pool: Pointer, spins: Int) -> Int:
    """Wait a moment. Now and then, offer the core to a thread that may be the one awaited."""
    pause(code)
    function = (pool + YIELD).read()
    with code.when((spins % _SPINS_A_YIELD > _SPINS_A_YIELD - 2) & (function != 0)):
        code.builder.call(code.pointer(function, I64).llvm, I32)
    return spins + 1


def _take_part(code: Code, team: Pointer, seat: Int) -> None:
    done, still_open = _drain(code, team, seat, seat), Counter(code, team + _OPEN)
    # A worker that got none of its own may be late for this step, and the next may not be its
    # run's.
    with code.when((done > 0) | (seat < 1)):
        hands, state = (team + _HANDS).read(), [code.integer(1), done]
        for _ in code.repeat(state, lambda: (state[0] < hands) & (still_open.read() > 0)):
            distance, done = state
            state[:] = distance + 1, done + _drain(code, team, (seat + distance) % hands, seat)
        Counter(code, team + _PENDING).subtract(state[1])


def _drain(code: Code, team: Pointer, owner: Int, seat: Int) -> Int:
    """Run the tasks still unclaimed of those dealt to `owner`, and count them."""
    unclaimed = _of_seat(code, team, owner, _UNCLAIMED)
    state = [unclaimed.read(), code.integer(0)]
    for _ in code.repeat(state, lambda: state[0] > 0):
        left, done = state
        claimed = unclaimed.replace(left, left - 1)
        with code.when(claimed):
            with code.when(left < 2):
                Counter(code, team + _OPEN).subtract(code.integer(1))
            step, context, scratch = (
                (team + field).to(ADDRESS).read() for field in (_STEP, _CONTEXT, _SCRATCH)
            )
            end = _dealt_before(owner + 1, (step.to(I64) + 2).read(), (team + _HANDS).read())
            _call(code, step, end - left, context, scratch + seat * (team + _STRIDE).read())
        state[:] = unclaimed.read(), claimed.select(done + 1, done)
    return state[1]


def _of_seat(code: Code, team: Pointer, seat: Index, field: int) -> Counter:
    return Counter(code, team + (2 + seat) * _SPACING + field)


def _dealt_before(seat: Index, tasks: Int, hands: Int) -> Index:
    return ceil_div(seat * tasks, hands)


def _call(code: Code, step: Pointer, task: Int, context: Pointer, scratch: Pointer) -> None:
    function, arguments = ((step.to(ADDRESS) + field).read() for field in range(2))
    code.builder.call(function.llvm, VOID, arguments.llvm, task.llvm, context.llvm, scratch.llvm)
