"""A host that does everything at once. From tests/: python -m support.soak SECONDS

It ends with status 0 unless a result was wrong, or something crashed, hung or grew.
"""

import ctypes
import faulthandler
import gc
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from pathlib import Path

import numpy as np
import numpy.testing  # now, since a fork in the middle of this import would hang the child
import onnx

import convopt
from support.graphs import MOBILENET, Graph, assert_close, noise, run_reference
from support.hosting import mixed_model, succeeds_in_child

LONGEST_SILENCE = 90  # seconds without progress in some thread
# The resident size also has the gaps in each thread's heap, so the other figures find leaks sooner.
MOST_GROWTH = {
    "allocated MiB": 8,
    "Python's blocks": 10_000,
    "resident MiB": 25,
    "mappings": 150,
    "threads": 4,
    "descriptors": 4,
}
HEAVY_CHANNELS = 1100  # enough for the weights to be packed by a pool of threads


class Case:
    def __init__(self, model, name, shapes, **options):
        self.model, self.options = model, {"input_shapes": {name: shapes[0]}, **options}
        self.feeds = [noise(model, **{name: shape}) for shape in shapes]
        self.expected = [run_reference(model, feed) for feed in self.feeds]
        self.compiled = convopt.compile(model, **self.options)
        self.session = self.compiled.session(threads=2)

    def check(self, session, chance):
        index = chance.randrange(len(self.feeds))
        assert_close(session.run(None, self.feeds[index]), self.expected[index], 1e-3)


def make_cases():
    heavy = Graph()
    x = heavy.input(1, HEAVY_CHANNELS, 2, "width")
    for _ in range(2):
        x = heavy.conv(x, HEAVY_CHANNELS, HEAVY_CHANNELS, 1)
    widths = [(1, 8, 16, width) for width in range(8, 80)]
    return [
        Case(mixed_model(), "x", widths, algorithm="winograd_f2"),
        Case(onnx.load(MOBILENET), "image", [(batch, 3, 96, 96) for batch in (1, 2, 3)]),
        Case(heavy.model(), "x", [(1, HEAVY_CHANNELS, 2, width) for width in (2, 3)], strict=True),
    ]


class Soak:
    def __init__(self, folder):
        self.folder, self.cases, self.arrays = folder, make_cases(), {}
        self.counts, self.is_over, self.may_interrupt = Counter(), False, False
        self.last_seen = {}

    def run(self, chance):
        case = chance.choice(self.cases)
        case.check(case.session, chance)

    def replace_session(self, chance):
        case = chance.choice(self.cases)
        backend = chance.choice(["native"] * 5 + ["numpy"])
        case.check(session := case.compiled.session(backend, chance.randint(1, 3)), chance)
        if backend == "native":
            case.session = session

    def compile_again(self, chance):
        case = chance.choice(self.cases)
        case.compiled = convopt.compile(case.model, **case.options)
        case.compiled.save(self.folder / "model.onnx")
        if cached := list(Path(os.environ["CONVOPT_CACHE_DIR"]).glob("objects/convopt_*")):
            chance.choice(cached).unlink(missing_ok=True)  # so that LLVM is kept busy

    def use(self, chance):
        actions = [self.run, self.replace_session, self.compile_again]
        chance.choices(actions, [20, 4, 1])[0](chance)

    def allocate(self, chance):
        array = self.arrays[chance.randrange(3)] = np.empty(chance.randint(1, 6) << 29, np.uint8)
        array[0] = 1
        time.sleep(0.05)

    def fork(self, chance):
        def work():
            for action in (self.run, self.run, self.replace_session, self.use):
                action(chance)
            self.cases.clear()
            gc.collect()

        assert succeeds_in_child(work, LONGEST_SILENCE), "a child failed or hung"
        time.sleep(chance.random() / 2)

    def send_signal(self, chance):
        time.sleep(chance.random() / 10)
        os.kill(os.getpid(), signal.SIGINT)

    def interrupt(self, *_):
        if self.may_interrupt:
            self.may_interrupt = False
            raise KeyboardInterrupt

    def repeat(self, action, seed):
        chance = random.Random(seed)
        try:
            while not self.is_over:
                self.last_seen[seed] = time.monotonic()
                action(chance)
                self.counts[action.__name__] += 1
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def use_until_interrupted(self, chance):
        try:
            self.may_interrupt = True
            self.use(chance)
            self.may_interrupt = False
        except BaseException:
            # Other libraries turn some interrupts into errors of their own.
            if self.may_interrupt:
                raise
            self.counts["interrupted"] += 1


class HeapFigures(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("earlier", ctypes.c_size_t * 7),
        ("allocated", ctypes.c_size_t),
        ("later", ctypes.c_size_t * 2),
    )


def usage():
    gc.collect()
    libc, process = ctypes.CDLL(None), Path("/proc/self")
    libc.malloc_trim(0)
    libc.mallinfo2.restype = HeapFigures
    pages = int((process / "statm").read_text().split()[1])
    return {
        "allocated MiB": libc.mallinfo2().allocated >> 20,
        "Python's blocks": sys.getallocatedblocks(),
        "resident MiB": pages * os.sysconf("SC_PAGE_SIZE") >> 20,
        "mappings": len((process / "maps").read_text().splitlines()),
        "threads": len(list((process / "task").iterdir())),
        "descriptors": len(list((process / "fd").iterdir())),
    }


def main(seconds, folder):
    faulthandler.enable()
    os.environ["CONVOPT_CACHE_DIR"] = str(folder / "cache")
    soak, chance, samples = Soak(folder), random.Random(0), []
    signal.signal(signal.SIGINT, soak.interrupt)
    sys.unraisablehook = lambda error: (
        isinstance(error.exc_value, KeyboardInterrupt) or sys.__unraisablehook__(error)
    )
    actions = [soak.use, soak.use, soak.allocate, soak.fork, soak.send_signal]
    threads = [
        threading.Thread(target=soak.repeat, args=(action, seed), daemon=True)
        for seed, action in enumerate(actions, 1)
    ]
    for thread in threads:
        thread.start()
    start = time.monotonic()
    while (now := time.monotonic()) < start + seconds:
        soak.use_until_interrupted(chance)
        if now > start + len(samples) * seconds / 120:
            samples.append(usage())
        if now > min(soak.last_seen.values()) + LONGEST_SILENCE:
            faulthandler.dump_traceback()
            sys.exit("a thread hung")
    soak.is_over = True
    for thread in threads:
        thread.join()

    print(dict(soak.counts))
    assert all(soak.counts[name] for name in ("interrupted", "use", "allocate", "fork"))
    assert not list(folder.rglob("*.part"))
    third = len(samples) // 3  # the first is for warming up
    grown = []
    for name, most in MOST_GROWTH.items():
        # Work in progress only adds to a figure, so a leak shows in its least value.
        before, after = (
            min(sample[name] for sample in part)
            for part in (samples[third : 2 * third], samples[2 * third :])
        )
        print(f"{name}: {before} in the middle third, {after} in the last")
        grown += [name] * (after - before > most)
    assert not grown


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(float(sys.argv[1]), Path(temporary))
