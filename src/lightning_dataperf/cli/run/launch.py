"""Replacing this process by the user's command, so that arguments, output, signals and exit code are its own."""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path
from typing import NoReturn

from lightning_dataperf.cli.run import settings
from lightning_dataperf.util import arguments, folders
from lightning_dataperf.util.log import BadInput

_SITE, _INSIDE_TRY = str(Path(__file__).parent / "site"), str(Path(__file__).parent / "script.py")
_SCRIPTS = sysconfig.get_path("scripts")


def launch(options: argparse.Namespace) -> NoReturn:
    # argparse ends the words of `-m` at a `--`, which belongs to the module.
    words = options.script if options.module is None else ["-m", *options.module, *options.script]
    words = words[1:] if words[:1] == ["--"] else words
    if words in ([], ["-m"]):
        raise BadInput("run needs a script, as in `dataperf run train.py ARGS`, or a module, as in `-m package.train`.")
    command = _command(words)
    # Python imports the `sitecustomize` in this folder as it starts, in each rank too.
    path = os.pathsep.join(filter(None, (_SITE, os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, settings.VARIABLE: json.dumps(_settings(options)), "PYTHONPATH": path}
    if sys.platform == "win32":  # There, `exec` returns to the shell at once.
        sys.exit(subprocess.call(command, env=environment))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a shell script would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise BadInput(f"cannot run {command[0]}: {error.strerror}. Check it, or its `#!` line.") from error


def _settings(options: argparse.Namespace) -> settings.RunSettings:
    dirpath = None if options.dirpath is None else folders.absolute(options.dirpath)
    if dirpath is not None and os.path.isfile(dirpath):
        raise BadInput(f"--dirpath must be a folder, and {dirpath} is a file. Name its folder.")
    for value, flag, example, needed in (
        (options.cache_dir, "--cache-dir", "DIR", "cache"),
        (options.cache_size, "--cache-size", "50GB", "cache"),
        (options.ray, "--ray", "ADDRESS", "tune"),
    ):
        if value is not None and not getattr(options, needed):
            raise BadInput(f"{flag} needs --{needed}. Write `dataperf run --{needed} {flag} {example} train.py`.")
    limit = None if options.cache_size is None else _bytes(options.cache_size)
    try:
        cache_dir = str(folders.cache_root(options.cache_dir)) if options.cache else None
    except (TypeError, ValueError) as error:
        raise BadInput(f"--cache-dir: {error}") from error
    try:
        arguments.ray_address("--ray", options.ray)
    except (ImportError, ValueError) as error:
        raise BadInput(str(error)) from error
    started = (os.getcwd(), os.getpid(), sys.prefix)
    return settings.RunSettings(options.tune, dirpath, *started, cache_dir, options.fast, limit, options.ray)


def _bytes(size: str) -> int:
    """In binary units, as we print sizes. A bare number is refused, since 50 is more likely to mean GB than bytes."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(?:I?B)?|B)", size.strip().upper())
    if found is None or (number := int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " "))) < 1:
        raise BadInput(f"--cache-size must be a size above 0 with its unit, as in 500MB, 50GB or 1.5TB; got {size!r}.")
    return number


def _command(words: list[str]) -> list[str]:
    """Python code that names no other environment runs in ours. Anything else runs as a shell would run it."""
    name, *rest = words
    if name == "-m":
        return [sys.executable, _INSIDE_TRY, *words]
    if os.path.isfile(os.path.join(name, "__main__.py")):
        return [sys.executable, *words]
    if name == "torchrun" and not os.path.isfile(name):
        return _command(["-m", "torch.distributed.run", *rest])
    if os.path.basename(name).rstrip("0123456789.") == "python" and (python := shutil.which(name)):
        is_ours = os.path.dirname(os.path.abspath(python)) == os.path.dirname(sys.executable)
        is_plain = rest and ((rest[0] == "-m" and rest[1:]) or (rest[0].endswith(".py") and os.path.isfile(rest[0])))
        return _command(rest) if is_ours and is_plain else words
    # Our own folder comes first, since PATH may have a shim.
    path = name if os.path.isfile(name) else shutil.which(name, path=_SCRIPTS) or shutil.which(name)
    if path is None:
        raise BadInput(f"{name} does not exist. Name a script, a program, or a module with `-m`.")
    return [*_interpreter(path), path if os.sep in path or path.endswith(".py") else os.path.join(".", path), *rest]


def _interpreter(path: str) -> list[str]:
    """What must come before this file to run it."""
    try:
        with open(path, "rb") as file:
            start = os.fsdecode(file.read(512))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from error
    if path.endswith(".pyc") or (start.startswith(("#!", "PK")) and zipfile.is_zipfile(path)):
        return [sys.executable]
    if path.endswith(".py"):
        return [sys.executable, _INSIDE_TRY]
    if start.startswith("#!"):
        line = start.partition("\n'''exec' ")[2] or start[2:]  # pip's form for a path that is long, or has spaces.
        line = line.partition("\n")[0]
        if "env python" in line or os.path.join(os.path.dirname(sys.executable), "python") in line:
            return [sys.executable, _INSIDE_TRY]
        return [] if os.access(path, os.X_OK) else start[2:].partition("\n")[0].strip().split(maxsplit=1)
    if "\0" in start:
        return []
    return ["bash"] if path.endswith(".sh") else [sys.executable, _INSIDE_TRY]
