"""Compiling with Numba, once for a machine.

Numba keeps the code beside these files, or in the user's cache folder if they are read-only.
"""

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import xxhash

from lightning_dataperf.util import locks
from lightning_dataperf.util.log import logger

_LOCK_TIMEOUT_S = 60.0
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")


def _build() -> str:
    """Part of each cached file's name. Numba itself overlooks an edit to a helper in another file, and bounds checks.

    It does tell CPUs apart, but two machines that write to one home folder at once can mix up their files.
    """
    import llvmlite.binding

    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    cpu = llvmlite.binding.get_host_cpu_name(), llvmlite.binding.get_host_cpu_features().flatten()
    settings = numba.config.CPU_NAME, numba.config.CPU_FEATURES, numba.config.BOUNDSCHECK
    return xxhash.xxh3_64_hexdigest(
        b"".join([*sources, repr((sys.version, numba.__version__, cpu, settings)).encode()])
    )


_BUILD = _build()


def helper(function: Callable[..., Any]) -> Any:
    """For a function that only compiled code calls."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def entry(signature: str) -> Callable[[Callable[..., Any]], Any]:
    """For a function that Python calls. It is loaded or compiled at once, and releases the GIL."""

    def compile_now(function: Callable[..., Any]) -> Any:
        function.__qualname__ += _BUILD
        try:
            compiled = numba.njit(cache=True, **_OPTIONS)(function)
            with _alone_if_missing(Path(compiled.stats.cache_path), function.__qualname__):
                compiled.compile(signature)
        except Exception as error:  # No folder can be written, the disk is full, or a cached file is damaged.
            logger.debug("a kernel is compiled without Numba's cache", exc_info=error)
            return numba.njit(signature, **_OPTIONS)(function)
        compiled.disable_compile()
        return compiled

    return compile_now


@contextlib.contextmanager
def _alone_if_missing(folder: Path, name: str) -> Iterator[None]:
    """Of a machine's ranks that start together, one compiles, and the others then load its result."""
    if any(folder.glob(f"*.{name}-*.nbc")):
        yield
        return
    machine = xxhash.xxh32_intdigest(os.fsencode(socket.gethostname()))
    with open(folder / "compiling.lock", "ab") as file, locks.lock(file.fileno(), machine, _LOCK_TIMEOUT_S):
        yield
