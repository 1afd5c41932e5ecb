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
from collections.abc import Callable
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
        return builder.load(_pointer(context, builder, signature, values, kind), align=1)

    return kind(array, index, lanes), generate


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _pointer(context, builder, signature, values, vector), align=1)

    return (types.void(array, index, vector), generate) if array.dtype == vector.dtype else None


@intrinsic
def gather(_: Any, array: Any, indices: Any) -> Any:
    """`array[indices]`, for an array of one dimension."""
    kind = Vector(array.dtype, indices.lanes)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = ir.Constant(context.get_value_type(kind), None)
        for lane in map(_INDEX, range(kind.lanes)):
            index = builder.sext(builder.extract_element(values[1], lane), cgutils.intp_t)
            result = builder.insert_element(
                result, builder.load(_at(context, builder, array, values[0], [index])), lane
            )
        return result

    return kind(array, indices), generate


@intrinsic
def copy_transposed(_: Any, source: Any, source_corner: Any, target: Any, target_corner: Any) -> Any:
    """Copies a square of `LANES` by `LANES` elements, with its rows as columns."""
    kind, half = Vector(source.dtype, LANES), LANES // 2
    low, high = (_indices([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for start in (0, half))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def row(side: int, number: int) -> Any:
            return _pointer(context, builder, types.void(*signature.args[side:]), values[side:], kind, number)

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


@intrinsic
def flipped(_: Any, vector: Any) -> Any:
    order = _indices(list(range(vector.lanes))[::-1])
    return vector(vector), lambda context, builder, _, values: builder.shuffle_vector(values[0], values[0], order)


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


def _indices(lanes: list[int]) -> Any:
    return ir.Constant(ir.VectorType(_INDEX, len(lanes)), lanes)


def _pointer(context: Any, builder: Any, signature: Any, values: Any, kind: Vector, rows_down: int = 0) -> Any:
    """To a vector in an array. The array and a tuple of indices are the first two `values`."""
    array, index_types = signature.args[:2]
    pairs = zip(cgutils.unpack_tuple(builder, values[1]), index_types, strict=True)
    index = [context.cast(builder, value, index_type, types.intp) for value, index_type in pairs]
    index[0] = builder.add(index[0], cgutils.intp_t(rows_down))
    if context.enable_boundscheck:
        _at(context, builder, array, values[0], [*index[:-1], builder.add(index[-1], cgutils.intp_t(kind.lanes - 1))])
    return builder.bitcast(_at(context, builder, array, values[0], index), context.get_value_type(kind).as_pointer())


def _at(context: Any, builder: Any, array_type: Any, array: Any, index: list[Any]) -> Any:
    parts = context.make_array(array_type)(context, builder, array)
    return cgutils.get_item_pointer(context, builder, array_type, parts, index, boundscheck=context.enable_boundscheck)


for _function in (*_ARITHMETIC, *_COMPARISONS, *_CHOICES):
    _define(_function)
