"""What is running, when and where, for the report."""

import contextlib
import datetime
import os
import platform
import re
import shlex
import socket
import sys

from lightning_dataperf.report.schema import Origin

_LIBRARIES = ("torch", "lightning", "pytorch_lightning", "ultralytics", "transformers", "timm", "monai", "basicsr")
_SECRET = re.compile(r"token\b|secret|passw|credential|(api|access|auth)[-_]?key|[-_]key\b", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")
_MAX_COMMAND = 2000


def of_this_process() -> Origin:
    folder, versions = "", {"python": platform.python_version()}
    with contextlib.suppress(OSError):
        folder = os.getcwd()
    for name in _LIBRARIES:
        if name in sys.modules and (version := vars(sys.modules[name]).get("__version__")):
            versions[name] = str(version)
    started = datetime.datetime.now().astimezone().isoformat(" ", "seconds")
    return Origin(command(sys.argv), started, socket.gethostname(), folder, versions)


def command(words: list[str]) -> str:
    """Reports get shared, so the values of options that look like secrets are left out."""
    shown, hides_next = [], False
    for word in map(str, words):
        name, equals, _ = word.partition("=")
        secret = bool(_SECRET.search(name))
        shown.append("..." if hides_next else f"{name}=..." if secret and equals else _LOGIN.sub("...@", word))
        hides_next = secret and not equals and word.startswith("-")
    return shlex.join(shown)[:_MAX_COMMAND]
