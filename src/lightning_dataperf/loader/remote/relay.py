"""In an actor: passing requests on to the workers beside it, one for each open pass.

The actor itself loads nothing. A worker must start afresh in each pass, as a local one does, and Ray's processes must
not fork. So the actor starts a template, which imports the libraries once and forks the workers.
"""

from typing import Any

import numpy as np

import lightning_dataperf
from lightning_dataperf.loader.remote import programs
from lightning_dataperf.loader.transport import channel
from lightning_dataperf.loader.transport.arena import Arena, Slot
from lightning_dataperf.util.log import duration

_PATIENCE_S = 600.0


class Relay:
    """Its methods raise `ChildProcessError` with the reason why this node cannot load."""

    def __init__(self) -> None:
        self._process, self._template = programs.start(f"{__package__}.node_template", quiet=False)
        self._workers: dict[int, channel.Channel] = {}
        self._arena = Arena(0)  # Only its file is used. Ray has copied each batch out before the next is loaded.

    def open(self, key: int, snapshot: tuple[str, Any], number: int) -> None:
        if (version := lightning_dataperf.__version__) != snapshot[0]:
            raise ChildProcessError(f"it has lightning-dataperf {version}, and this node has {snapshot[0]}")
        assert self._arena.mapping is not None
        self._workers[key], theirs = channel.pair()
        programs.send_descriptors(self._template, [theirs.fileno(), self._arena.mapping.descriptor])
        theirs.close()
        if refusal := self._ask(key, (*snapshot[1:], number)):
            raise ChildProcessError(refusal)

    def load(self, key: int, request: bytes, slot_bytes: int) -> tuple[bytes, np.ndarray | None]:
        """The reply, and what belongs at the start of the slot."""
        assert self._arena.mapping is not None
        reply, used = self._ask(key, (request, slot_bytes))
        return reply, self._arena.mapping.view(Slot(0, slot_bytes))[:used] if used else None

    def close(self, key: int) -> None:
        if worker := self._workers.pop(key, None):
            worker.close()

    def _ask(self, key: int, message: Any) -> Any:
        worker = self._workers[key]
        worker.send(message, block=True)
        if not channel.wait([worker], _PATIENCE_S):
            raise ChildProcessError(f"a worker hung there for {duration(_PATIENCE_S)}")
        if not (answers := worker.receive(block=True)):
            raise ChildProcessError("a worker died there as it loaded")
        return answers[0]
