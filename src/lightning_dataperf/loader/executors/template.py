"""The template: an idle fork of the training process, from which each worker of a pass is forked.

A worker that starts late thus sees the process as an early one does. The training process, with its CUDA context and
its threads, is forked once for the pass, and never waits for a worker's fork.
"""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import socket
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from lightning_dataperf.loader.executors.dataset_copy import WorkerSetup
from lightning_dataperf.loader.executors.worker import Arrive
from lightning_dataperf.loader.transport.arena import SlotFile
from lightning_dataperf.loader.transport.channel import Channel
from lightning_dataperf.measure import labels
from lightning_dataperf.process import child
from lightning_dataperf.process.descriptors import OpenFiles

GRACE_S = 3.0  # To finish the batch in hand: a kill could leave the user's file half written or their lock held.
_MAX_COMMAND_BYTES = 2048

Target = Callable[[Channel, Arrive, int], None]


class Start(NamedTuple):
    """A command, which comes with the worker's end of its channel."""

    number: int
    target: Target
    worker_id: int


class Kill(NamedTuple):
    """A command. Only the template can know that the process id is still that worker's."""

    number: int


class News(NamedTuple):
    """The template's message that a worker has started or ended."""

    number: int
    pid: int | None
    exit_code: int | None


@labels.worker_template
@labels.stage("start")
def run_template(
    commands: socket.socket,
    news: Channel,
    setup: WorkerSetup,
    mapping: SlotFile | None,
    files: OpenFiles,
    parent: child.Parent,
) -> None:
    """Serves commands until `news` is closed, and then ends its workers."""
    child.attach(parent)
    files.stop_sharing(unexpected=not setup.users_workers)
    child.use_one_thread()
    child.keep_large_allocations()
    multiprocessing.current_process().daemon = False  # A daemon may have no children.
    for close in (commands.close, news.close):
        os.register_at_fork(after_in_child=close)
    workers: dict[int, Any] = {}
    while not news.closed:
        # A worker's own children may hold its sentinel open, hence the timeout.
        waited_on: list[Any] = [commands, news, *(each.sentinel for each in workers.values())]
        readable = multiprocessing.connection.wait(waited_on, 1.0)
        news.receive()
        if commands in readable:
            data, descriptors, *_ = socket.recv_fds(commands, _MAX_COMMAND_BYTES, 1)
            if isinstance(command := pickle.loads(data), Start):
                _fork_worker(command, Channel(socket.socket(fileno=descriptors[0])), setup, mapping, workers, news)
            elif command.number in workers:
                workers[command.number].kill()
        for number, process in list(workers.items()):
            process.join(0.01 if process.sentinel in readable else 0)
            if process.exitcode is not None:
                news.send(News(number, process.pid, process.exitcode), block=True)
                workers.pop(number).close()
    end_processes(list(workers.values()))


def end_processes(processes: list[Any]) -> None:
    """Each ends by itself once it sees that its channel is closed."""
    deadline = time.monotonic() + GRACE_S
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        if process.exitcode is None:
            process.kill()
            process.join(GRACE_S)


def _fork_worker(
    command: Start,
    channel: Channel,
    setup: WorkerSetup,
    mapping: SlotFile | None,
    workers: dict[int, Any],
    news: Channel,
) -> None:
    arrive = partial(_arrive, setup, mapping, OpenFiles(), child.Parent.here())
    arguments, name = (channel, arrive, command.worker_id), f"dataperf-{command.worker_id}"
    process = multiprocessing.get_context("fork").Process(None, command.target, name, arguments, daemon=True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            process.start()
        workers[command.number] = process
        news.send(News(command.number, process.pid, None), block=True)
    except OSError:
        news.send(News(command.number, None, 1), block=True)
    finally:
        channel.close()


def _arrive(
    setup: WorkerSetup, mapping: SlotFile | None, files: OpenFiles, parent: child.Parent
) -> tuple[WorkerSetup, SlotFile | None, bool]:
    child.attach(parent)
    files.stop_sharing()
    return setup, mapping, True
