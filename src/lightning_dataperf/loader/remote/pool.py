"""In the bridge: the actors that one rank holds, each with one CPU. All its loaders and passes share them."""

import asyncio
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from lightning_dataperf.loader.remote.messages import BadNode, Capacity, Lost, Node
from lightning_dataperf.util.log import describe

MAX_PENDING = 4
"""Ray serves requests in order. With only a few from each rank, the ranks take turns at CPUs that are scarce."""
_KEEP_S = 60.0  # After a pass has ended, since a new actor needs seconds for its imports.
_CAPACITY_EVERY_S, _REPLACE_AFTER_S = 10.0, 1.0
_NODE_ID = "ray.io/node-id"


@dataclasses.dataclass(eq=False)
class Actor:
    """The bridge's record of one actor."""

    number: int
    handle: Any
    node: Node | None = None
    """`None` while it waits for a CPU."""

    def call(self, method: str, *arguments: Any) -> Any:
        """Of its `Relay`. The result can be awaited."""
        return self.handle.relay.remote(method, *arguments)


class ActorPool:
    """Keeps as many actors as the pass that wants the most."""

    def __init__(self, ray: Any, tell: Callable[[Capacity | BadNode | Lost], None]) -> None:
        self._ray, self._tell = ray, tell
        self._actor_class = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_actor_class())
        self._actors: list[Actor] = []
        self.ready: list[Actor] = []
        """Those that have a CPU, the oldest first."""
        self.on_change: list[Callable[[], None]] = []
        self._numbers, self._tasks = itertools.count(), set[asyncio.Task[None]]()
        self._wanted: dict[int, tuple[str, int]] = {}
        """By pass: its loader's name, and its count."""
        self._ended: dict[int, asyncio.TimerHandle] = {}
        self._left_out: set[str] = set()
        self._own_node = ray.get_runtime_context().get_node_id()
        self._cpus: dict[str, int] = {}
        self._free_cpus = 0.0
        self.start_task(self._follow_capacity())

    def want(self, key: int, loader: str, actors: int) -> None:
        """For the pass with this key, which takes over from that loader's earlier ones."""
        for earlier in [each for each in self._ended if self._wanted[each][0] == loader]:
            self._ended.pop(earlier).cancel()
            del self._wanted[earlier]
        self._wanted[key] = (loader, actors)
        self._adjust()

    def keep_for_next_pass(self, key: int) -> None:
        def give_back() -> None:
            del self._wanted[key], self._ended[key]
            self._adjust()

        if key in self._wanted:
            self._ended[key] = asyncio.get_running_loop().call_later(_KEEP_S, give_back)

    def leave_out(self, news: BadNode) -> None:
        self._left_out.add(news.node.id)
        self._tell(news)
        self._tell_capacity()
        self._adjust()

    @contextlib.contextmanager
    def watching(self, actor: Actor) -> Iterator[None]:
        """Around calls of `actor`. If one fails, the actor leaves the pool, and the block ends."""
        try:
            yield
        except self._ray.exceptions.RayTaskError as error:
            assert actor.node is not None
            cause = error.cause  # `Relay` gives its reasons as a `ChildProcessError`.
            reason = str(cause) if isinstance(cause, ChildProcessError) else f"it raised {describe(cause)}"
            self.leave_out(BadNode(actor.node, reason))
        except self._ray.exceptions.RayError:
            if actor in self._actors:
                self._end(actor)
                self._notify()
                self.start_task(self._replace(actor.node))

    def start_task(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    @property
    def _unusable(self) -> set[str]:
        """This node's cores are busy already. It takes actors only if no other has CPUs at all."""
        has_others = any(cpus for node, cpus in self._cpus.items() if node != self._own_node)
        return self._left_out | ({self._own_node} if has_others else set())

    def _adjust(self) -> None:
        wanted, unusable = max((count for _, count in self._wanted.values()), default=0), self._unusable
        for actor in [each for each in self.ready if each.node and each.node.id in unusable]:
            self._end(actor)
        for actor in [*self.ready, *(each for each in self._actors if each.node is None)][wanted:]:
            self._end(actor)
        selector = {_NODE_ID: f"!in({','.join(unusable)})"} if unusable else {}
        while len(self._actors) < min(wanted, len(self.ready) + MAX_PENDING):
            actor = Actor(next(self._numbers), self._actor_class.options(label_selector=selector).remote())
            self._actors.append(actor)
            self.start_task(self._await_arrival(actor))
        self._notify()

    def _notify(self) -> None:
        for listener in self.on_change:
            listener()

    def _end(self, actor: Actor) -> None:
        self._actors.remove(actor)
        self.ready = [each for each in self.ready if each is not actor]
        self._ray.kill(actor.handle)

    async def _await_arrival(self, actor: Actor) -> None:
        with self.watching(actor):
            node = Node(*await actor.handle.where.remote())
            if actor in self._actors:
                actor.node = node
                self.ready.append(actor)
                self._adjust()

    async def _replace(self, node: Node | None) -> None:
        """The head is asked first. If it is the head that was lost, the line about that is enough."""
        await asyncio.sleep(_REPLACE_AFTER_S)
        await self._read_capacity()
        if node is not None:
            self._tell(Lost(node, with_its_node=node.id not in self._cpus))
        self._adjust()

    async def _follow_capacity(self) -> None:
        while True:
            await self._read_capacity()
            await asyncio.sleep(_CAPACITY_EVERY_S)

    async def _read_capacity(self) -> None:
        nodes = await asyncio.to_thread(self._ray.nodes)
        self._free_cpus = (await asyncio.to_thread(self._ray.available_resources)).get("CPU", 0.0)
        self._cpus = {each["NodeID"]: int(each["Resources"].get("CPU", 0)) for each in nodes if each["Alive"]}
        self._tell_capacity()

    def _tell_capacity(self) -> None:
        unusable = self._unusable
        usable = sum(cpus for node, cpus in self._cpus.items() if node not in unusable)
        self._tell(Capacity(usable, is_full=self._free_cpus - (sum(self._cpus.values()) - usable) < 1))


def _actor_class() -> type:
    """Ray sends a local class by value. So it starts even on a node that lacks this package, and can name that node."""

    class RemoteWorker:
        def __init__(self) -> None:
            self._relay: Any = None

        def where(self) -> tuple[str, str]:
            import socket

            import ray

            return ray.get_runtime_context().get_node_id(), socket.gethostname()

        def relay(self, method: str, *arguments: Any) -> Any:
            from lightning_dataperf.loader.remote.relay import Relay

            self._relay = self._relay or Relay()
            return getattr(self._relay, method)(*arguments)

    return RemoteWorker
