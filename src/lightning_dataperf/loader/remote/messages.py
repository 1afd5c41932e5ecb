"""The messages between the training process and the bridge.

The bridge and the actors import no torch, so snapshots, requests and replies pass through them as bytes.
"""

from typing import NamedTuple

from lightning_dataperf.loader.transport.arena import Slot


class Node(NamedTuple):
    """One node of the cluster."""

    id: str
    host: str

    def __str__(self) -> str:
        return f"{self.host} ({self.id[:8]})"


class Capacity(NamedTuple):
    """From the bridge: the CPUs of the nodes that we may use, whoever holds them now."""

    cpus: int
    is_full: bool


class Failed(NamedTuple):
    """From the bridge: the cluster cannot be used, or, on a pass's channel, not for this dataset."""

    reason: str


class Lost(NamedTuple):
    """From the bridge: an actor has died on this node, and another is asked for."""

    node: Node
    with_its_node: bool


class BadNode(NamedTuple):
    """In either direction: this node is not used again."""

    node: Node
    reason: str


class Want(NamedTuple):
    """To the bridge: how many workers this pass asks for."""

    loader: str
    workers: int


class Joined(NamedTuple):
    """From the bridge: this worker has the pass's dataset."""

    worker: int
    node: Node


class Gone(NamedTuple):
    """From the bridge: this worker answers no more, and nothing will write to its slots."""

    worker: int


class Load(NamedTuple):
    """To the bridge: a pickled `Request`, and the slot for the batch."""

    worker: int
    request: bytes
    slot: Slot | None


class Answer(NamedTuple):
    """From the bridge: a pickled `Reply`, whose batch is in its slot by now. A worker answers in order."""

    worker: int
    reply: bytes
