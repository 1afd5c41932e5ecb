"""From parsed JSON to our data classes, checking each value against its annotation."""

import dataclasses
import functools
import json
import types
import typing
from typing import Any, TypeVar

_T = TypeVar("_T")
_LARGEST = 1e18
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


class Mismatch(ValueError):
    """Its message names the key."""


def build(kind: type[_T], value: object, key: str = "") -> _T:
    """Keys that `kind` lacks are ignored, since a later release may add some."""
    return typing.cast(_T, _build(kind, value, key))


def _build(kind: Any, value: Any, key: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin in (types.UnionType, typing.Union):
        if value is None and type(None) in arguments:
            return None
        return _build(type(value) if type(value) in arguments else arguments[0], value, key)
    if origin is list:
        _expect(isinstance(value, list), key, "a list", value)
        return [_build(arguments[0], item, f"{key}[{number}]") for number, item in enumerate(value)]
    if origin is dict:
        _expect(isinstance(value, dict), key, "an object", value)
        return {name: _build(arguments[1], item, f"{key}.{name}") for name, item in value.items()}
    if dataclasses.is_dataclass(kind):
        return _build_class(kind, value, key)
    _expect(type(value) is kind or (kind is float and type(value) is int), key, _KINDS[kind], value)
    if kind is float or (kind is int and not key.endswith(".index")):
        _expect(0 <= value < _LARGEST, key, "a number from 0 up", value)
    return kind(value)


def _build_class(kind: Any, value: Any, key: str) -> Any:
    _expect(isinstance(value, dict), key, "an object", value)
    given = {}
    for field in dataclasses.fields(kind):
        inner = f"{key}.{field.name}" if key else field.name
        if field.name in value:
            given[field.name] = _build(_hints(kind)[field.name], value[field.name], inner)
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise Mismatch(f"`{inner}` is missing")
    return kind(**given)


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _expect(holds: bool, key: str, what: str, value: object) -> None:
    if not holds:
        raise Mismatch(f"`{key}` must be {what}, and is {json.dumps(value)[:60]}")
