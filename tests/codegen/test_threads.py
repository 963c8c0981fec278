"""Several threads generate code at once, and it is the code that one thread generates."""

import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
from llvmlite import binding as llvm

from convopt.codegen import ir, object_cache
from convopt.codegen.code import Code
from convopt.codegen.machine_code import compile_module
from convopt.codegen.object_cache import object_code, start_generating, symbol_for
from convopt.codegen.values import ADDRESS, F32, I64
from convopt.targets import host_target


def emit_polynomial(degree, symbol, module):
    code = Code(module, symbol, [ADDRESS, I64], host_target())
    data, count = code.parameters[0].to(F32), code.parameters[1]
    for first, mask in code.vectors(0, count):
        total = x = (data + first).load(code.lanes, mask)
        for power in range(degree):
            total = code.fma(total, x, power + 0.5)
        (data + first).store(total, mask)
    code.finish()


def generators(count):
    symbols = {degree: symbol_for(degree, host_target()) for degree in range(count)}
    return {symbol: partial(emit_polynomial, degree, symbol) for degree, symbol in symbols.items()}


@pytest.fixture(autouse=True)
def unusable_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CONVOPT_CACHE_DIR", str(tmp_path / "file"))


def test_the_code_does_not_depend_on_threads():
    alone = object_code(generators(40), host_target(), {}, threads=1)
    assert len({*alone.values()}) == 40
    assert object_code(generators(40), host_target(), {}, threads=4) == alone


def test_code_begun_ahead_is_generated_once_even_without_a_cache(monkeypatch):
    compiled = threading.Semaphore(0)

    def counted(*arguments):
        compiled.release()
        return compile_module(*arguments)

    monkeypatch.setattr(object_cache, "compile_module", counted)
    for _ in range(2):
        start_generating(generators(3), host_target(), {}, threads=2)
    assert all(compiled.acquire(timeout=60) for _ in range(3))
    assert all(object_code(generators(3), host_target(), {}, threads=2).values())
    assert not compiled.acquire(blocking=False)


def test_this_llvmlite_emits_outside_its_lock(monkeypatch):
    """Otherwise convopt falls back on the method that takes the lock, and is only slower."""
    monkeypatch.delattr(llvm.TargetMachine, "emit_object")
    emit_polynomial(1, "function", module := ir.Module())
    assert compile_module(module, host_target())


def test_a_process_may_end_while_code_is_generated():
    script = """
import time
from test_threads import start_generating, generators, host_target
start_generating(generators(500), host_target(), {}, threads=4)
time.sleep(0.2)
"""
    subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, check=True, timeout=120
    )
