"""Reads stacks while the collector runs at every chance, and lets other threads run when it does."""

import gc
import sys
import threading
import time

from lightning_dataperf.measure.sampling import frames

main, looks = threading.get_ident(), []


def disturb(phase, info):
    if phase == "start" and threading.get_ident() != main:
        sys._current_frames()
        time.sleep(1e-5)


def look(times):
    for _ in range(times):
        looks.append(len(frames.of(main)))


def descend(depth):
    return descend(depth - 1) if depth else time.sleep(1e-6)


def run(times):
    (looking := threading.Thread(target=look, args=(times,))).start()
    while looking.is_alive():
        descend(300)
        time.sleep(1e-6)


gc.callbacks.append(disturb)
gc.set_threshold(3, 10**6, 10**6)
run(300)
print(max(looks) > 300, gc.isenabled())
gc.disable()
gc.collect()
run(1)
print(gc.isenabled(), gc.collect())
