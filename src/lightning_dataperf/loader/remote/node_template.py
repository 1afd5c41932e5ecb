"""The program beside each actor: it imports the dataset's libraries once, and forks a worker for each pass."""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import warnings
from typing import Any

from lightning_dataperf.loader.remote import programs
from lightning_dataperf.loader.transport.arena import Slot, SlotFile
from lightning_dataperf.loader.transport.channel import Channel
from lightning_dataperf.util.log import describe


def _serve(actor: Channel) -> None:
    """Until the actor has gone. The workers then end with this process."""
    while descriptors := programs.receive_descriptors(actor):
        with contextlib.closing(programs.channel_at(descriptors[0])) as channel:
            for libraries, snapshot, number in channel.receive(block=True):
                for name in (f"{__package__}.snapshot", *libraries):
                    with contextlib.suppress(Exception):  # The worker meets it again, if it needs that module.
                        importlib.import_module(name)
                arguments = (channel, SlotFile(descriptors[1]), snapshot, number, os.getpid())
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", DeprecationWarning)
                    multiprocessing.get_context("fork").Process(None, _work, None, arguments, daemon=True).start()
                del arguments, snapshot
        os.close(descriptors[1])


def _work(channel: Channel, mapping: SlotFile, snapshot: Any, number: int, template: int) -> None:
    """Its first message is why it cannot load, or nothing. It may write no file, since the script expects none here."""
    try:  # The node may lack a package that these import.
        from lightning_dataperf.loader.executors.dataset_copy import DatasetCopy
        from lightning_dataperf.loader.executors.failure import Failure
        from lightning_dataperf.loader.executors.messages import Unsupported
        from lightning_dataperf.loader.executors.worker import Server
        from lightning_dataperf.loader.remote.snapshot import restore
        from lightning_dataperf.process import child

        child.attach(child.Parent(template, from_main_thread=True, collects=True))
        setup = restore(snapshot)
        child.use_one_thread()
        child.keep_large_allocations()
        # It takes the id of one of the user's own workers, which is all that a `worker_init_fn` is sure to expect.
        copy = DatasetCopy(setup, number % max(setup.users_workers, 1), forked=False, probing=True)
        outcome = copy.initialise()
    except Exception as error:
        channel.send(f"the dataset could not be rebuilt there ({describe(error)})", block=True)
        return
    if isinstance(outcome, Failure):
        outcome = Unsupported(f"`worker_init_fn` raised {outcome.summary}")
    channel.send(outcome.reason if isinstance(outcome, Unsupported) else "", block=True)
    server = Server(channel, copy, mapping)
    while messages := channel.receive(block=True):
        request, slot_bytes = messages[0]
        reply = server.answer(pickle.loads(request)._replace(slot=Slot(0, slot_bytes) if slot_bytes else None))
        blocks = [block for block in (reply.batch.blocks if reply.batch else ()) if isinstance(block, Slot)]
        used = max((block.offset + block.size for block in blocks), default=0)
        channel.send((pickle.dumps(reply, protocol=5), used), block=True)


if __name__ == "__main__":
    _serve(programs.channel_to_parent())
