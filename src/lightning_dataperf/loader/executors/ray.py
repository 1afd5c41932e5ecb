"""The executor with remote workers beside the local ones. Both take their tasks from one line.

The local workers are the authority. They load any batch that a remote worker fails at, loses or is late with, so the
loop never depends on the cluster, and an exception is always one that the user's own loader would have raised.
"""

import contextlib
import dataclasses
import os
import pickle
import time
from collections import deque
from typing import Any

from lightning_dataperf.loader.executors.base import NoWorkers, Result, Task
from lightning_dataperf.loader.executors.failure import Failure
from lightning_dataperf.loader.executors.launchers import ChildProcess
from lightning_dataperf.loader.executors.messages import Effects, Reply, Request
from lightning_dataperf.loader.executors.processes import Delivery, LocalWorker, ProcessExecutor
from lightning_dataperf.loader.remote import snapshot
from lightning_dataperf.loader.remote.cluster import Cluster
from lightning_dataperf.loader.remote.comparisons import Comparisons, LocalBatch
from lightning_dataperf.loader.remote.messages import Answer, BadNode, Failed, Gone, Joined, Load, Node, Want
from lightning_dataperf.loader.safety.evidence import Evidence
from lightning_dataperf.loader.transport import channel
from lightning_dataperf.loader.transport.arena import Slot
from lightning_dataperf.loader.transport.packing import pack
from lightning_dataperf.loader.tuning.model import Setting
from lightning_dataperf.measure import labels
from lightning_dataperf.process.side_effects import FileState
from lightning_dataperf.util.log import count, describe

_BRIDGE = -2
"""As the writer of a slot."""
_LATE_FACTOR, _LATE_FLOOR_S = 3, 0.25
"""A worker is late once it has been silent for so many of the slowest recent loads, and this long besides."""


@dataclasses.dataclass
class _RemoteRequest:
    """One request to a remote worker: a task, or a local batch to repeat. Neither, once its task is back in line."""

    slot: Slot | None
    task: Task | None = None
    repeats: LocalBatch | None = None


@dataclasses.dataclass(eq=False)
class _NodeWorker:
    """The main process's record of one remote worker."""

    number: int
    node: Node
    requests: deque[_RemoteRequest] = dataclasses.field(default_factory=deque)
    silent_since: float = 0.0
    is_late: bool = False
    delivered: int = 0


@labels.stage("receive")
class RayExecutor(ProcessExecutor):
    """Until the setting asks for a remote worker, it is only a `ProcessExecutor`."""

    def __init__(self, cluster: Cluster, loader: str, evidence: Evidence, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._cluster, self._loader, self._evidence = cluster, loader, evidence
        self._bridge: channel.Channel | None = None
        self._snapshot_taker: ChildProcess | None = None
        self._remote: dict[int, _NodeWorker] = {}
        self._wanted_remote = self._asked = 0
        self._comparisons, self._left_out = Comparisons(evidence), set[Node]()
        self._failed_on: dict[Task, BadNode] = {}
        """Tasks that only a local worker may take. If that has no such trouble, the node is at fault."""
        self._slowest_s, self._started_ns = 0.0, time.time_ns()

    def poll(self, timeout_s: float) -> None:
        super().poll(timeout_s)
        if self._wanted_remote or self._bridge:
            self._adjust_remote()
            self._receive()
            self._take_back_late()
            self._dispatch()
            self._dispatch_remote()
            self._facts.remote = sum(map(self._is_usable, self._remote.values()))

    def resize(self, setting: Setting) -> None:
        super().resize(setting)
        self._wanted_remote = setting.remote

    def close(self) -> None:
        if self._bridge is not None:
            self._bridge.close()
        if self._snapshot_taker is not None:
            self._launcher.kill(self._snapshot_taker)
        self._facts.remote = 0
        super().close()

    def _channels(self) -> list[channel.Channel]:
        return [*super()._channels(), *filter(None, [self._bridge])]

    def _on_reply(self, worker: LocalWorker, reply: Reply) -> None:
        task = worker.requests[0][0]
        super()._on_reply(worker, reply)
        self._note_time(reply)
        self._comparisons.note_local(task)
        if (suspicion := self._failed_on.pop(task, None)) and not reply.failure:
            self._leave_out(suspicion)

    def _adjust_remote(self) -> None:
        self._cluster.poll()
        if obstacle := self._setup.fetcher.scan.shared or self._evidence.obstacle:
            self._cluster.refuse(self._loader, obstacle)
        wanted = 0 if self._cluster.cpus_for(self._loader) is None else self._wanted_remote
        if wanted and self._bridge is None and self._cluster.connect():
            self._open_pass()
        if self._bridge is not None and wanted != self._asked:
            self._bridge.send(Want(self._loader, wanted))
            self._asked = wanted

    def _open_pass(self) -> None:
        try:
            self._snapshot_taker = taker = self._launcher.start(snapshot.send, 0)
            self._bridge, theirs = channel.pair()
        except (NoWorkers, OSError) as error:
            self._cluster.refuse(self._loader, str(error))
            return
        slots = [self._arena.mapping.descriptor] if self._arena.mapping else []
        with contextlib.closing(theirs), contextlib.closing(taker.channel):
            self._cluster.open_pass([theirs.fileno(), taker.channel.fileno(), *slots])
        self._comparisons.expect_nodes()

    def _receive(self) -> None:
        if self._bridge is None:
            return
        for message in self._bridge.receive():
            if isinstance(message, Answer):
                self._on_answer(self._remote[message.worker], pickle.loads(message.reply))
            elif isinstance(message, Joined):
                self._remote[message.worker] = _NodeWorker(*message)
            elif isinstance(message, Gone):
                self._forget(message.worker)
            elif isinstance(message, Failed):
                self._cluster.refuse(self._loader, message.reason)
        if self._bridge.closed:  # Only by its end, so nothing writes to these slots any more.
            for number in list(self._remote):
                self._forget(number)
            self._bridge.close()
            self._bridge, self._asked = None, 0

    def _on_answer(self, worker: _NodeWorker, reply: Reply) -> None:
        sent, node = worker.requests.popleft(), worker.node
        worker.silent_since, worker.is_late = time.monotonic(), False
        delivery, fault = Delivery(self._arena, sent.slot, _BRIDGE, reply.batch), self._fault(reply)
        self._arena.expect(reply.needed_bytes)
        if sent.repeats is not None:
            if fault := fault or self._difference(node, sent.repeats, delivery):
                self._leave_out(BadNode(node, fault))
        elif sent.task is not None and not sent.task.cancelled and fault:
            self._failed_on[sent.task] = BadNode(node, fault)
            self._put_back(sent)
        elif sent.task is not None and not sent.task.cancelled:
            # Time in that node's run queue is part of what a batch takes there, and says nothing about our cores.
            cost = reply.cost._replace(blocked_s=reply.cost.blocked_s + reply.cost.queued_s, queued_s=0.0)
            effects = Effects(files_read=[FileState.of(each.path) for each in self._files_to_watch(reply)])
            sent.task.result = Result(delivery.open, None, cost, reply.drew_from, effects, discard=delivery.discard)
            worker.delivered += 1
            self._comparisons.note_remote(node)
            self._note_time(reply)
            return
        delivery.discard()

    def _fault(self, reply: Reply) -> str | None:
        """Why this reply cannot be delivered."""
        effects, failure = reply.effects, reply.failure
        if effects.forbidden:
            return f"loading there {effects.forbidden}"
        if failure is not None:
            return f"loading there raised {failure.summary}" if isinstance(failure, Failure) else failure.reason
        changed = effects.made_generator or effects.changed
        if changed and not changed.endswith(".cache_info()"):  # An `lru_cache` arrives there empty.
            return f"loading there changes `{changed}`"
        stale = next((each.path for each in self._files_to_watch(reply) if not self._has_the_same(each)), None)
        return stale and f"its `{stale}` is not the file that this node has"

    def _files_to_watch(self, reply: Reply) -> list[FileState]:
        """A loader with no workers must see each file as it is now. Only this node's own states can show that."""
        return [] if self._setup.users_workers else list(reply.effects.files_read)

    def _has_the_same(self, theirs: FileState) -> bool:
        """A copy has its own time and inode, and cannot have followed an edit in this pass."""
        own = FileState.of(theirs.path).version
        if own == theirs.version or own is None or theirs.version is None:
            return own == theirs.version
        return own[0] < self._started_ns and (own[2] == theirs.version[2] or os.path.isdir(theirs.path))

    def _difference(self, node: Node, local: LocalBatch, delivery: Delivery) -> str | None:
        try:
            path = self._comparisons.difference(node, local, delivery.open())
        except Exception as error:
            return f"its batches cannot be opened here ({describe(error)})"
        delivered = sum(each.delivered for each in self._remote.values() if each.node == node)
        earlier = f". Of the {count(delivered, 'load')} that it made in this pass, some may have differed too"
        return path and f"its `{path}` differs from a local worker's{earlier if delivered else ''}"

    def _leave_out(self, news: BadNode) -> None:
        self._left_out.add(news.node)
        self._cluster.tell(news)
        if self._bridge is not None:
            self._bridge.send(news)
        for worker in self._remote.values():
            if worker.node == news.node:
                self._put_back(*worker.requests)

    def _take_back_late(self) -> None:
        now = time.monotonic()
        for worker in self._remote.values():
            if worker.requests and now - worker.silent_since > _LATE_FACTOR * self._slowest_s + _LATE_FLOOR_S:
                worker.is_late = True
                self._put_back(*worker.requests)

    def _forget(self, number: int) -> None:
        if (worker := self._remote.pop(number, None)) is not None:
            self._put_back(*worker.requests)
            for sent in worker.requests:
                if sent.slot is not None:
                    self._arena.give_back(sent.slot, _BRIDGE)
                if sent.repeats is not None:
                    self._comparisons.note_unanswered(worker.node)

    def _put_back(self, *requests: _RemoteRequest) -> None:
        if tasks := [sent.task for sent in requests if sent.task is not None]:
            self._waiting = deque(sorted([*tasks, *self._waiting], key=lambda task: task.seed.batch_index))
        for sent in requests:
            sent.task = None

    def _dispatch_remote(self) -> None:
        for worker in self._remote.values():
            may_repeat = not worker.is_late and worker.node not in self._left_out
            if may_repeat and (local := self._comparisons.take_due(worker.node)):
                self._send(worker, local, _RemoteRequest(self._arena.take(_BRIDGE), repeats=local))
        usable = list(filter(self._is_usable, self._remote.values()))
        while self._waiting and usable and self._waiting[0] not in self._failed_on:
            worker = min(usable, key=lambda worker: len(worker.requests))
            if len(worker.requests) >= self._requests_per_worker:
                return
            if not (task := self._waiting.popleft()).cancelled:
                self._send(worker, task, _RemoteRequest(self._arena.take(_BRIDGE), task))

    def _send(self, worker: _NodeWorker, batch: Task | LocalBatch, sent: _RemoteRequest) -> None:
        assert self._bridge is not None
        if not worker.requests:
            worker.silent_since = time.monotonic()
        worker.requests.append(sent)
        self._bridge.send(Load(worker.number, pickle.dumps(Request(pack(batch.indices), batch.seed, None)), sent.slot))

    def _is_usable(self, worker: _NodeWorker) -> bool:
        return not worker.is_late and worker.node not in self._left_out and self._comparisons.has_matched(worker.node)

    def _note_time(self, reply: Reply) -> None:
        self._slowest_s = max(reply.cost.wall_s, 0.99 * self._slowest_s)
