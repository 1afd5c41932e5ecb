"""Opening a text file, however it was saved."""

import codecs
from typing import TextIO

_WINDOWS_1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(128, 256)}


def opened(path: str, otherwise: str) -> TextIO:
    """UTF-8 or UTF-16, with any line ends. Other bytes are kept as a path would keep them."""
    with open(path, "rb") as raw:
        head = raw.read(4096)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return open(path, encoding="utf-16", errors="replace")
    if b"\0" in head:
        raise ValueError(f"{path} is not a text file. {otherwise}")
    return open(path, encoding="utf-8-sig", errors="surrogateescape")


def as_windows_meant(text: str) -> str:
    """Bytes that were no UTF-8, as a spreadsheet's plain CSV means them."""
    return text if text.isascii() else text.translate(_WINDOWS_1252)
