"""Reads stacks while the collector runs at every chance, and then needs the interpreter's lock on its threads."""

import gc
import sys
import threading

from lightning_dataperf.timing.sampling import source

me = threading.get_ident()


def look():
    return source.current_frame(me)


gc.callbacks.append(lambda phase, info: sys._current_frames())
gc.set_threshold(1, 10**6, 10**6)
assert all([look() for _ in range(100)])  # noqa: C419  Frames that are kept count towards a collection.
print(gc.isenabled())
gc.disable()
gc.collect()
look()
print(gc.isenabled(), gc.collect())
