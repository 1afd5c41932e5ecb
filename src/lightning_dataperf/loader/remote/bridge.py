"""The bridge: the program that joins the cluster for one training process, and writes remote batches into its slots."""

import asyncio
import contextlib
import itertools
import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NoReturn

from lightning_dataperf.loader.remote import programs
from lightning_dataperf.loader.remote.messages import Answer, BadNode, Failed, Gone, Joined, Load, Want
from lightning_dataperf.loader.remote.pool import Actor, ActorPool
from lightning_dataperf.loader.transport.arena import Slot, SlotFile
from lightning_dataperf.loader.transport.channel import Channel
from lightning_dataperf.util.log import describe

_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_MAX_REASON = 400
_keys = itertools.count()


class _RemotePass:
    """One pass's workers: a process beside each of the pool's first actors, with this pass's snapshot."""

    def __init__(self, ray: Any, pool: ActorPool, trainer: Channel, mapping: SlotFile | None) -> None:
        self._ray, self._pool, self._trainer, self._mapping = ray, pool, trainer, mapping
        self._outbox = ThreadPoolExecutor(1)  # The training process may not read for a long time.
        self._snapshot: Any = None
        self._key, self._wanted = next(_keys), 0
        self._workers: dict[int, tuple[Actor, asyncio.Task[None], asyncio.Queue[tuple[Slot | None, Any]]]] = {}
        self._ended = asyncio.Event()

    async def run(self, snapshot: Channel) -> None:
        asyncio.get_running_loop().add_reader(self._trainer.fileno(), self._read)
        self._pool.on_change.append(self._adjust)
        with contextlib.closing(snapshot):
            taken = await asyncio.to_thread(_read_snapshot, snapshot)
        if isinstance(taken, Failed):
            self._send(taken)
        else:
            self._snapshot = await asyncio.to_thread(self._ray.put, taken)
            self._adjust()
        del taken
        await self._ended.wait()
        self._pool.on_change.remove(self._adjust)
        self._outbox.submit(self._trainer.close)
        self._outbox.shutdown(wait=False)

    def _read(self) -> None:
        for message in self._trainer.receive():
            if isinstance(message, Want):
                self._wanted = message.workers
                self._pool.want(self._key, message.loader, message.workers)
            elif isinstance(message, BadNode):
                self._pool.leave_out(message)
            elif message.worker in self._workers:
                self._load(message)
        if self._trainer.closed:
            asyncio.get_running_loop().remove_reader(self._trainer.fileno())
            self._wanted = 0
            self._adjust()
            self._pool.keep_for_next_pass(self._key)
            self._ended.set()

    def _load(self, load: Load) -> None:
        actor, _, calls = self._workers[load.worker]
        calls.put_nowait((load.slot, actor.call("load", self._key, load.request, load.slot.size if load.slot else 0)))

    def _adjust(self) -> None:
        wanted = {each.number: each for each in self._pool.ready[: self._wanted]} if self._snapshot else {}
        for number in self._workers.keys() - wanted.keys():
            actor, task, _ = self._workers.pop(number)
            task.cancel()
            actor.call("close", self._key)
            self._send(Gone(number))
        for number in wanted.keys() - self._workers.keys():
            actor, calls = wanted[number], asyncio.Queue[tuple[Slot | None, Any]]()
            opened = actor.call("open", self._key, self._snapshot, number)
            self._workers[number] = (actor, asyncio.create_task(self._serve(actor, opened, calls)), calls)

    async def _serve(self, actor: Actor, opened: Any, calls: "asyncio.Queue[tuple[Slot | None, Any]]") -> None:
        assert actor.node is not None
        with self._pool.watching(actor):
            await opened
            self._send(Joined(actor.number, actor.node))
            while True:
                slot, call = await calls.get()
                reply, data = await call
                if slot and self._mapping and data is not None:
                    self._mapping.view(slot)[: len(data)] = data
                self._send(Answer(actor.number, reply))
                del call, data  # Ray frees its copy.

    def _send(self, message: Answer | Failed | Gone | Joined) -> None:
        self._outbox.submit(self._trainer.send, message, True)


def _read_snapshot(channel: Channel) -> Any:
    return next(iter(channel.receive(block=True)), Failed("the process that pickles its dataset died"))


def _wait_for_an_answer(address: str) -> None:
    """Importing Ray takes CPU time from a node that has none to spare, and Ray would try a closed port for minutes."""
    host, _, port = address.rpartition(":")
    with socket.create_connection((host.strip("[]"), int(port))) as head, contextlib.suppress(ConnectionError):
        head.sendall(_HTTP2_GREETING)
        head.recv(1)  # With TLS it hangs up, which is an answer too.


def _join(address: str) -> Any:
    if address != "auto":
        _wait_for_an_answer(address)
    if os.environ.get("RAY_ADDRESS") == "local":  # Ray would take it for "auto", and start a cluster.
        del os.environ["RAY_ADDRESS"]
    import ray

    ray.init(address, log_to_driver=False)
    return ray


def _listen(trainer: Channel, loop: asyncio.AbstractEventLoop, passes: "asyncio.Queue[list[int]]") -> None:
    """In a thread, so that this program ends with the training process even while Ray blocks."""
    while descriptors := programs.receive_descriptors(trainer):
        loop.call_soon_threadsafe(passes.put_nowait, descriptors)
    os._exit(0)


def _fail(trainer: Channel, when: str, error: BaseException) -> NoReturn:
    reason = " ".join(describe(error).split())[:_MAX_REASON].rstrip(".")
    trainer.send(Failed(f"{when} ({reason})"), block=True)
    os._exit(1)


async def _serve(trainer: Channel, address: str) -> None:
    loop, passes = asyncio.get_running_loop(), asyncio.Queue[list[int]]()
    threading.Thread(target=_listen, args=(trainer, loop, passes), daemon=True).start()
    try:
        ray = _join(address)
    except Exception as error:
        _fail(trainer, "it could not be joined", error)
    loop.set_exception_handler(
        lambda _, context: "exception" in context and _fail(trainer, "using it failed", context["exception"])
    )
    pool = ActorPool(ray, partial(trainer.send, block=True))
    while True:
        own, snapshot, *slots = await passes.get()
        mapping = SlotFile(slots[0]) if slots else None
        for descriptor in slots:
            os.close(descriptor)
        pool.start_task(_RemotePass(ray, pool, programs.channel_at(own), mapping).run(programs.channel_at(snapshot)))
        del mapping  # The pass's memory is freed with it.


if __name__ == "__main__":
    asyncio.run(_serve(programs.channel_to_parent(), sys.argv[1]))
