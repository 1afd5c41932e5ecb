"""Messages between the main process and one child. The main process never blocks on them."""

import os
import pickle
import select
import socket
import struct
import weakref
from collections.abc import Iterable
from typing import Any

from lightning_dataperf.measure import labels

_HEADER = struct.Struct("<Q")
_CHUNK_BYTES = 1 << 16
_parent_ends: "weakref.WeakSet[Channel]" = weakref.WeakSet()


class Channel:
    """One end of a socket pair that carries pickled messages."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._inbox, self._outbox = bytearray(), bytearray()
        self.closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Channel, (self._socket,)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Any, block: bool = False) -> None:
        """Without `block`, what does not fit now goes out during later calls to `wait`."""
        data = pickle.dumps(message, protocol=5)
        self._outbox += _HEADER.pack(len(data))
        self._outbox += data
        self._flush(block)

    def receive(self, block: bool = False) -> list[Any]:
        """The messages that have arrived; with `block`, at least one. Sets `closed` once the other side has gone."""
        messages: list[Any] = []
        while not self.closed:
            try:
                chunk = self._socket.recv(_CHUNK_BYTES, 0 if block and not messages else socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            except ConnectionError:
                chunk = b""
            self.closed = not chunk
            self._inbox += chunk
            while len(self._inbox) >= _HEADER.size:
                end = _HEADER.size + _HEADER.unpack_from(self._inbox)[0]
                if len(self._inbox) < end:
                    break
                messages.append(pickle.loads(self._inbox[_HEADER.size : end]))
                del self._inbox[:end]
            if messages and not self._inbox:
                break
        return messages

    def close(self) -> None:
        self.closed = True
        self._socket.close()

    def _flush(self, block: bool = False) -> None:
        try:
            while self._outbox:
                del self._outbox[: self._socket.send(self._outbox, 0 if block else socket.MSG_DONTWAIT)]
        except BlockingIOError:
            pass
        except ConnectionError:  # What the other side said before it went can still be read.
            self._outbox.clear()
            self.closed |= block


def pair() -> tuple[Channel, Channel]:
    """The parent's end and the child's."""
    parent, child = socket.socketpair()
    for end in (parent, child):
        end.settimeout(None)  # Whatever `socket.setdefaulttimeout` says.
    channel = Channel(parent)
    _parent_ends.add(channel)
    return channel, Channel(child)


@labels.parked
def wait(channels: Iterable[Channel], timeout_s: float) -> set[int]:
    """The descriptors of the channels that have something to read. Sends what was waiting to go out."""
    poller = select.poll()
    by_descriptor = {channel.fileno(): channel for channel in channels}
    for descriptor, channel in by_descriptor.items():
        poller.register(descriptor, select.POLLIN | (select.POLLOUT if channel._outbox else 0))
    readable = set()
    for descriptor, events in poller.poll(timeout_s * 1e3):
        if events & select.POLLOUT:
            by_descriptor[descriptor]._flush()
        if events & ~select.POLLOUT:
            readable.add(descriptor)
    return readable


def _close_parent_ends() -> None:
    """A child sees its parent go only when every copy of the parent's end is closed."""
    for channel in list(_parent_ends):
        channel.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_parent_ends)
