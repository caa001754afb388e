"""Vector loops for Numba, written as Python that emits portable LLVM IR.

LLVM's own vectorizer spends most of a 64-value line in its prologue and remainder, and Numba has no 16-bit
floats. So the inner loops state their vectors. A routine's Python runs once, at compile time: a `for` over
one of `Code`'s generators emits a loop or a branch, and arithmetic on a `Value` emits an instruction.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
CACHE_LINE = 64


@dataclass(frozen=True)
class Value:
    """A scalar or vector in the routine being emitted. Integers are signed, and operators never fuse."""

    builder: Any
    ir: Any

    @property
    def lanes(self) -> int:
        return getattr(self.ir.type, "count", 1)

    @property
    def element(self) -> Any:
        return getattr(self.ir.type, "element", self.ir.type)

    def like(self, other: "Value | float") -> "Value":
        """`other` as an operand for this value: a number or a scalar fills every lane."""
        if not isinstance(other, Value):
            return Value(
                self.builder, ir.Constant(self.ir.type, [other] * self.lanes if self.lanes > 1 else other)
            )
        if other.lanes == self.lanes:
            return other
        first = self.builder.insert_element(self.ir.type(ir.Undefined), other.ir, I32(0))
        return Value(self.builder, first).shuffle([0] * self.lanes)

    def _apply(self, name: str, other: "Value | float") -> "Value":
        emit = getattr(self.builder, "f" + name if self.element == F32 else name)
        return Value(self.builder, emit(self.ir, self.like(other).ir))

    def __add__(self, other: "Value | float") -> "Value":
        return self._apply("add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._apply("sub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._apply("mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self._apply("div", other)

    def __and__(self, other: "Value | int") -> "Value":
        return self._apply("and_", other)

    def __xor__(self, other: "Value | int") -> "Value":
        return self._apply("xor", other)

    def __lshift__(self, bits: int) -> "Value":
        return self._apply("shl", bits)

    def __rshift__(self, bits: int) -> "Value":
        return self._apply("ashr", bits)

    def multiply_add(self, factor: "Value | float", addend: "Value | float") -> "Value":
        """Float32 lanes, fused where the processor can, so the last bit differs between processors."""
        name, operands = f"llvm.fmuladd.v{self.lanes}f32", (self, self.like(factor), self.like(addend))
        return Value(self.builder, _call(self.builder, name, self.ir.type, *(one.ir for one in operands)))

    def compare(self, operator: str, other: "Value | float") -> Any:
        emit = self.builder.fcmp_ordered if self.element == F32 else self.builder.icmp_signed
        return emit(operator, self.ir, self.like(other).ir)

    def where(self, condition: Any, otherwise: "Value | float") -> "Value":
        return Value(self.builder, self.builder.select(condition, self.ir, self.like(otherwise).ir))

    def min(self, other: "Value | float") -> "Value":
        return self.where(self.compare("<", other), other)

    def max(self, other: "Value | float") -> "Value":
        return self.where(self.compare(">", other), other)

    def cast(self, instruction: str, element: Any) -> "Value":
        return Value(self.builder, getattr(self.builder, instruction)(self.ir, _type(element, self.lanes)))

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The given lanes of this vector followed by `other`."""
        if list(lanes) == list(range(self.lanes)):
            return self
        mask = ir.Constant(_type(I32, len(lanes)), list(lanes))
        return Value(self.builder, self.builder.shuffle_vector(self.ir, (other or self).ir, mask))

    def lane_numbers(self) -> "Value":
        """0, 1, 2 and so on, in this value's type."""
        return Value(self.builder, self.ir.type(list(range(self.lanes)) if self.lanes > 1 else 0))

    def reduce(self, operation: Literal["min", "max", "add"]) -> "Value":
        """The least, the greatest or the sum of an integer vector's lanes."""
        if self.lanes == 1:
            return self
        sign = "" if operation == "add" else "s"
        name = f"llvm.vector.reduce.{sign}{operation}.v{self.lanes}{self.element}"
        return Value(self.builder, _call(self.builder, name, self.element, self.ir))

    def fold(self, operation: Literal["min", "max"], lanes: int) -> "Value":
        """Reduce an integer vector to `lanes` values, each over the lanes that are congruent to it."""
        if lanes == 1:  # some processors have an instruction for this
            return self.reduce(operation)
        half = self.lanes // 2
        if half < lanes:
            return self
        low, high = self.shuffle(range(half)), self.shuffle(range(half, 2 * half))
        return (low.min(high) if operation == "min" else low.max(high)).fold(operation, lanes)

    def round(self) -> "Value":
        """Float32 lanes to the nearest int32, ties to even."""
        shape = f"v{self.lanes}" if self.lanes > 1 else ""
        name = f"llvm.lrint.{shape}i32.{shape}f32"
        return Value(self.builder, _call(self.builder, name, _type(I32, self.lanes), self.ir))

    def load(self, element: Any, lanes: int = 1) -> "Value":
        """Read from the address that this value holds."""
        pointer = self.builder.inttoptr(self.ir, _type(element, lanes).as_pointer())
        return Value(self.builder, self.builder.load(pointer, align=1))

    def store(self, value: "Value") -> None:
        self.builder.store(value.ir, self.builder.inttoptr(self.ir, value.ir.type.as_pointer()), align=1)

    def fetch_add(self, amount: "Value") -> "Value":
        """Atomically add to the integer at this address, and give what it was."""
        pointer = self.builder.inttoptr(self.ir, amount.ir.type.as_pointer())
        return Value(self.builder, self.builder.atomic_rmw("add", pointer, amount.ir, "monotonic"))

    def stream(self, value: "Value") -> None:
        """Store a cache line's worth. If aligned, it goes to memory without first reading the old line."""
        builder = self.builder
        with builder.if_else((self & CACHE_LINE - 1).compare("==", 0), likely=True) as (aligned, unaligned):
            with aligned:
                store = builder.store(
                    value.ir, builder.inttoptr(self.ir, value.ir.type.as_pointer()), CACHE_LINE
                )
                store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
            with unaligned:
                self.store(value)

    def prefetch(self, size: int) -> None:
        """Start to fetch `size` bytes from this address, which need not be valid."""
        for offset in range(0, size, CACHE_LINE):
            pointer = self.builder.inttoptr((self + offset).ir, I8.as_pointer())
            _call(self.builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


class Variable:
    """A value that changes from one turn of a loop to the next."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        self._slot = cgutils.alloca_once(initial.builder, initial.ir.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._builder.store(value.ir, self._slot)


class Code:
    """The control flow and the int32 result of the routine being emitted."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder
        self.result = Variable(self.constant(0, I32))

    def constant(self, number: float, element: Any = I64, lanes: int = 1) -> Value:
        return Value(
            self._builder, ir.Constant(_type(element, lanes), [number] * lanes if lanes > 1 else number)
        )

    def range(self, stop: Value, step: int = 1) -> Iterator[Value]:
        """A loop from 0 that turns at least once."""
        builder, index = self._builder, Variable(self.constant(0))
        body, done = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        yield index.get()
        index.set(index.get() + step)
        builder.cbranch(index.get().compare("<", stop), body, done)
        builder.position_at_end(done)

    def sweep(self, length: Value, lanes: int) -> Iterator[Value]:
        """The starts of vectors that cover `length` >= `lanes` values. The last two may overlap."""
        for start in self.range(length, lanes):
            yield start.min(length - lanes)

    def tiers(self, value: Value, floors: Sequence[int]) -> Iterator[int]:
        """One branch for each of the descending `floors`: the first that `value` reaches is taken."""
        builder = self._builder
        done = builder.append_basic_block()
        for floor in floors:
            taken, otherwise = builder.append_basic_block(), builder.append_basic_block()
            builder.cbranch(value.compare(">=", floor), taken, otherwise)
            builder.position_at_end(taken)
            yield floor
            builder.branch(done)
            builder.position_at_end(otherwise)
        builder.branch(done)
        builder.position_at_end(done)

    def fence(self) -> None:
        """Order streamed stores, which ordinary locks need not, before whatever follows."""
        self._builder.fence("seq_cst")


def routine(emit: Callable[..., None]) -> Callable[..., int]:
    """Make `emit(code, *values)` a function of integers and addresses that Numba code can call."""

    def define(module: Any, arity: int) -> Any:
        name = f"{emit.__module__}.{emit.__name__}"
        function = cgutils.get_or_insert_function(module, ir.FunctionType(I32, [I64] * arity), name)
        if function.is_declaration:
            function.linkage = "internal"
            function.attributes.add("noinline")
            builder = ir.IRBuilder(function.append_basic_block())
            code = Code(builder)
            emit(code, *(Value(builder, argument) for argument in function.args))
            builder.ret(code.result.get().ir)
        return function

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], strict=True)
        values = [context.cast(builder, value, kind, types.int64) for value, kind in given]
        return builder.call(define(builder.module, len(values)), values)

    def typed(context: Any, *arguments: Any) -> Any:
        return types.int32(types.StarArgTuple.from_types(arguments)), lower

    return cast(Callable[..., int], intrinsic(typed))


def _pointer(context: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), lower


pointer = intrinsic(_pointer)  # an address as `numba.carray` wants it


def _type(element: Any, lanes: int) -> Any:
    # One lane is a scalar: one-lane vectors crash LLVM 20's arm64 back end.
    return ir.VectorType(element, lanes) if lanes > 1 else element


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)
