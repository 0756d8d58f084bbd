"""Short vectors as a Numba type, which LLVM maps to whatever registers the processor has.

The active set's loops are a few dozen numbers long. Left to the compiler's own vectoriser they would run in its
scalar remainder, and their sums would go through memory. Lanes have `+`, `-` and `*`, also with a number on the
right, and the functions below. No index is checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

INDEX = ir.IntType(32)
intrinsic: Any = extending.intrinsic  # whose own annotations count the typing context among a call's arguments


class Lanes(types.Type):
    def __init__(self, dtype: types.Float, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Lanes({dtype}, {count})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.count))


def _pick(builder: Any, vector: Any, places: Any) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(INDEX, len(places)), list(places)))


def _spread(context: Any, builder: Any, value: Any, given: Any, kind: Lanes) -> Any:
    """Lanes as they are, or a number in every lane."""
    if given == kind:
        return value
    number, empty = context.cast(builder, value, given, kind.dtype), context.get_value_type(kind)(None)
    return _pick(builder, builder.insert_element(empty, number, INDEX(0)), [0] * kind.count)


def _address(context: Any, builder: Any, kinds: Any, given: Any, lanes: Lanes) -> Any:
    array = context.make_array(kinds[0])(context, builder, given[0])
    index = cgutils.unpack_tuple(builder, given[1]) if kinds[0].ndim > 1 else [given[1]]
    pointer = cgutils.get_item_pointer(context, builder, kinds[0], array, index)
    return builder.bitcast(pointer, context.get_value_type(lanes).as_pointer())


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _define(function: Callable, emit: Callable) -> None:
    @type_callable(function)
    def typed(_: Any) -> Callable:
        return lambda left, right: left if isinstance(left, Lanes) else None

    @lower_builtin(function, Lanes, types.Any)
    def lowered(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return emit(builder, given[0], _spread(context, builder, given[1], signature.args[1], signature.args[0]))


_define(operator.add, lambda builder, *pair: builder.fadd(*pair, flags=["contract"]))
_define(operator.sub, lambda builder, *pair: builder.fsub(*pair, flags=["contract"]))
_define(operator.mul, lambda builder, *pair: builder.fmul(*pair, flags=["contract"]))


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, count: Any) -> Any:
    """A constant `count` of numbers, from `array[index]` on."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    kind = Lanes(array.dtype, count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.load(_address(context, builder, signature.args, given, kind), align=4)

    return kind(array, index, count), emit


@intrinsic
def store(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Write from `array[index]` on."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        builder.store(given[2], _address(context, builder, signature.args, given, lanes), align=4)

    return (types.void(array, index, lanes), emit) if array.dtype == lanes.dtype else None


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    """Lane by lane. Where either is NaN, it is `right`."""
    return left(left, left), lambda context, builder, signature, given: _larger(builder, *given)


@intrinsic
def largest(_: Any, lanes: Any) -> Any:
    """Of lanes whose count is a power of two."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        vector = given[0]
        while half := vector.type.count // 2:
            vector = _larger(builder, *(_pick(builder, vector, range(x, x + half)) for x in (0, half)))
        return builder.extract_element(vector, INDEX(0))

    return lanes.dtype(lanes), emit


@intrinsic
def find(_: Any, lanes: Any, number: Any) -> Any:
    """The first lane that equals the number, or else the count of lanes."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        equal = builder.fcmp_ordered("==", given[0], _spread(context, builder, given[1], number, lanes))
        first = builder.cttz(builder.bitcast(equal, ir.IntType(lanes.count)), cgutils.false_bit)
        return builder.zext(first, cgutils.intp_t)

    return types.intp(lanes, number), emit


@intrinsic
def next_ticket(_: Any, counter: Any) -> Any:
    """`counter[0]`, which goes up by one. No two threads get the same."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        pointer = context.make_array(counter)(context, builder, given[0]).data
        return builder.atomic_rmw("add", pointer, pointer.type.pointee(1), "monotonic")

    return counter.dtype(counter), emit
