"""One pass over a manifest: where each cut's text lies, and its row."""

import codecs
import contextlib
import functools
import gzip
import io
import itertools
import json
import math
import os
import zlib
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np

from lightning_dataperf.process import host, pool
from lightning_dataperf.speech.input import parsing
from lightning_dataperf.speech.input.rows import ROW, Labels

MAX_LINE_BYTES = 256 << 20
_BLOCK_BYTES = 1 << 19
_LEAST_BLOCKS_FOR_WORKERS, _MOST_WORKERS = 16, 4
_CUTS_AT_ONCE = 1000
_GZIP = b"\x1f\x8b"
_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class Scan(NamedTuple):
    rows: np.ndarray
    labels: list[str]
    copied: bool
    """Whether the offsets are into a copy of the text, since the file itself cannot seek."""


class _Part(NamedTuple):
    """Some consecutive lines. It counts lines and labels from its own start."""

    rows: np.ndarray
    labels: list[str]
    lines: int
    fault: str | None = None
    """Of its last line."""


def scan(path: str, field: str | None, copy: BinaryIO) -> Scan:
    """`copy` must be open for reading too."""
    unpacker, damage = _gzip()
    with contextlib.ExitStack() as stack:
        raw = stack.enter_context(open(path, "rb"))
        packed = raw.peek(2)[:2] == _GZIP
        file = stack.enter_context(unpacker.open(raw)) if packed else raw
        try:
            wide = file.peek(2)[:2] in _UTF16
            blocks: Iterator[bytes] = iter(lambda: file.read(_BLOCK_BYTES), b"")
            if wide:
                blocks = (text.encode() for text in codecs.iterdecode(blocks, "utf-16"))
            if copied := packed or wide:
                blocks = _copying(blocks, copy)
            parts = _parts(path, blocks, field, copy if copied else raw)
            return Scan(*_joined(path, stack.enter_context(contextlib.closing(parts))), copied)
        except (EOFError, gzip.BadGzipFile, damage, UnicodeDecodeError) as error:
            raise ValueError(f"{path} is damaged or cut short ({error}). Copy or write it again.") from None


def _gzip() -> tuple[Any, Any]:
    try:
        from isal import igzip, isal_zlib
    except ImportError:  # It is four times faster, but has no wheel for some machines.
        return gzip, zlib.error
    return igzip, isal_zlib.error


def _copying(blocks: Iterator[bytes], copy: BinaryIO) -> Iterator[bytes]:
    for block in blocks:
        copy.write(block)
        copy.flush()
        yield block


def _joined(path: str, parts: Iterator[_Part]) -> tuple[np.ndarray, list[str]]:
    table, labels, lines = bytearray(), Labels(), 0
    for part in parts:
        part.rows["line"] += lines
        lines += part.lines
        if part.fault is not None:
            raise ValueError(f"{path}, line {lines}: {part.fault}")
        part.rows["label"] = np.array([labels[name] for name in part.labels], np.uint32)[part.rows["label"]]
        table += part.rows.tobytes()
    return np.frombuffer(table, ROW), list(labels)


def _parts(path: str, blocks: Iterator[bytes], field: str | None, text: BinaryIO) -> Generator[_Part, None, None]:
    first = next(blocks, b"")
    offset = len(codecs.BOM_UTF8) if first.startswith(codecs.BOM_UTF8) else 0
    if first[offset:].lstrip().startswith(b"["):
        yield from _array(path, b"".join([first, *blocks]), offset, field)
        return
    runs = _whole_lines(path, itertools.chain([first[offset:]], blocks), offset)
    opening = list(itertools.islice(runs, _LEAST_BLOCKS_FOR_WORKERS))
    workers = min(math.ceil(host.Host().cores()), _MOST_WORKERS) if len(opening) == _LEAST_BLOCKS_FOR_WORKERS else 0
    runs = itertools.chain(opening, runs)
    if isinstance(text, io.BytesIO):
        yield from (_lines(bytes(text.getbuffer()[start:end]), start, field) for start, end in runs)
    elif workers > 1 and pool.can_fork():
        parsing.decoder(field)
        read = functools.partial(_read_lines, text.fileno(), field)
        yield from pool.results(read, runs, workers, in_order=True, fork=True)
    else:
        with open(text.name, "rb") as again:
            again.seek(offset)
            yield from (_lines(again.read(end - start), start, field) for start, end in runs)


def _whole_lines(path: str, blocks: Iterator[bytes], start: int) -> Iterator[tuple[int, int]]:
    end = start
    for block in blocks:
        # A carriage return at the very end may have its line feed in the next block.
        if length := block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1:
            yield start, end + length
            start = end + length
        end += len(block)
        if end - start > MAX_LINE_BYTES:
            raise ValueError(f"{path} has a line of over {MAX_LINE_BYTES >> 20} MB. Write one cut a line.")
    if start < end:
        yield start, end


def _read_lines(descriptor: int, field: str | None, run: tuple[int, int]) -> _Part:
    return _lines(os.pread(descriptor, run[1] - run[0], run[0]), run[0], field)


def _lines(block: bytes, offset: int, field: str | None) -> _Part:
    texts = block.splitlines(keepends=True) if b"\r" in block else io.BytesIO(block).readlines()
    offsets, kept = np.cumsum([offset, *map(len, texts)]), np.flatnonzero([not text.isspace() for text in texts])
    filled = texts if len(kept) == len(texts) else [texts[number] for number in kept]
    return _parsed(filled, offsets[kept], kept + 1, len(texts), field)


def _parsed(texts: list[bytes], offsets: np.ndarray, lines: np.ndarray, length: int, field: str | None) -> _Part:
    labels = Labels()
    try:
        rows = parsing.parse(texts, field, labels)
    except parsing.Malformed as error:
        return _Part(np.zeros(0, ROW), [], int(lines[error.number]), str(error))
    rows["offset"], rows["line"], rows["length"] = offsets, lines, list(map(len, texts))
    return _Part(rows, list(labels), length)


def _array(path: str, whole: bytes, offset: int, field: str | None) -> Iterator[_Part]:
    """A `.json` manifest, which has to be in memory whole."""
    try:
        items: list[Any] = msgspec.json.decode(memoryview(whole)[offset:], type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        items = _array_by_python(path, whole[offset:].decode(errors="replace"))
    line, counted = 1, 0
    for first in range(0, len(items), _CUTS_AT_ONCE):
        texts, offsets, lines = list(map(bytes, items[first : first + _CUTS_AT_ONCE])), [], []
        for text in texts:
            start = whole.find(text[:1], offset)
            line += whole.count(b"\n", counted, start)
            counted, offset = start, start + len(text)
            offsets.append(start)
            lines.append(line)
        yield _parsed(texts, np.array(offsets), np.array(lines), 0, field)


def _array_by_python(path: str, text: str) -> list[bytes]:
    """Python's parser takes NaN, which it also writes, and knows the line of a fault."""
    try:
        items, at = [], text.index("[")
        for _ in json.loads(text):
            start = json.decoder.WHITESPACE.match(text, at + 1).end()  # type: ignore[attr-defined]
            end = json.JSONDecoder().raw_decode(text, start)[1]
            items.append(text[start:end].encode())
            at = text.find(",", end)
    except json.JSONDecodeError as error:
        fault = f"it is not JSON ({error.msg}, column {error.colno})"
        raise ValueError(f"{path}, line {error.lineno}: {fault}. Mend it, or write the file again.") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be a manifest of cuts.") from None
    return items
