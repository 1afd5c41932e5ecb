"""Reads the variables of a frame that returns while its old values are freed. Through `f_locals`, that crashes."""

import threading
import time

from lightning_dataperf.measure.sampling import frames

main, done, seen = threading.get_ident(), threading.Event(), set()


class Large:
    def __del__(self):
        if threading.get_ident() != main:
            time.sleep(0.003)  # As a large tensor does, it lets other threads run.


def transform(number):
    sample = Large()
    first = second = third = None
    rows = [{"number": [number] * 50} for _ in range(100)]
    time.sleep(0.0005)
    sample = Large()
    time.sleep(0.0005)
    return len([sample, first, second, third, rows]), lambda: number


def reuse_the_frames_memory():
    len([[1] * 9, {2: 2}, {3}, [4] * 9, [5] * 9, [6] * 9])
    time.sleep(0.004)


def look():
    while not done.wait(0.0001):
        for frame in frames.of(main):
            if frame.f_code.co_name == "transform":
                seen.update((name, type(value).__name__) for name, value in frames.variables(frame).items())


(looking := threading.Thread(target=look)).start()
for number in range(150):
    transform(number)
    reuse_the_frames_memory()
done.set()
looking.join()
print(seen >= {("number", "int"), ("sample", "Large"), ("rows", "list")})
