"""Opening a text file, however it was saved."""

import codecs
from typing import TextIO


def opened(path: str, otherwise: str) -> TextIO:
    """UTF-8 or UTF-16, with any line ends. Other bytes are kept as a path would keep them."""
    with open(path, "rb") as raw:
        head = raw.read(4096)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return open(path, encoding="utf-16", errors="replace")
    if b"\0" in head:
        raise ValueError(f"{path} is not a text file. {otherwise}")
    return open(path, encoding="utf-8-sig", errors="surrogateescape")
