"""From a position in running code to the file, line and call that a person would name."""

import dis
import itertools
import linecache
import operator
import os
import re
import sysconfig
from collections.abc import Iterable
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from lightning_dataperf.measure import labels
from lightning_dataperf.measure.sampling import covered, frames

_STDLIB = os.path.dirname(os.__file__) + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}", sysconfig.get_path("purelib"))
_OUR_PACKAGE = __name__.partition(".")[0]
_FRAMEWORKS = frozenset(
    {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "tqdm", _OUR_PACKAGE}
)
_OUR_TOOLS = frozenset({"psutil", "threadpoolctl", "msgspec"})
_PRIMITIVES = frozenset({"numpy", "PIL", "cv2", "scipy", "pandas", "pyarrow", "albucore"})
_MAX_PATH = 24
_STRINGS_AND_COMMENTS = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|#.*""")
_SPACE_AT_DOT = re.compile(r"\s*\.\s*")
_CALLEE = re.compile(r"[\w.]+\Z")
_POSITION = operator.attrgetter("f_code", "f_lasti", "f_globals")

Position = tuple[CodeType, int, dict[str, Any]]
"""The fields of a `Frame`."""


class Frame(NamedTuple):
    """A snapshot of a frame. Unlike a live frame, it keeps none of the user's local variables alive."""

    code: CodeType
    offset: int
    scope: dict[str, Any]

    @property
    def module(self) -> str:
        return str(self.scope.get("__name__", ""))

    @property
    def function(self) -> str:
        return self.code.co_name

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def line(self) -> int:
        lines = (line for start, end, line in self.code.co_lines() if start <= self.offset < end and line)
        return next(lines, self.code.co_firstlineno)

    @property
    def in_stdlib(self) -> bool:
        path = self.code.co_filename
        return path.startswith("<frozen") or (path.startswith(_STDLIB) and not self._installed)

    @property
    def name(self) -> str:
        return f"{self.module}.{getattr(self.code, 'co_qualname', self.function)}"

    @property
    def is_ours(self) -> bool:
        return self.package == _OUR_PACKAGE and self.module not in labels.user_modules

    @property
    def imports(self) -> bool:
        return self.code.co_filename.startswith("<frozen importlib")

    @property
    def in_framework(self) -> bool:
        return self.package in _FRAMEWORKS and self.module not in labels.user_modules

    @property
    def is_users(self) -> bool:
        if self.module in labels.user_modules:
            return True
        generated = self.code.co_filename.startswith("<") and self.module != "__main__"
        return not (self.in_stdlib or self._installed or self.in_framework or generated)

    @property
    def _installed(self) -> bool:
        return any(part in self.code.co_filename for part in _INSTALLED)


class Location(NamedTuple):
    """The line to blame for a stack, the library call beneath that line, and the line that called its function."""

    where: str | None = None
    """`file:line function`, in the user's code if the stack has any."""
    call: str | None = None
    caller: str | None = None
    decoder: str | None = None
    """The decoder that is running, if `DecodeCache` covers it."""
    inside: str | None = None
    """The deepest library function that means something, if `call` only leads to it."""
    installed: bool = False
    """Whether `where` is in a library."""
    kernel: str | None = None


def positions(thread: int) -> list[Position]:
    """A thread's whole stack, outermost first. This is the cheap part of `stack_of`, for a memo to look up."""
    return list(map(_POSITION, reversed(frames.of(thread))))


def visible(whole: Iterable[Position]) -> list[Frame]:
    """Without our hidden wrappers, and without the insides of our own work and its tools."""
    stack: list[Frame] = []
    hidden = False
    for frame in map(Frame._make, whole):
        if stack and frame.package in _OUR_TOOLS and stack[-1].is_ours:
            break
        if (stage := labels.stage_of(frame.code)) in labels.OWN_WORK:
            return [*stack, frame]
        hidden = frame.code in labels.hidden or (hidden and frame.package == _OUR_PACKAGE)
        if not hidden or stage:
            stack.append(frame)
    return stack


def stack_of(thread: int) -> list[Frame]:
    return visible(positions(thread))


def user_frames(stack: list[Frame]) -> list[int]:
    """The positions of the user's frames. With none, those of the first library, which may hold the dataset."""
    if found := [number for number, frame in enumerate(stack) if frame.is_users]:
        return found
    package = next((frame.package for frame in stack if not (frame.in_stdlib or frame.in_framework)), None)
    return [number for number, frame in enumerate(stack) if frame.package == package]


def locate(stack: list[Frame]) -> Location:
    found, decoder = user_frames(stack), _decoder(stack)
    kernel = None if decoder else next(filter(None, (covered.kernel(each.scope, each.code) for each in stack)), None)
    if not found:
        return Location(call=_library_call(stack), decoder=decoder, kernel=kernel)
    frame, below = stack[found[-1]], stack[found[-1] + 1 :]
    named = [number for number in found if not _is_expression(stack[number])] or found
    line = _where(frame, stack[named[-1]].function)
    caller = _where(stack[named[-2]], stack[named[-2]].function) if len(named) > 1 else None
    call = _library_call(below) or (None if any(each.is_ours for each in below) else call_in(frame))
    deepest = next((each for each in reversed(below) if _means_something(each)), None)
    inside = deepest.name if deepest and deepest.name != call and not any(each.imports for each in below) else None
    return Location(line, call, caller, decoder, inside, not frame.is_users, kernel)


def path(stack: list[Frame]) -> tuple[str, ...]:
    """The functions of a stack, for a flame graph. It ends at an import, and includes a last call into C."""
    shown = list(itertools.takewhile(lambda frame: not frame.imports, stack))
    names = [frame.name.removeprefix("__main__.") for frame in shown if _has_useful_name(frame)]
    if shown and len(shown) == len(stack) and (call := call_in(stack[-1])):
        names.append(call)
    return tuple(names[:_MAX_PATH])


def _means_something(frame: Frame) -> bool:
    """A public function of a library that is about the data, and not about arrays or threads."""
    if frame.in_stdlib or frame.in_framework or frame.package in _PRIMITIVES or not _has_useful_name(frame):
        return False
    return not frame.function.startswith(("_", "<")) or frame.function in ("__call__", "__init__", "__getitem__")


def where(frame: Frame) -> str:
    return _where(frame, frame.function)


def _decoder(stack: list[Frame]) -> str | None:
    for number, frame in enumerate(stack):
        if frame.module in covered.DECODERS:
            call_text = _running_text(stack[number - 1]) if number else ""
            if name := covered.decoder(frame.module, frame.function, call_text):
                return name
        elif (
            frame.function == "load" and frame.package == "PIL"
        ):  # Other plugins with their own `load` are not covered.
            return None
    call = call_in(stack[-1]) if stack else None
    return f"cv2.{call.removeprefix('cv2.')}" if call in covered.C_DECODERS else None


def call_in(frame: Frame) -> str | None:
    """The call that a frame is in, as its source spells it, with module aliases resolved. A C call has no frame.

    It matches brackets in the text. Python's parser is not thread-safe, and the script may be using it.
    """
    operations = frame.code.co_code[: max(frame.offset, 0) + 1 : 2].rstrip(b"\0")  # Zeros are inline caches.
    if not operations or "CALL" not in dis.opname[operations[-1]]:
        return None
    text, depth = _STRINGS_AND_COMMENTS.sub("", _running_text(frame)), 0
    for end in range(text.rfind(")"), -1, -1):
        depth += (text[end] == ")") - (text[end] == "(")
        if not depth:
            break
    else:
        return None
    if (callee := _CALLEE.search(_SPACE_AT_DOT.sub(".", text[:end]))) is None:
        return None
    head, *parts = callee[0].split(".")
    return ".".join([_full_name(head, frame.scope.get(head)), *parts] if head else parts)


def _running_text(frame: Frame) -> str:
    lines = linecache.getlines(frame.code.co_filename)
    if not hasattr(frame.code, "co_positions"):  # Python 3.10 knows the line alone.
        return "".join(lines[frame.line - 1 : frame.line])
    first, last, start, end = next(itertools.islice(frame.code.co_positions(), max(frame.offset, 0) // 2, None))
    if first is None or last is None or start is None or end is None or last > len(lines):
        return ""
    part = [line.encode() for line in lines[first - 1 : last]]
    part[-1] = part[-1][:end]
    part[0] = part[0][start:]
    return b"".join(part).decode(errors="replace")


def _full_name(name: str, value: object) -> str:
    if type(value) is ModuleType:
        return value.__name__
    if type(value) is type(len) and (module := getattr(value, "__module__", None)):
        return f"{module}.{name}"
    return name


def _library_call(below: list[Frame]) -> str | None:
    """The outermost function with a useful name: not a decorator's wrapper, nor `nn.Module._call_impl`."""
    for frame in below:
        if frame.module.startswith(("importlib._", "_frozen_importlib")):
            imported = next((each.module for each in below if each.function == "<module>" and not each.is_ours), None)
            return f"import {imported}" if imported else "import"
        if _has_useful_name(frame) and not frame.is_ours:
            return frame.name
    return None


def _has_useful_name(frame: Frame) -> bool:
    function = frame.function
    is_wrapper = "wrap" in function or function in ("inner", "decorate_context", "_call_impl")
    return not (is_wrapper or _is_expression(frame) or "<locals>" in frame.name)


def _is_expression(frame: Frame) -> bool:
    return frame.function.endswith(("comp>", "<genexpr>"))


def _where(frame: Frame, function: str) -> str:
    path = frame.code.co_filename
    if frame.is_users and frame.module not in labels.user_modules:
        folder = _working_folder()
        shown = path.removeprefix(folder) if path.startswith(folder) else os.path.basename(path)
    else:
        shown = "/".join(path.split(os.sep)[-1 - frame.module.count(".") - path.endswith("__init__.py") :])
    return f"{shown}:{frame.line} {function}"


def _working_folder() -> str:
    try:
        return os.path.join(os.getcwd(), "")
    except OSError:
        return os.sep * 2
