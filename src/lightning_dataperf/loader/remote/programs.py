"""Starting one of our modules as a program, and passing it descriptors.

Unlike a process of `multiprocessing`, it imports nothing of its parent's script, and its parent need not fork.
"""

import array
import os
import socket
import subprocess
import sys
from collections.abc import Sequence

from lightning_dataperf.loader.transport import channel

_MAX_DESCRIPTORS = 4
_COMMANDS_VARIABLE = "LIGHTNING_DATAPERF_RUN"  # With it, `dataperf run` would watch the program as it does a rank.


def start(module: str, *arguments: str, quiet: bool) -> tuple["subprocess.Popen[bytes]", channel.Channel]:
    """The program must end once its channel closes. Ctrl-C does not reach it."""
    ours, theirs = channel.pair()
    environment = {name: value for name, value in os.environ.items() if name != _COMMANDS_VARIABLE}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    output = subprocess.DEVNULL if quiet else None
    try:
        process = subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            stdin=theirs.fileno(),
            stdout=output,
            stderr=output,
            env=environment,
            cwd="/",
            start_new_session=True,
        )
    finally:
        theirs.close()
    return process, ours


def channel_to_parent() -> channel.Channel:
    """In the program, once."""
    parent = channel_at(os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return parent


def channel_at(descriptor: int) -> channel.Channel:
    return channel.Channel(_socket(descriptor))


def send_descriptors(to: channel.Channel, descriptors: Sequence[int]) -> None:
    """Nothing else may be sent on that channel in this direction. It raises `OSError` where it would have to wait."""
    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))
    with _socket(os.dup(to.fileno())) as end:
        end.sendmsg([b"\0"], [rights], socket.MSG_DONTWAIT)


def receive_descriptors(parent: channel.Channel) -> list[int]:
    """Waits for some. There are none once the parent has gone."""
    with _socket(os.dup(parent.fileno())) as end:
        try:
            return socket.recv_fds(end, 1, _MAX_DESCRIPTORS)[1]
        except ConnectionError:
            return []


def _socket(descriptor: int) -> socket.socket:
    end = socket.socket(fileno=descriptor)
    end.settimeout(None)  # Whatever `socket.setdefaulttimeout` says.
    return end
