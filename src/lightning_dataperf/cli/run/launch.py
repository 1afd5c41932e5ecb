"""Replacing this process by `python SCRIPT ARGS`, so that arguments, output, signals and exit code are the script's."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

from lightning_dataperf.cli.run import settings
from lightning_dataperf.util import folders
from lightning_dataperf.util.log import BadInput

_SITE = str(Path(__file__).parent / "site")


def launch(
    words: list[str],
    tune: bool,
    dirpath: str | None,
    cache: bool,
    cache_dir: str | None,
    fast: bool,
    cache_size: str | None,
) -> NoReturn:
    """`words` are what would follow `python`."""
    if words in ([], ["-m"]):
        raise BadInput("run needs a script, as in `dataperf run train.py ARGS`, or a module, as in `-m package.train`.")
    if words[0] == "torchrun" and not os.path.exists("torchrun"):
        words = ["-m", "torch.distributed.run", *words[1:]]
    elif words[0] != "-m":
        words = [_script(words[0]), *words[1:]]
    if dirpath is not None:
        dirpath = folders.absolute(dirpath)
        if os.path.isfile(dirpath):
            raise BadInput(f"--dirpath must be a folder, and {dirpath} is a file. Name its folder.")
    if cache_dir is not None and not cache:
        raise BadInput("--cache-dir needs --cache. Write `dataperf run --cache --cache-dir DIR train.py`.")
    if cache_size is not None and not cache:
        raise BadInput("--cache-size needs --cache. Write `dataperf run --cache --cache-size 50GB train.py`.")
    limit = None if cache_size is None else _bytes(cache_size)
    try:
        cache_dir = str(folders.cache_root(cache_dir)) if cache else None
    except (TypeError, ValueError) as error:
        raise BadInput(f"--cache-dir: {error}") from error
    options = settings.RunSettings(tune, dirpath, os.getcwd(), os.getpid(), sys.prefix, cache_dir, fast, limit)
    # Python imports the `sitecustomize` in this folder as it starts, in each rank too.
    path = os.pathsep.join(filter(None, (_SITE, os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, settings.VARIABLE: json.dumps(options), "PYTHONPATH": path}
    if sys.platform == "win32":  # There, `exec` returns to the shell at once.
        sys.exit(subprocess.call([sys.executable, *words], env=environment))
    os.execve(sys.executable, [sys.executable, *words], environment)


def _bytes(size: str) -> int:
    """In binary units, as we print sizes. A bare number is refused, since 50 is more likely to mean GB than bytes."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(?:I?B)?|B)", size.strip().upper())
    if found is None or (number := int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " "))) < 1:
        raise BadInput(f"--cache-size must be a size above 0 with its unit, as in 500MB, 50GB or 1.5TB; got {size!r}.")
    return number


def _script(name: str) -> str:
    """A path, or a Python program that is installed."""
    if os.path.exists(name):
        return name
    if os.path.basename(name).rstrip("0123456789.") == "python":
        raise BadInput(f"leave out `{name}`: write `dataperf run train.py ARGS`.")
    if found := shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name):  # PATH may have a shim.
        with open(found, "rb") as file:
            if (start := file.read(512)).startswith(b"#!") and b"python" in start:
                return found
        raise BadInput(f"{found} is not a Python script. Name its module with `-m`, or have it start `dataperf run`.")
    raise BadInput(f"{name} does not exist. Name a Python script, or a module with `-m`.")
