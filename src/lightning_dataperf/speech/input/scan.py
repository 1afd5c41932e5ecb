"""One pass over a manifest, which gives each cut's row and the offset of its JSON."""

import codecs
import contextlib
import functools
import io
import itertools
import json
import math
import os
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np

from lightning_dataperf.process import host, pool
from lightning_dataperf.speech.input import parsing
from lightning_dataperf.speech.input.rows import ROW, LabelNumbers, MalformedCut

try:
    from isal import igzip as gzip
    from isal import isal_zlib as zlib
except ImportError:  # isal is four times faster, but has no wheel for some machines.
    import gzip  # type: ignore[no-redef]
    import zlib  # type: ignore[no-redef]

MAX_LINE_BYTES = 256 << 20
_BLOCK_BYTES = 1 << 19
_MIN_BLOCKS_FOR_WORKERS, _MAX_WORKERS = 16, 4
_CUTS_AT_ONCE = 1000
_GZIP = b"\x1f\x8b"
_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class _ParsedBlock(NamedTuple):
    """The rows of consecutive lines, with lines and labels numbered from its start. `fault` is in its last line."""

    rows: np.ndarray
    labels: list[str]
    lines: int
    fault: str | None = None


def scan(path: str, field: str | None, copy: BinaryIO) -> tuple[np.ndarray, list[str], bool]:
    """The rows, the labels, and whether the offsets are into `copy`, which gets the text of a file that cannot seek."""
    with contextlib.ExitStack() as stack:
        raw = stack.enter_context(open(path, "rb"))
        compressed = raw.peek(2)[:2] == _GZIP
        file = stack.enter_context(gzip.open(raw)) if compressed else raw  # type: ignore[no-untyped-call]
        try:
            is_utf16 = file.peek(2)[:2] in _UTF16
            blocks: Iterator[bytes] = iter(lambda: file.read(_BLOCK_BYTES), b"")
            if is_utf16:
                blocks = (text.encode() for text in codecs.iterdecode(blocks, "utf-16"))
            if copied := compressed or is_utf16:
                blocks = _copying(blocks, copy)
            parts = _parsed_blocks(path, blocks, field, copy if copied else raw)
            return *_joined(path, stack.enter_context(contextlib.closing(parts))), copied
        except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeDecodeError) as error:  # type: ignore[misc]
            raise ValueError(f"{path} is damaged or cut short ({error}). Copy or write it again.") from None


def _copying(blocks: Iterator[bytes], copy: BinaryIO) -> Iterator[bytes]:
    for block in blocks:
        copy.write(block)
        copy.flush()
        yield block


def _joined(path: str, parts: Iterator[_ParsedBlock]) -> tuple[np.ndarray, list[str]]:
    table, labels, lines = bytearray(), LabelNumbers(), 0
    for part in parts:
        part.rows["line"] += lines
        lines += part.lines
        if part.fault is not None:
            raise ValueError(f"{path}, line {lines}: {part.fault}")
        labels.renumber(part.rows, part.labels)
        table += part.rows.tobytes()
    return np.frombuffer(table, ROW), list(labels)


def _parsed_blocks(
    path: str, blocks: Iterator[bytes], field: str | None, text: BinaryIO
) -> Generator[_ParsedBlock, None, None]:
    first = next(blocks, b"")
    offset = len(codecs.BOM_UTF8) if first.startswith(codecs.BOM_UTF8) else 0
    if first[offset:].lstrip().startswith(b"["):
        yield from _array(path, b"".join([first, *blocks]), offset, field)
        return
    spans = _whole_lines(path, itertools.chain([first[offset:]], blocks), offset)
    leading = list(itertools.islice(spans, _MIN_BLOCKS_FOR_WORKERS))
    workers = min(math.ceil(host.Host().cores()), _MAX_WORKERS) if len(leading) == _MIN_BLOCKS_FOR_WORKERS else 0
    spans = itertools.chain(leading, spans)
    if isinstance(text, io.BytesIO):
        yield from (_parse_lines(bytes(text.getbuffer()[start:end]), start, field) for start, end in spans)
    elif workers > 1 and pool.can_fork():
        parsing.decoder(field)  # Built once, before the fork.
        read = functools.partial(_read_lines, text.fileno(), field)
        yield from pool.results(read, spans, workers, in_order=True, fork=True)
    else:
        with open(text.name, "rb") as again:
            again.seek(offset)
            yield from (_parse_lines(again.read(end - start), start, field) for start, end in spans)


def _whole_lines(path: str, blocks: Iterator[bytes], start: int) -> Iterator[tuple[int, int]]:
    """The start and end offsets of about a block of whole lines at a time."""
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


def _read_lines(descriptor: int, field: str | None, span: tuple[int, int]) -> _ParsedBlock:
    return _parse_lines(os.pread(descriptor, span[1] - span[0], span[0]), span[0], field)


def _parse_lines(block: bytes, offset: int, field: str | None) -> _ParsedBlock:
    texts = block.splitlines(keepends=True) if b"\r" in block else io.BytesIO(block).readlines()
    offsets, kept = np.cumsum([offset, *map(len, texts)]), np.flatnonzero([not text.isspace() for text in texts])
    filled = texts if len(kept) == len(texts) else [texts[number] for number in kept]
    return _parsed(filled, offsets[kept], kept + 1, len(texts), field)


def _parsed(texts: list[bytes], offsets: np.ndarray, lines: np.ndarray, length: int, field: str | None) -> _ParsedBlock:
    labels = LabelNumbers()
    try:
        rows = parsing.parse(texts, field, labels)
    except MalformedCut as error:
        return _ParsedBlock(np.zeros(0, ROW), [], int(lines[error.number]), str(error))
    rows["offset"], rows["line"], rows["length"] = offsets, lines, list(map(len, texts))
    return _ParsedBlock(rows, list(labels), length)


def _array(path: str, whole: bytes, offset: int, field: str | None) -> Iterator[_ParsedBlock]:
    """A `.json` manifest, which has to be in memory whole."""
    try:
        items: list[Any] = msgspec.json.decode(memoryview(whole)[offset:], type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        items = _array_with_stdlib(path, whole[offset:].decode(errors="replace"))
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


def _array_with_stdlib(path: str, text: str) -> list[bytes]:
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
        raise ValueError(f"{path}, line {error.lineno}: {fault}. Fix it, or write the file again.") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be a manifest of cuts.") from None
    return items
