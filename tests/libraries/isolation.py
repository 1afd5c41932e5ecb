"""Runs each piece of work once, in a forked process.

The pytest process imports the libraries and never uses them. So every run starts from the same state, whatever ran
before it, and pays for no import.
"""

import contextlib
import fcntl
import gc
import os
import pickle
import re
import signal
import sys
import traceback
from pathlib import Path

import torch


class SharedResults:
    """Results on disk, so that all the checks of a case use one run, in whichever pytest process they are."""

    def __init__(self, folder: Path):
        self.folder = folder
        folder.mkdir(exist_ok=True)

    def once(self, name, function, *arguments):
        """What `function(*arguments)` returned or raised, the first time that anyone asked for this name."""
        path = self.folder / re.sub(r"[^\w=-]+", "_", name)
        with open(f"{path}.lock", "w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            if not path.exists():
                _run_forked(path, function, arguments)
        result, error = pickle.loads(path.read_bytes())
        if error is not None:
            kind, message = error
            raise kind(message)
        return result


def apart(test):
    """Makes a test that takes no fixtures run in a forked process."""
    return lambda shared: shared.once(f"{test.__module__} {test.__name__}", test)


def _run_forked(path, function, arguments):
    sys.stdout.flush()
    sys.stderr.flush()
    if not (pid := os.fork()):
        try:
            os.setpgid(0, 0)
            _run_and_save(path, function, arguments)
        finally:
            os._exit(0)
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)  # Its persistent workers, or all of it after a timeout.
        status = os.waitpid(pid, 0)[1]
    if not path.exists():
        raise RuntimeError(f"{path.name} left no result, and ended with {os.waitstatus_to_exitcode(status)}")


def _run_and_save(path, function, arguments):
    gc.freeze()  # A full collection over all the imported libraries takes a second.
    torch.set_num_threads(2)  # The same arithmetic on any machine, and more threads than a worker has.
    try:
        outcome = pickle.dumps((function(*arguments), None))
    except (Exception, SystemExit) as error:
        # An expected failure names a type of exception. An AssertionError from a library must not pass for a check's.
        kind = type(error) if type(error) in (TypeError, ValueError) else RuntimeError
        outcome = pickle.dumps((None, (kind, traceback.format_exc())))
    path.write_bytes(outcome)
