"""Atomic memory, spinning and the floating-point mode: what threads need of the processor."""

from collections.abc import Iterator
from contextlib import contextmanager

from convopt.codegen.code import Code
from convopt.codegen.values import I32, I64, VOID, Flag, Index, Int, Pointer, intrinsic

_X86_FLUSH_BITS = 0x8040
_ARM_FLUSH_BIT = 1 << 24
_FULL_SYSTEM = 15  # the scope of an Arm barrier


class Counter:
    """An integer that threads share. A write publishes all that its thread wrote before."""

    def __init__(self, code: Code, address: Pointer) -> None:
        self._code, self._builder, self._address = code, code.builder, address.llvm

    def read(self) -> Int:
        return Int(self._builder, self._builder.load_atomic(self._address, "acquire", 8, typ=I64))

    def write(self, value: Index) -> None:
        self._builder.atomic_rmw("xchg", self._address, self._code.integer(value).llvm, "release")

    def subtract(self, value: Int) -> None:
        self._builder.atomic_rmw("sub", self._address, value.llvm, "acq_rel")

    def replace(self, expected: Int, new: Int) -> Flag:
        """Whether it held `expected`, and so now holds `new`."""
        outcome = self._builder.cmpxchg(
            self._address, expected.llvm, new.llvm, "acq_rel", "acquire"
        )
        return Flag(self._builder, self._builder.extract_value(outcome, 1))


def pause(code: Code) -> None:
    if code.target.architecture == "x86_64":
        intrinsic(code.builder, "x86.sse2.pause", VOID)
    else:
        # Arm's own hint, yield, takes no time on most cores, so workers would sleep too soon.
        intrinsic(code.builder, "aarch64.isb", VOID, I32(_FULL_SYSTEM))


@contextmanager
def denormals_flushed(code: Code) -> Iterator[None]:
    """Denormal operands can slow a processor thirtyfold. The mode belongs to each thread."""
    builder = code.builder
    if code.target.architecture == "x86_64":
        saved, flushing = code.stack(1, I32), code.stack(1, I32)
        intrinsic(builder, "x86.sse.stmxcsr", VOID, saved.llvm)
        flushing.write(Int(builder, builder.or_(saved.read().llvm, I32(_X86_FLUSH_BITS))))
        intrinsic(builder, "x86.sse.ldmxcsr", VOID, flushing.llvm)
        yield
        intrinsic(builder, "x86.sse.ldmxcsr", VOID, saved.llvm)
    else:
        mode = intrinsic(builder, "aarch64.get.fpcr", I64)
        intrinsic(builder, "aarch64.set.fpcr", VOID, builder.or_(mode, I64(_ARM_FLUSH_BIT)))
        yield
        intrinsic(builder, "aarch64.set.fpcr", VOID, mode)
