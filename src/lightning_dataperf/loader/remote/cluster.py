"""The training process's side of a Ray cluster: it starts the bridge, and says what goes wrong.

A process that has called `ray.init` must not fork, and Ray replaces its signal handlers. So Ray lives in the bridge.
"""

import logging
import os
import subprocess
import time
import weakref
from collections.abc import Callable, Sequence

from lightning_dataperf.loader.remote import programs
from lightning_dataperf.loader.remote.messages import BadNode, Capacity, Failed, Lost
from lightning_dataperf.loader.transport.channel import Channel
from lightning_dataperf.loader.tuning.model import Limits
from lightning_dataperf.process import child, host
from lightning_dataperf.util.log import describe, duration, say

CONNECT_PATIENCE_S = 60.0
_RECEIVE_S, _RECEIVE_S_PER_BYTE = 0.002, 1e-9


class Cluster:
    """For all the loaders of one run on one rank. Nothing starts until one of them wants a remote worker."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._bridge: Channel | None = None
        self._stop_bridge: Callable[[], object] = lambda: None
        self._started_at = 0.0
        self._cpus = 0
        """As last heard. It outlasts `close`, as the tuner's setting does."""
        self._is_joined = self._has_failed = self._is_full = False
        self._refused: set[str] = set()
        """The names of loaders that cannot use it."""
        self._told: set[object] = set()

    def cpus_for(self, loader: str) -> int | None:
        """Each rank keeps to an equal share, so that the first to ask leaves enough for the last."""
        if self._has_failed or loader in self._refused:
            return None
        return self._cpus // host.rank_and_world_size()[1]

    def add_limits(self, limits: Limits, loader: str, batch_bytes: int) -> Limits:
        self.poll()
        receive_s, ranks = _RECEIVE_S + _RECEIVE_S_PER_BYTE * batch_bytes, host.rank_and_world_size()[1]
        cpus = self.cpus_for(loader)
        return limits._replace(remote_cpus=cpus, remote_is_full=self._is_full, receive_s=receive_s, ranks=ranks)

    def connect(self) -> bool:
        """Whether it has answered. This never waits."""
        if self._bridge is None and not self._has_failed:
            try:
                with child.ctrl_c_held():
                    process, self._bridge = programs.start(f"{__package__}.bridge", self._address, quiet=True)
                    self._stop_bridge = weakref.finalize(self, _stop, process, self._bridge, os.getpid())
                self._started_at = time.monotonic()
            except OSError as error:
                self._fail(f"the process that joins it could not start ({describe(error)})")
        self.poll()
        return self._is_joined

    def open_pass(self, descriptors: Sequence[int]) -> None:
        """Those of the pass's channel, of its snapshot's, and of its slots."""
        assert self._bridge is not None
        try:
            programs.send_descriptors(self._bridge, descriptors)
        except OSError:
            self._fail("the connection to it was lost")

    def poll(self) -> None:
        if (bridge := self._bridge) is None:
            return
        for message in bridge.receive():
            if isinstance(message, Capacity):
                (self._cpus, self._is_full), self._is_joined = message, True
            elif isinstance(message, Failed):
                self._fail(message.reason)
                return
            else:
                self.tell(message)
        if bridge.closed:
            self._fail("the connection to it was lost" if self._is_joined else "it could not be joined")
        elif not self._is_joined and time.monotonic() - self._started_at > CONNECT_PATIENCE_S:
            self._fail(f"it did not answer within {duration(CONNECT_PATIENCE_S)}")

    def tell(self, news: Lost | BadNode) -> None:
        if isinstance(news, BadNode):
            line = f"node {news.node} of the Ray cluster is left out, because {news.reason}."
        else:
            lost = f"node {news.node} of the Ray cluster" if news.with_its_node else f"a remote worker on {news.node}"
            line = f"{lost} was lost; loading its batches again."
        self._warn_once((type(news), news.node), line)

    def refuse(self, loader: str, reason: str) -> None:
        self._refused.add(loader)
        self._warn_once(loader, f"{loader}: it loads on this node alone, and not on the Ray cluster, because {reason}.")

    def close(self) -> None:
        """Ray ends the actors of a process that has gone. A later `connect` joins the cluster again."""
        self.poll()
        if self._bridge is not None and not self._is_joined:
            self._warn_once("late", f"the Ray cluster at {self._address} had not answered when loading ended.")
        self._disconnect()

    def _fail(self, reason: str) -> None:
        self._has_failed = True
        self._warn_once("failed", f"loading goes on without the Ray cluster at {self._address}, because {reason}.")
        self._disconnect()

    def _disconnect(self) -> None:
        with child.ctrl_c_held():
            self._stop_bridge()
            self._bridge, self._is_joined = None, False

    def _warn_once(self, topic: object, line: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            say(line, host.rank_and_world_size()[0], logging.WARNING)


def _stop(process: "subprocess.Popen[bytes]", bridge: Channel, owner: int) -> None:
    bridge.close()
    if os.getpid() == owner:
        process.kill()
        process.wait()
