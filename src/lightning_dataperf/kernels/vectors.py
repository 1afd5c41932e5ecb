"""SIMD vectors for Numba code. LLVM maps them to whatever the CPU has: AVX-512, AVX2, NEON or plain registers.

Example::

    @jit.entry("void(uint8[::1], float32[::1])")
    def halve(source, target):
        for x in range(0, len(source), LANES):
            store(target, (x,), cast(load(source, (x,), LANES), np.float32) / 2)

Numba widens scalar arithmetic to 64 bits, and leaves it to LLVM whether a loop is vectorised. A vector keeps its type:
both operands have it, and a scalar operand is converted to it. So each step rounds as it is written, and no multiply
is fused with an add. With `NUMBA_BOUNDSCHECK=1`, every lane of every load and store is checked.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
_INDEX = ir.IntType(32)
# LLVM's instruction for floats, and for integers.
_ARITHMETIC = {
    operator.add: ("fadd", "add"),
    operator.iadd: ("fadd", "add"),
    operator.sub: ("fsub", "sub"),
    operator.mul: ("fmul", "mul"),
    operator.truediv: ("fdiv", ""),
    operator.and_: ("", "and_"),
    operator.or_: ("", "or_"),
    operator.ior: ("", "or_"),
    operator.lshift: ("", "shl"),
    operator.rshift: ("", "ashr"),
}
_COMPARISONS = {operator.lt: "<", operator.eq: "==", operator.ge: ">="}
_CHOICES = {min: "<", max: ">"}


class Vector(types.Type):
    """The Numba type. Its integers are signed, except for bytes."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"dataperf.Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.lanes))


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """The elements from `index` on, along the last axis."""
    kind = Vector(array.dtype, lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        at = _unpacked(context, builder, index, values[1])
        return builder.load(_pointer(context, builder, array, values[0], at, kind), align=1)

    return kind(array, index, lanes), generate


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        at = _unpacked(context, builder, index, values[1])
        builder.store(values[2], _pointer(context, builder, array, values[0], at, vector), align=1)

    return (types.void(array, index, vector), generate) if array.dtype == vector.dtype else None


@intrinsic(prefer_literal=True)
def gather(_: Any, array: Any, indices: Any, offset: Any, count: Any) -> Any:
    """`count` vectors: `array[indices + offset]`, and then the elements after those. The array has one dimension."""
    run, kind = (
        Vector(array.dtype, count.literal_value),
        types.UniTuple(Vector(array.dtype, LANES), count.literal_value),
    )

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        runs, base = [], context.cast(builder, values[2], offset, types.intp)
        for lane in map(_INDEX, range(LANES)):
            index = builder.add(builder.sext(builder.extract_element(values[1], lane), cgutils.intp_t), base)
            runs.append(builder.load(_pointer(context, builder, array, values[0], [index], run), align=1))
        while len(runs) > 1:
            both = _indices(range(2 * runs[0].type.count))
            runs = [builder.shuffle_vector(*runs[start : start + 2], both) for start in range(0, len(runs), 2)]
        picks = (_indices(range(first, LANES * run.lanes, run.lanes)) for first in range(run.lanes))
        return context.make_tuple(builder, kind, [builder.shuffle_vector(runs[0], runs[0], each) for each in picks])

    return kind(array, indices, offset, count), generate


@intrinsic
def copy_transposed(_: Any, source: Any, source_corner: Any, target: Any, target_corner: Any) -> Any:
    """Copies a square of `LANES` by `LANES` elements, with its rows as columns."""
    kind, half = Vector(source.dtype, LANES), LANES // 2
    low, high = (_indices([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for start in (0, half))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def row(side: int, number: int) -> Any:
            y, x = _unpacked(context, builder, signature.args[side + 1], values[side + 1])
            at = [builder.add(y, cgutils.intp_t(number)), x]
            return _pointer(context, builder, signature.args[side], values[side], at, kind)

        rows = [builder.load(row(0, number), align=1) for number in range(LANES)]
        for _ in range(LANES.bit_length() - 1):  # Interleaving the halves log2(LANES) times transposes.
            rows = [builder.shuffle_vector(*rows[number::half], part) for number in range(half) for part in (low, high)]
        for number, each in enumerate(rows):
            builder.store(each, row(2, number), align=1)

    return types.void(source, source_corner, target, target_corner), generate


@intrinsic
def cast(_: Any, vector: Any, dtype: Any) -> Any:
    """As C converts: a float loses its fraction, and an integer its high bits."""
    old, new = vector.dtype, dtype.instance_type
    kind, widens = Vector(new, vector.lanes), new.bitwidth > old.bitwidth
    if old in types.real_domain:
        instruction = "fptosi" if new not in types.real_domain else "fpext" if widens else "fptrunc"
    else:
        instruction = "sitofp" if new in types.real_domain else "zext" if widens else "trunc"

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(values[0], context.get_value_type(kind))

    return kind(vector, dtype), generate


@intrinsic
def view(_: Any, vector: Any, dtype: Any) -> Any:
    """The same bytes as lanes of another type."""
    kind = Vector(dtype.instance_type, vector.lanes * vector.dtype.bitwidth // dtype.instance_type.bitwidth)
    return kind(vector, dtype), lambda context, builder, _, values: builder.bitcast(
        values[0], context.get_value_type(kind)
    )


def shuffle(lanes: list[int]) -> Any:
    """Makes a function that takes these lanes from a vector, in this order."""

    @intrinsic
    def shuffled(_: Any, vector: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.shuffle_vector(values[0], values[0], _indices(lanes))

        return Vector(vector.dtype, len(lanes))(vector), generate

    return shuffled


@intrinsic
def where(_: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    kind = _common(chosen, otherwise)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(values[0], *_operands(context, builder, kind, signature.args[1:], values[1:]))

    return kind(mask, chosen, otherwise), generate


@intrinsic
def everywhere(_: Any, mask: Any) -> Any:
    bits = ir.IntType(mask.lanes)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.icmp_signed("==", builder.bitcast(values[0], bits), bits(-1))

    return types.boolean(mask), generate


def _define(function: Callable[..., Any]) -> None:
    """An operator, `min` or `max`, for two vectors or a vector and a scalar."""

    def result_type(left: Any, right: Any) -> Vector | None:
        kind = _common(left, right)
        return Vector(types.boolean, kind.lanes) if kind and function in _COMPARISONS else kind

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = _common(*signature.args)
        operands, is_float = _operands(context, builder, kind, signature.args, values), kind.dtype in types.real_domain
        if function in _ARITHMETIC:
            return getattr(builder, _ARITHMETIC[function][not is_float])(*operands)
        mask = (builder.fcmp_ordered if is_float else builder.icmp_signed)(
            (_COMPARISONS | _CHOICES)[function], *operands
        )
        return mask if function in _COMPARISONS else builder.select(mask, *operands)

    type_callable(function)(lambda context: result_type)
    for operand_types in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *operand_types)(generate)


def _common(left: Any, right: Any) -> Any:
    kinds = {each for each in (left, right) if not isinstance(each, types.Number)}
    return kind if len(kinds) == 1 and isinstance(kind := kinds.pop(), Vector) else None


def _operands(context: Any, builder: Any, kind: Vector, operand_types: Any, values: Any) -> list[Any]:
    """Each as a vector of that kind."""
    operands, zeros = [], ir.Constant(context.get_value_type(kind), None)
    for operand_type, value in zip(operand_types, values, strict=True):
        if operand_type != kind:
            first = builder.insert_element(zeros, context.cast(builder, value, operand_type, kind.dtype), _INDEX(0))
            value = builder.shuffle_vector(first, zeros, _indices([0] * kind.lanes))
        operands.append(value)
    return operands


def _indices(lanes: Sequence[int]) -> Any:
    return ir.Constant(ir.VectorType(_INDEX, len(lanes)), list(lanes))


def _unpacked(context: Any, builder: Any, index_types: Any, index: Any) -> list[Any]:
    pairs = zip(cgutils.unpack_tuple(builder, index), index_types, strict=True)
    return [context.cast(builder, value, index_type, types.intp) for value, index_type in pairs]


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, index: list[Any], kind: Vector) -> Any:
    """To a vector in an array, whose last axis must have no gaps."""
    parts, checked = context.make_array(array_type)(context, builder, array), context.enable_boundscheck
    if checked:
        last = [*index[:-1], builder.add(index[-1], cgutils.intp_t(kind.lanes - 1))]
        cgutils.get_item_pointer(context, builder, array_type, parts, last, boundscheck=True)
    first = cgutils.get_item_pointer(context, builder, array_type, parts, index, boundscheck=checked)
    return builder.bitcast(first, context.get_value_type(kind).as_pointer())


_FUNCTIONS: tuple[Any, ...] = (*_ARITHMETIC, *_COMPARISONS, *_CHOICES)
for _function in _FUNCTIONS:
    _define(_function)
