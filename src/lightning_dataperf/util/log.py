"""Output for the user: the logger, the fallback warning, and the formatting of numbers and tables."""

import logging
import sys
import warnings
from collections.abc import Container, Sequence


class FallbackWarning(RuntimeWarning):
    """A feature of this package failed, and the run continues without it."""


class BadInput(ValueError):
    """A fault in the user's input. The `dataperf` command prints the message, with no traceback."""


class _DefaultHandler(logging.Handler):
    """Prints to stderr, unless the script has set up logging itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) == 1 and not (logger.propagate and logging.getLogger().handlers):
            try:
                print(self.format(record), file=sys.stderr, flush=True)
            except (OSError, ValueError):
                self.handleError(record)


logger = logging.getLogger("lightning_dataperf")
logger.addHandler(_DefaultHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def printable(text: str) -> str:
    """One line with no control characters, so that names and messages from user code stay text in a terminal."""
    return "".join(c if c.isprintable() else " " if c.isspace() else repr(c)[1:-1] for c in text)


def say(message: str, rank: int = 0, level: int = logging.INFO) -> None:
    """Log one line. Other ranks mostly repeat rank 0, so their routine lines are at DEBUG level."""
    if rank and level == logging.INFO:
        level = logging.DEBUG
    logger.log(level, "[dataperf%s] %s", f" rank {rank}" if rank else "", printable(message))


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def warn_fallback(consequence: str, error: BaseException) -> None:
    logger.debug(consequence, exc_info=error)
    message = printable(f"lightning-dataperf: {consequence} ({describe(error)})")
    try:
        warnings.warn(message, FallbackWarning, stacklevel=2)
    except FallbackWarning:  # Under `-W error` our failure still must not end the run.
        logger.warning(message)


def duration(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:.0f} s"
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e3:.2f} ms"


def size(number: float) -> str:
    """Of memory or files, in binary units."""
    if number >= 1000 << 20:
        return f"{number / 2**30:.1f} GB"
    return f"{number / 2**20:.0f} MB" if number >= 10 << 20 else f"{max(number / 2**20, 0.1 * (number > 0)):.1f} MB"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def listing(names: Sequence[str], most: int = 8) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest


def table(rows: Sequence[Sequence[str]], left: Container[int] = (0,)) -> list[str]:
    """Columns that are not in `left` go to the right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust if number in left else str.rjust for number in range(len(widths))]
    padded = ([pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)] for row in rows)
    return ["  ".join(row).rstrip() for row in padded]
