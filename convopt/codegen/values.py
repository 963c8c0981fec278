"""Values of generated code. Python's operators on them emit instructions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, Self, TypeAlias

import numpy as np
from llvmlite import ir

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
ADDRESS = ir.PointerType()
VOID = ir.VoidType()

# A Python int while it is known, an `Int` when only the running code knows it. Index arithmetic
# that both executors share is written over this.
Index: TypeAlias = Any


class Value:
    def __init__(self, builder: ir.IRBuilder, llvm: ir.Value) -> None:
        self.builder = builder
        self.llvm = llvm

    def like(self, llvm: ir.Value) -> Self:
        return type(self)(self.builder, llvm)

    def coerce(self, other: Any) -> ir.Value:
        return other.llvm if isinstance(other, Value) else constant(self.llvm.type, other)

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth until it runs: use Code.when or select")


class Flag(Value):
    """A condition, or one for each lane."""

    def __and__(self, other: Flag | bool) -> Flag:
        return (
            self if other is True else self.like(self.builder.and_(self.llvm, self.coerce(other)))
        )

    __rand__ = __and__

    def __or__(self, other: Flag) -> Flag:
        return self.like(self.builder.or_(self.llvm, other.llvm))

    def __invert__(self) -> Flag:
        return self.like(self.builder.not_(self.llvm))

    def select(self, chosen: Any, otherwise: Any) -> Any:
        model = next((side for side in (chosen, otherwise) if isinstance(side, Value)), None)
        if model is None:
            model = Int(self.builder, I64(0))
        sides = model.coerce(chosen), model.coerce(otherwise)
        return model.like(self.builder.select(self.llvm, *sides))

    def any(self) -> Flag:
        bits = self.builder.bitcast(self.llvm, ir.IntType(self.llvm.type.count))
        return self.like(self.builder.icmp_unsigned("!=", bits, bits.type(0)))


class Number(Value):
    """What scalars and vectors share."""

    def _emit(self, on_integers: str, on_floats: str, left: Any, right: Any) -> Self:
        instruction = getattr(self.builder, on_floats if self.is_float else on_integers)
        flags = ["nsw"] * (isinstance(self, Int) and on_integers in ("add", "sub", "mul"))
        return self.like(instruction(self.coerce(left), self.coerce(right), flags=flags))

    def _compare(self, relation: str, other: Any) -> Flag:
        if not self.is_float:
            compare = self.builder.icmp_signed
        else:
            compare = self.builder.fcmp_unordered if relation == "!=" else self.builder.fcmp_ordered
        return Flag(self.builder, compare(relation, self.llvm, self.coerce(other)))

    @property
    def is_float(self) -> bool:
        return getattr(self.llvm.type, "element", self.llvm.type) in (F32, F64)

    def __add__(self, other: Any) -> Self:
        return self._emit("add", "fadd", self, other)

    def __radd__(self, other: Any) -> Self:
        return self.__add__(other)

    def __sub__(self, other: Any) -> Self:
        return self._emit("sub", "fsub", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self._emit("sub", "fsub", other, self)

    def __mul__(self, other: Any) -> Self:
        return self._emit("mul", "fmul", self, other)

    def __rmul__(self, other: Any) -> Self:
        return self.__mul__(other)

    def __neg__(self) -> Self:
        return self._emit("sub", "fsub", -0.0 if self.is_float else 0, self)

    def __lt__(self, other: Any) -> Flag:
        return self._compare("<", other)

    def __le__(self, other: Any) -> Flag:
        return self._compare("<=", other)

    def __gt__(self, other: Any) -> Flag:
        return self._compare(">", other)

    def __ge__(self, other: Any) -> Flag:
        return self._compare(">=", other)

    def __ne__(self, other: Any) -> Flag:  # type: ignore[override]
        return self._compare("!=", other)


class Int(Number):
    """A 64-bit integer. Division and remainder are for values that are not negative."""

    def __add__(self, other: Index) -> Self:
        return self if _is(other, 0) else super().__add__(other)

    def __mul__(self, other: Index) -> Self:
        return self if _is(other, 1) else super().__mul__(other)

    def __floordiv__(self, other: Index) -> Self:
        return self if _is(other, 1) else self._emit("udiv", "", self, other)

    def __rfloordiv__(self, other: int) -> Self:
        return self._emit("udiv", "", other, self)

    def __mod__(self, other: Index) -> Self:
        return self._emit("urem", "", self, other)

    def within(self, extent: Index) -> Flag:
        """0 <= self < extent."""
        return Flag(self.builder, self.builder.icmp_unsigned("<", self.llvm, self.coerce(extent)))


class Vector(Number):
    @property
    def lanes(self) -> int:
        return int(self.llvm.type.count)

    def __truediv__(self, other: Any) -> Self:
        return self._emit("sdiv", "fdiv", self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self._emit("sdiv", "fdiv", other, self)

    def __and__(self, mask: int) -> Self:
        return self.like(self.builder.and_(self.llvm, self.coerce(mask)))

    def __xor__(self, mask: int) -> Self:
        return self.like(self.builder.xor(self.llvm, self.coerce(mask)))

    def __lshift__(self, bits: int) -> Self:
        return self._emit("shl", "", self, bits)

    def __rshift__(self, bits: int) -> Self:
        return self._emit("ashr", "", self, bits)

    def convert(self, element: ir.Type, signed: bool = True) -> Vector:
        """To another type, in whose range the values must lie. F64 goes only to and from F32."""
        own, kind = self.llvm.type.element, ir.VectorType(element, self.lanes)
        if own == element:
            return self
        if F64 in (own, element):
            resize = self.builder.fptrunc if own == F64 else self.builder.fpext
            return self.like(resize(self.llvm, kind))
        if element == F32:
            return self.like(self.builder.sitofp(self.llvm, kind))
        if own == F32:
            return self.like(
                self.builder.fptosi(self.llvm, ir.VectorType(I32, self.lanes))
            ).convert(element)
        widen = self.builder.sext if signed else self.builder.zext
        return self.like(
            (widen if element.width > own.width else self.builder.trunc)(self.llvm, kind)
        )

    def bits_as(self, element: ir.Type) -> Vector:
        """The same bits, as however many lanes of another type they make."""
        lanes = self.lanes * _bits(self.llvm.type.element) // _bits(element)
        return self.like(self.builder.bitcast(self.llvm, ir.VectorType(element, lanes)))

    def shuffle(self, other: Vector, picks: Sequence[int]) -> Vector:
        """The picked lanes, counting through this vector and then `other`."""
        return self.like(self.builder.shuffle_vector(self.llvm, other.llvm, _lane_numbers(*picks)))


class Pointer(Value):
    """The address of an element. Offsets count elements."""

    def __init__(self, builder: ir.IRBuilder, llvm: ir.Value, element: ir.Type = I8) -> None:
        super().__init__(builder, llvm)
        self.element = element

    def like(self, llvm: ir.Value) -> Self:
        return type(self)(self.builder, llvm, self.element)

    def to(self, element: ir.Type) -> Pointer:
        return Pointer(self.builder, self.llvm, element)

    def __add__(self, offset: Index) -> Pointer:
        if _is(offset, 0):
            return self
        index = offset.llvm if isinstance(offset, Int) else I64(offset)
        return self.like(self.builder.gep(self.llvm, [index], source_etype=self.element))

    def differs_from(self, other: Pointer) -> Flag:
        return Flag(self.builder, self.builder.icmp_unsigned("!=", self.llvm, other.llvm))

    def read(self, aligned: bool = True) -> Any:
        """The integer or address here."""
        kind = Pointer if self.element is ADDRESS else Int
        return kind(
            self.builder,
            self.builder.load(self.llvm, typ=self.element, align=None if aligned else 1),
        )

    def write(self, value: Value | int) -> None:
        self.builder.store(
            value.llvm if isinstance(value, Value) else self.element(value), self.llvm
        )

    def load(self, lanes: int, mask: Flag | None = None) -> Vector:
        """A vector. Lanes outside `mask` are not touched, and read as zero."""
        kind = ir.VectorType(self.element, lanes)
        if mask is None:
            return Vector(self.builder, self.builder.load(self.llvm, typ=kind, align=1))
        name = f"masked.load.{mangled(kind)}.p0"
        arguments = self.llvm, I32(1), mask.llvm, constant(kind, 0)
        return Vector(self.builder, intrinsic(self.builder, name, kind, *arguments))

    def store(self, vector: Vector, mask: Flag | None = None) -> None:
        if mask is None:
            self.builder.store(vector.llvm, self.llvm, align=1)
        else:
            name = f"masked.store.{mangled(vector.llvm.type)}.p0"
            intrinsic(self.builder, name, VOID, vector.llvm, self.llvm, I32(1), mask.llvm)

    def broadcast(self, lanes: int) -> Vector:
        """The element here, in every lane."""
        return splat(self.builder, self.builder.load(self.llvm, typ=self.element, align=1), lanes)

    def prefetch(self, level: int = 1) -> None:
        """Start fetching this line into that level of cache. Any address is safe."""
        intrinsic(self.builder, "prefetch.p0", VOID, self.llvm, I32(0), I32(4 - level), I32(1))


def least(a: Index, b: Index) -> Index:
    if isinstance(a, Int) or isinstance(b, Int):
        return (a < b).select(a, b)
    return np.minimum(a, b) if isinstance(a, np.ndarray) else min(a, b)


def most(a: Index, b: Index) -> Index:
    if isinstance(a, Int) or isinstance(b, Int):
        return (a > b).select(a, b)
    return np.maximum(a, b) if isinstance(a, np.ndarray) else max(a, b)


def ceil_div(count: Index, size: Index) -> Index:
    return (count + (size - 1)) // size


def round_up(count: Index, multiple: Index) -> Index:
    return ceil_div(count, multiple) * multiple


def constant(kind: ir.Type, number: float) -> ir.Value:
    if not isinstance(kind, ir.VectorType):
        return kind(number)
    return _literal(kind, f"splat ({kind.element(number)})")


def splat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> Vector:
    empty = _literal(ir.VectorType(scalar.type, lanes), "poison")
    first = builder.insert_element(empty, scalar, I32(0))
    return Vector(builder, builder.shuffle_vector(first, empty, _lane_numbers(*[0] * lanes)))


def vector_intrinsic(name: str, *operands: Vector, result: ir.Type | None = None) -> Vector:
    """Its result is of its first operand's type, unless `result` says otherwise."""
    first, arguments = operands[0], (operand.llvm for operand in operands)
    kind = first.llvm.type if result is None else result
    return first.like(intrinsic(first.builder, name, kind, *arguments))


def intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    function = builder.module.globals.get(f"llvm.{name}")
    if function is None:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = ir.Function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, arguments)


def mangled(kind: ir.VectorType) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def _literal(kind: ir.VectorType, text: str) -> ir.Value:
    """llvmlite would spell out every lane, which is a large part of generating a kernel."""
    literal = ir.FormattedConstant(I8, text)
    literal.type = kind
    return literal


@cache
def _lane_numbers(*numbers: int) -> ir.Constant:
    return ir.VectorType(I32, len(numbers))(list(numbers))


def _bits(element: ir.Type) -> int:
    return 32 if element == F32 else int(element.width)


def _is(value: Index, number: int) -> bool:
    return isinstance(value, int) and value == number
