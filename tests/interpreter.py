"""Running a script in a process of its own, without waiting for torch and Lightning to be imported again.

One server imports them, and nothing of ours. Each script runs in a fork of it, as `__main__`, with the caller's folder
and environment, and exits as any interpreter does. Tests of what happens as Python starts use `support.run` instead.
"""

import contextlib
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_servers = []


def run(arguments, environment):
    """`arguments` are what would follow `python`."""
    if not _servers:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        _servers.append(subprocess.Popen([sys.executable, "-m", __name__], env=environment, **pipes))
    server = _servers[0]
    with tempfile.TemporaryDirectory() as folder:
        outputs = [str(Path(folder, name)) for name in ("stdout", "stderr")]
        try:
            print(json.dumps([arguments, os.getcwd(), environment, outputs]), file=server.stdin, flush=True)
            code = int(server.stdout.readline())
        except BaseException:  # A timeout or Ctrl-C. The script and its ranks are in the server's process group.
            stop()
            raise
        return subprocess.CompletedProcess(arguments, code, *(Path(each).read_text("utf-8") for each in outputs))


def stop():
    while _servers:
        with _servers.pop() as server, contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def _fork_for_next_request():
    """Returns in the child alone."""
    for line in sys.stdin:
        if not (pid := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    sys.exit()


def _serve():
    import lightning.pytorch  # noqa: F401
    import torch._dynamo  # noqa: F401  # The first optimiser imports it.

    gc.freeze()
    arguments, folder, environment, outputs = _fork_for_next_request()
    for descriptor, path in enumerate([os.devnull, *outputs]):
        os.dup2(opened := os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND), descriptor)
        os.close(opened)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.abspath(arguments[0]))
    runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")


if __name__ == "__main__":
    _serve()
